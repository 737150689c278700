"""Quantized matrices."""

import sys
from collections.abc import Sequence
from ctypes import PYFUNCTYPE, c_char_p, c_void_p, py_object, pythonapi
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from blockscale._arrays import Array, export, export_factor, export_optional, is_array
from blockscale._library import library
from blockscale._tracing import is_compiling, is_traced

_capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))
_view_qtensor, _any_stale = library.view_qtensor, library.any_stale
_view_qtensor.release_gil = _any_stale.release_gil = False  # they look at Python objects
_BITS = {str(name): int(bits) for name, bits, _ in library.format_sizes()}
BLOCKS = {str(name): int(block) for name, _, block in library.format_sizes()}
"""The elements of a row that share a scale, in each format."""


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class QTensor:
    """Codes and scales, held as given and never copied. An element stands for code * block scale * global scale.

    Args:
        data: The codes, `[rows, row bytes]` or `[L, rows, row bytes]`, as uint8 or in the codes' own type:
            float4_e2m1fn_x2, float8_e4m3fn, or for unpacked FP6 float6_e2m3fn or float6_e3m2fn.
        scales: One for each block, as uint8 or in their own type: float8_e4m3fn for nvfp4, float8_e8m0fnu for MX.
            For fp8_block they are float32, and for fp8 None.
        format: `"nvfp4"`, `"mxfp4"`, `"mxfp6_e2m3"`, `"mxfp6_e3m2"`, `"mxfp8"`, `"fp8"` or `"fp8_block"`.
        global_scale: None, a number, or float32 of shape `()`, `[rows]`, `[L, 1]` or `[L, rows]`. It multiplies.
        scale_layout: `"plain"` (row-major) or, for nvfp4 and MX, `"interleaved"` (128x4, flat or as its 6-D view).
        block: For fp8_block, `(1, 128)` or `(128, 128)`, the default. The other formats fix it, and take None.
        packed: False for FP6 codes that take a byte each, and not three bytes for four.

    Attributes:
        shape: In elements: `(rows, K)` or `(L, rows, K)`.
    """

    data: Array
    scales: Array | None
    format: str
    global_scale: Array | float | None = None
    scale_layout: str = "plain"
    block: tuple[int, int] | None = None
    packed: bool = True
    shape: tuple[int, ...] = field(init=False)
    _view: Any = field(init=False)

    def __post_init__(self) -> None:
        # One that is traced is checked, and gets its view, when the library first needs one.
        object.__setattr__(self, "_view", None if is_traced() else self._checked_view())
        *rows, row_bytes = self.data.shape
        object.__setattr__(self, "shape", (*rows, row_bytes * 8 // code_bits(self.format, self.packed)))

    def _checked_view(self) -> Any:
        tag = tag_of(self.format, self.scale_layout, self.block, self.packed)
        scales = (export_optional if self.format == "fp8" else export)("scales", self.scales)
        parts = export("data", self.data), scales, export_factor("global_scale", self.global_scale)
        return _view_qtensor(*parts, tag, *_watch(parts[0]), *_watch(parts[1]), *_watch(parts[2]))

    def __reduce__(self) -> tuple[Any, ...]:
        return QTensor, (
            self.data,
            self.scales,
            self.format,
            self.global_scale,
            self.scale_layout,
            self.block,
            self.packed,
        )

    def __repr__(self) -> str:
        return f"QTensor({self.format}, shape={self.shape}, {self.scale_layout} scales, on {self.data.device})"


def code_bits(format: str, packed: bool) -> int:
    return _BITS[format] if packed else 8


def tag_of(format: str, scale_layout: str, block: Any = None, packed: bool = True) -> int:
    """Checks how a QTensor is to be read, and returns the number by which the library knows that."""
    if block is not None and format != "fp8_block":
        raise ValueError(f"block is {block!r}; expected None, since only fp8_block has a choice of blocks")
    if block is not None and not (isinstance(block, (tuple, list)) and tuple(block) in ((1, 128), (128, 128))):
        raise ValueError(f"block is {block!r}; expected (1, 128) or (128, 128)")
    if not isinstance(packed, (int, np.bool_)):
        raise TypeError(f"packed is {packed!r}; expected True or False")
    return int(library.tag(format, scale_layout, 0 if block is None else int(block[0]), bool(packed)))


def views_of(operands: Sequence[Any]) -> list[Any]:
    """The library's views, made again if a tensor was moved or reshaped, as `parameter.data = ...` and `resize_` do."""
    views = [q._view for q in operands]
    if not _any_stale(*views):
        return views
    if is_compiling():  # a call that has no operator has broken the graph, and its helpers are still traced
        return list(sys.modules["torch"].compiler.disable(views_of)(operands))
    for q in operands:
        if isinstance(q, QTensor) or q._view is None:  # nothing else can reach a prepared buffer
            q.__post_init__()
    return [q._view for q in operands]


def _watch(part: Any) -> tuple[int, ...]:
    """What lets the library ask where a PyTorch tensor is. NumPy does not move an array that others refer to."""
    if not is_array(part):
        return ()
    return _capsule_pointer(type(part).__dlpack_c_exchange_api__, b"dlpack_exchange_api"), id(part)


def refuse_operand(argument: str, value: object) -> TypeError:
    return TypeError(f"{argument} is of type {type(value).__name__}; expected a QTensor")
