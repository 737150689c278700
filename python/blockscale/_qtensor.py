"""Quantized matrices."""

from collections.abc import Sequence
from ctypes import PYFUNCTYPE, c_char_p, c_void_p, py_object, pythonapi
from dataclasses import dataclass, field
from typing import Any

from blockscale._arrays import Array, export, export_factor, is_array
from blockscale._library import library

_capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))
_view_qtensor, _any_stale = library.view_qtensor, library.any_stale
_view_qtensor.release_gil = _any_stale.release_gil = False  # they look at Python objects


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class QTensor:
    """Codes and scales, held as given and never copied. An element stands for code * block scale * global scale.

    Args:
        data: The codes, `[rows, row bytes]` or `[L, rows, row bytes]`, as uint8 or `torch.float4_e2m1fn_x2`.
        scales: One for each block of a row, as uint8 or float8_e4m3fn.
        format: `"nvfp4"`.
        global_scale: None, a number, or float32 of shape `()`, `[rows]`, `[L, 1]` or `[L, rows]`. It multiplies.
        scale_layout: `"plain"` (row-major) or `"interleaved"` (the 128x4 layout, flat or as its 6-D view).
        block: The format fixes it, so only None is accepted.
        packed: 4-bit codes are always two a byte, so only True is accepted.

    Attributes:
        shape: In elements: `(rows, K)` or `(L, rows, K)`.
    """

    data: Array
    scales: Array
    format: str
    global_scale: Array | float | None = None
    scale_layout: str = "plain"
    block: tuple[int, int] | None = None
    packed: bool = True
    shape: tuple[int, ...] = field(init=False)
    _view: Any = field(init=False)

    def __post_init__(self) -> None:
        tag = library.tag(self.format, self.scale_layout)
        if self.block is not None:
            raise ValueError(f"block is {self.block!r}; expected None, since {self.format} has a fixed block")
        if not self.packed:
            raise ValueError(f"packed is {self.packed!r}; expected True, since {self.format} is always packed")
        arrays = export("data", self.data), export("scales", self.scales)
        global_scale = export_factor("global_scale", self.global_scale)
        watched = [pointer for part in (*arrays, global_scale) for pointer in _watch(part)]
        view, k = _view_qtensor(*arrays, global_scale, tag, *watched)
        object.__setattr__(self, "shape", (*self.data.shape[:-1], k))
        object.__setattr__(self, "_view", view)

    def __reduce__(self) -> tuple[Any, ...]:
        return QTensor, (self.data, self.scales, self.format, self.global_scale, self.scale_layout)

    def __repr__(self) -> str:
        return f"QTensor({self.format}, shape={self.shape}, {self.scale_layout} scales, on {self.data.device})"


def views_of(operands: Sequence[QTensor]) -> list[Any]:
    """The library's views, made again if a tensor was moved or reshaped, as `parameter.data = ...` and `resize_` do."""
    views = [q._view for q in operands]
    if not _any_stale(*views):
        return views
    for q in operands:
        q.__post_init__()
    return [q._view for q in operands]


def _watch(part: Any) -> tuple[c_void_p, ...]:
    """What lets the library ask where a PyTorch tensor is. NumPy does not move an array that others refer to."""
    if not is_array(part):
        return ()
    return c_void_p(_capsule_pointer(type(part).__dlpack_c_exchange_api__, b"dlpack_exchange_api")), c_void_p(id(part))


def refuse_operand(argument: str, value: object) -> TypeError:
    return TypeError(f"{argument} is of type {type(value).__name__}; expected a QTensor")
