"""What all calls that multiply hand to the library: settings, operands and a result."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from blockscale._arrays import empty, export, export_factor, export_optional, fill_with_zeros, float_type_name, is_array
from blockscale._library import direct, library
from blockscale._qtensor import QTensor, views_of
from blockscale._quant import as_quant, check_fillable, joined_shape, new_qtensor

Weights: TypeAlias = Any
"""A `QTensor`, or what `prepare` made of one."""

DEFAULT_SETTINGS: tuple[Any, ...] = (None,)

have_sound_shapes = direct(library.check_operands)
"""True if tensors and views may size a result as they are. False leaves that open."""


def export_settings(
    explain: bool, out_dtype: Any, backend: Any, tile: Any, expected_m: Any, batch_invariant: Any
) -> tuple[Any, ...]:
    if out_dtype is backend is tile is expected_m is None and explain is batch_invariant is False:
        return DEFAULT_SETTINGS
    dtype = None if out_dtype is None else float_type_name("out_dtype", out_dtype)
    if tile is not None and not (isinstance(tile, tuple) and [*map(_is_int32, tile)] == [True] * 2):
        raise TypeError(f"tile is {tile!r}; expected a tuple of two 32-bit integers")
    if expected_m is not None and not _is_int32(expected_m):
        raise TypeError(f"expected_m is {expected_m!r}; expected a 32-bit integer")
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant is {batch_invariant!r}; expected True or False")
    return explain, dtype, backend, *(tile or (0, 0)), expected_m or 0, batch_invariant


def _is_int32(value: Any) -> bool:
    return (type(value) is int or isinstance(value, np.integer)) and abs(int(value)) < 2**31


def export_operands(a: Any, b: Any) -> Sequence[Any]:
    """The two as the library takes them."""
    check_weights("b", b)
    return views_of((a, b)) if isinstance(a, QTensor) else (export_values("a", a), *views_of((b,)))


def check_weights(argument: str, b: Any) -> None:
    if not hasattr(b, "_view"):
        raise TypeError(f"{argument} is of type {type(b).__name__}; expected a QTensor or prepared weights")


def export_values(argument: str, a: Any) -> Any:
    try:
        return export(argument, a)
    except TypeError:
        if is_array(a):
            raise
        raise TypeError(f"{argument} is of type {type(a).__name__}; expected a QTensor or an array") from None


def export_terms(alpha: Any, bias: Any, row_scale: Any) -> tuple[Any, ...]:
    return export_factor("alpha", alpha), export_optional("bias", bias), export_optional("row_scale", row_scale)


def result_parts(out: Any, out_dtype: Any, out_format: Any) -> tuple[Any, ...]:
    """A QTensor goes with its data: the library learns PyTorch's stream and allocator only from a tensor."""
    if out_format is None:
        return (out,)
    if out_dtype is not None and float_type_name("out_dtype", out_dtype) != "bfloat16":
        raise TypeError(f"out_dtype is {out_dtype!r}; expected bfloat16 or None, since out_format rounds to that")
    check_fillable(out, as_quant("out_format", out_format))
    return out._view, out.data


def export_result(out: Any, out_format: Any) -> tuple[Any, ...]:
    """The same parts, exported."""
    if out_format is None:
        return (export("out", out, written=True),)
    return *views_of((out,)), export("out", out.data)


def new_result(
    a: Any,
    b: Weights,
    out_dtype: Any,
    out_format: Any = None,
    spans: bool = False,
    side_by_side: bool = False,
    **_: Any,
) -> Any:
    """An unfilled result of `gemm`, but for the padding of interleaved scales."""
    quantized = isinstance(a, QTensor)
    like = a.data if quantized else a
    shape = (*(a.shape if quantized else joined_shape("a", a, spans))[:-1], b.shape[-2])
    if out_format is None:
        if out_dtype is not None:
            return empty(like, shape, float_type_name("out_dtype", out_dtype))
        return empty(like, shape, None if not quantized else "float32" if isinstance(like, np.ndarray) else "bfloat16")
    if side_by_side and len(shape) == 3:
        shape = shape[1], shape[0] * shape[2]
    out = new_qtensor("the result", like, shape, as_quant("out_format", out_format))
    if out.scales is not None and out.scale_layout == "interleaved":
        fill_with_zeros(out.scales)
    return out
