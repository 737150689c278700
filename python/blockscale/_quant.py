"""How values are read and quantized, for `quantize` and for the products that do it themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from blockscale._arrays import Array, empty, export, export_factor, is_array
from blockscale._library import library
from blockscale._qtensor import BLOCKS, QTensor, code_bits, refuse_operand, tag_of
from blockscale._tracing import is_traced


@dataclass(frozen=True, eq=False, slots=True)
class Quant:
    """A format with the options of `quantize`, for a product's `quantize_a` or `out_format`.

    For `quantize_a`, nvfp4 and fp8 default to a global scale for each row, and fp8_block to blocks of `(1, 128)`, so
    that rows stay independent. There `scale_layout` and `packed` change no result.
    """

    format: str
    global_scale: Array | float | str | None = None
    inverse_global_scale: Array | float | None = None
    rule: str | None = None
    scale_layout: str = "plain"
    block: tuple[int, int] | None = None
    packed: bool = True
    _tag: int | None = field(default=None, init=False, repr=False)
    """Kept from its first use, since finding it takes a microsecond."""


_BY_NAME = {format: Quant(format) for format in BLOCKS}


@dataclass(frozen=True, eq=False, slots=True)
class InverseRope:
    """Undoes a rotary embedding on the last values of each head, which pair up as neighbours.

    Args:
        positions: int32 or int64, one for each row. They serve all batches. One outside the cache gives NaN.
        cos_sin_cache: `[positions, rope_dim]`: cosines, then as many sines. rope_dim is a multiple of 16.
        head_dim: A multiple of 16 that divides K.
    """

    positions: Array
    cos_sin_cache: Array
    head_dim: int


def as_quant(argument: str, value: Any) -> Quant:
    if isinstance(value, str):
        return _BY_NAME[value] if value in _BY_NAME else Quant(value)
    if not isinstance(value, Quant):
        raise TypeError(f"{argument} is of type {type(value).__name__}; expected a format's name or a Quant")
    return value


def export_quant(quant: Quant) -> tuple[Any, ...]:
    """The library's recipe: a tag, the rule, where the global scale comes from, and the one that is given."""
    tag = quant._tag
    if tag is None:
        tag = tag_of(quant.format, quant.scale_layout, quant.block, quant.packed)
        object.__setattr__(quant, "_tag", tag)
    scale, inverse = quant.global_scale, quant.inverse_global_scale
    if inverse is not None:
        if scale is not None:
            raise ValueError("global_scale and inverse_global_scale are both given; expected at most one")
        return tag, quant.rule, "inverse", export_factor("inverse_global_scale", inverse)
    if scale is not None and not isinstance(scale, str):
        return tag, quant.rule, "given", export_factor("global_scale", scale)
    if scale not in (None, "tensor", "row"):
        raise ValueError(f"global_scale is {scale!r}; expected 'tensor', 'row' or a value")
    return tag, quant.rule, scale, None


def _export_optional_quant(argument: str, value: Any) -> tuple[Any, ...]:
    return (None,) if value is None else export_quant(as_quant(argument, value))


def _checked_flag(argument: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{argument} is {value!r}; expected True or False")
    return value


def export_input(rope: Any, spans: Any) -> tuple[Any, ...]:
    if rope is None:
        return (True,) if _checked_flag("spans", spans) else ()
    if not isinstance(rope, InverseRope):
        raise TypeError(f"inverse_rope is of type {type(rope).__name__}; expected an InverseRope")
    head_dim = rope.head_dim
    if not isinstance(head_dim, (int, np.integer)) or abs(int(head_dim)) >= 2**31:
        raise TypeError(f"head_dim is {head_dim!r}; expected a 32-bit integer")
    arrays = export("positions", rope.positions), export("cos_sin_cache", rope.cos_sin_cache)
    return _checked_flag("spans", spans), *arrays, int(head_dim)


def export_fusions(
    quantize_a: Any, out_format: Any, inverse_rope: Any, spans: Any, side_by_side: Any
) -> tuple[Any, ...]:
    """What the library's products take after their settings."""
    if _checked_flag("side_by_side", side_by_side) and out_format is None:
        raise ValueError("side_by_side is True; expected an out_format with it, or else an `out` with such strides")
    recipes = _export_optional_quant("quantize_a", quantize_a) + _export_optional_quant("out_format", out_format)
    return *recipes, side_by_side, *export_input(inverse_rope, spans)


def joined_shape(argument: str, x: Array, spans: bool) -> tuple[int, ...]:
    """The shape of `x` with its spans as one row."""
    if not spans:
        return tuple(x.shape)
    if len(x.shape) < 2:
        raise ValueError(f"{argument} has shape {tuple(x.shape)}; expected (..., K / span, span), since spans is True")
    return *x.shape[:-2], x.shape[-2] * x.shape[-1]


def _has_global_scale(quant: Quant) -> bool:
    return quant.format in ("nvfp4", "fp8") or quant.global_scale is not None or quant.inverse_global_scale is not None


def _global_scale_shape(quant: Quant, batches: Sequence[int], rows: int) -> tuple[int, ...]:
    source = quant.global_scale if quant.inverse_global_scale is None else quant.inverse_global_scale
    if source is not None and not isinstance(source, str):
        return tuple(getattr(source, "shape", ()))
    if source == "row":
        return *batches, rows
    return (*batches, 1) if batches else ()


def new_parts(argument: str, like: Array, shape: Sequence[int], quant: Quant) -> tuple[Array, Array | None]:
    """Data and scales for matrices of `shape`, which errors call `argument`. Sizes may be symbolic."""
    if len(shape) not in (2, 3):
        raise ValueError(f"{argument} has shape {tuple(shape)}; expected (rows, columns) or (batches, rows, columns)")
    *batches, rows, k = shape
    if not is_traced():
        library.check_quantizable(argument, *(batches or (1,)), rows, k, *export_quant(quant))
    data = empty(like, (*batches, rows, k * code_bits(quant.format, quant.packed) // 8), "uint8")
    if quant.format == "fp8":
        return data, None
    blocks = _ceil_div(k, BLOCKS[quant.format])
    if quant.format == "fp8_block":
        return data, empty(like, (*batches, _ceil_div(rows, quant.block[0] if quant.block else 128), blocks), "float32")
    plane = (rows, blocks) if quant.scale_layout == "plain" else (_ceil_div(rows, 128) * _ceil_div(blocks, 4) * 512,)
    return data, empty(like, (*batches, *plane), "uint8")


def _ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def new_qtensor(argument: str, like: Array, shape: Sequence[int], quant: Quant) -> QTensor:
    data, scales = new_parts(argument, like, shape, quant)
    stored = (
        empty(like, _global_scale_shape(quant, shape[:-2], shape[-2]), "float32") if _has_global_scale(quant) else None
    )
    return QTensor(data, scales, quant.format, stored, quant.scale_layout, quant.block, quant.packed)


def check_writable(out: Any) -> None:
    if not isinstance(out, QTensor):
        raise refuse_operand("out", out)
    for part in (out.data, out.scales, out.global_scale):
        if isinstance(part, np.ndarray):
            export("out", part, written=True)


def check_fillable(out: Any, quant: Quant) -> None:
    """That a QTensor has a place for the global scale, if there is one, and otherwise none."""
    check_writable(out)
    if _has_global_scale(quant):
        if not is_array(out.global_scale):
            raise ValueError(f"out.global_scale is {out.global_scale!r}; expected a float32 array to write it to")
    elif out.global_scale is not None:
        raise ValueError("out.global_scale is set; expected None, since no global_scale is asked for")
