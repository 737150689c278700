"""Quantized matrices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from blockscale._arrays import Array, export, export_factor
from blockscale._library import library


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
    _binding: tuple[Any, list[Callable[[], int]], list[int]] = field(init=False)
    """The library's checked view of the arrays; how to ask each PyTorch tensor's address; and the last answers."""

    def __post_init__(self) -> None:
        tag = library.tag(self.format, self.scale_layout)
        if self.block is not None:
            raise ValueError(f"block is {self.block!r}; expected None, since {self.format} has a fixed block")
        if not self.packed:
            raise ValueError(f"packed is {self.packed!r}; expected True, since {self.format} is always packed")
        arrays = export("data", self.data), export("scales", self.scales)
        view, k = library.view_qtensor(*arrays, export_factor("global_scale", self.global_scale), tag)
        parts: tuple[Any, ...] = self.data, self.scales, self.global_scale
        locators = [part.data_ptr for part in parts if hasattr(part, "data_ptr")]
        object.__setattr__(self, "shape", (*self.data.shape[:-1], k))
        object.__setattr__(self, "_binding", (view, locators, [locate() for locate in locators]))

    def __reduce__(self) -> tuple[Any, ...]:
        return QTensor, (self.data, self.scales, self.format, self.global_scale, self.scale_layout)

    def __repr__(self) -> str:
        return f"QTensor({self.format}, shape={self.shape}, {self.scale_layout} scales, on {self.data.device})"


def views_of(operands: Sequence[QTensor]) -> list[Any]:
    """The library's views. Making one costs a microsecond, so it is done again only when PyTorch has moved memory,
    as `parameter.data = ...` and `resize_` do."""
    views: list[Any] = []
    locators: list[Callable[[], int]] = []
    addresses: list[int] = []
    for q in operands:
        view, more_locators, more_addresses = q._binding
        views.append(view)
        locators += more_locators
        addresses += more_addresses
    if [locate() for locate in locators] == addresses:
        return views
    for q in operands:
        q.__post_init__()
    return [q._binding[0] for q in operands]


def refuse_operand(argument: str, value: object) -> TypeError:
    return TypeError(f"{argument} is of type {type(value).__name__}; expected a QTensor")
