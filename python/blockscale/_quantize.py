"""Conversions between dense and quantized matrices, and from one quantized form to another."""

from collections.abc import Sequence
from typing import Any

from blockscale._arrays import (
    Array,
    empty,
    export,
    export_factor,
    export_optional,
    float_type_name,
    is_array,
    namespace,
)
from blockscale._library import library
from blockscale._prepare import Prepared
from blockscale._qtensor import QTensor, refuse_operand, tag_of, views_of


def quantize(
    x: Array,
    format: str,
    global_scale: Array | float | str | None = None,
    inverse_global_scale: Array | float | None = None,
    rule: str | None = None,
    scale_layout: str = "plain",
    block: tuple[int, int] | None = None,
    counts: Array | Sequence[int] | None = None,
    packed: bool = True,
) -> QTensor:
    """Quantizes `x`, with the same bits on every device.

    Args:
        x: `[rows, K]` or `[L, rows, K]`, in float32, float16 or bfloat16. K is a multiple of 16, or for MX of 32.
        format: `"nvfp4"`, `"mxfp4"`, `"mxfp6_e2m3"`, `"mxfp6_e3m2"`, `"mxfp8"`, `"fp8"` or `"fp8_block"`.
        global_scale: `"tensor"` (from each batch's largest finite magnitude), `"row"`, or a value. nvfp4 and fp8
            default to `"tensor"`. MX has none unless asked, and fp8_block never has one.
        inverse_global_scale: In place of that, a value that multiplies `x`. Its FP32 reciprocal is stored.
        rule: Whose rounding to reproduce. For nvfp4, `"b12x"` (the default), `"torchao"` or `"modelopt"`. For MX,
            `"ceil"` (the default), `"floor"`, `"rows"`, `"moe"` or `"global"`, which a global scale implies. For the
            FP8 formats, `"pow2"` raises each scale to a power of two.
        scale_layout: `"plain"` or, for nvfp4 and MX, `"interleaved"`.
        block: For fp8_block, `(1, 128)` or `(128, 128)`, the default.
        counts: The valid rows of each batch, as int32 on `x`'s device, or as a list, which is copied there.
            Other rows are never read, and become zeros.
        packed: False gives FP6 codes a byte each.
    """
    source, tag = export("x", x), tag_of(format, scale_layout, block, packed)
    data, scales = _empty_parts(x, format, library.quantized_shapes(source, tag))
    if global_scale is None and inverse_global_scale is None and format in ("nvfp4", "fp8"):
        global_scale = "tensor"
    mode, given, stored_shape = _global_scale_source(x, global_scale, inverse_global_scale)
    stored = None if stored_shape is None else empty(x, stored_shape, "float32")
    valid = export_optional("counts", counts if counts is None or is_array(counts) else _count_array(counts, x))
    outputs = (export_optional("out", array) for array in (data, scales, stored))
    library.quantize(source, rule, mode, given, valid, *outputs, tag)
    return QTensor(data, scales, format, stored, scale_layout, block, packed)


def _empty_parts(like: Array, format: str, shapes: Sequence[Sequence[int]]) -> tuple[Array, Array | None]:
    """The data and the scales of a QTensor with the batches of `like`."""
    data_shape, scales_shape = ((*like.shape[:-2], *shape) for shape in shapes)
    scales = None if format == "fp8" else empty(like, scales_shape, "float32" if format == "fp8_block" else "uint8")
    return empty(like, data_shape, "uint8"), scales


def _global_scale_source(x: Array, scale: Any, inverse: Any) -> tuple[str, Any, tuple[int, ...] | None]:
    """The library's mode, the factor that it is given, and the shape of what it stores, if anything."""
    *batches, rows, _ = x.shape
    if inverse is not None and scale is not None:
        raise ValueError("global_scale and inverse_global_scale are both given; expected at most one")
    if inverse is not None:
        return "inverse", export_factor("inverse_global_scale", inverse), tuple(getattr(inverse, "shape", ()))
    if scale is None:
        return "tensor", None, None
    if not isinstance(scale, str):
        return "given", export_factor("global_scale", scale), tuple(getattr(scale, "shape", ()))
    if scale == "row":
        return "row", None, (*batches, rows)
    if scale == "tensor":
        return "tensor", None, (*batches, 1) if batches else ()
    raise ValueError(f"global_scale is {scale!r}; expected 'tensor', 'row' or a value")


def _count_array(counts: Any, x: Array) -> Array:
    if not isinstance(counts, Sequence) or not all(hasattr(count, "__index__") for count in counts):
        raise TypeError(f"counts is {counts!r}; expected an int32 array or a list of integers")
    module = namespace(x)
    return module.asarray(
        [min(max(int(count), 0), x.shape[-2]) for count in counts], dtype=module.int32, device=x.device
    )


def dequantize(q: QTensor | Prepared, dtype: Any = None) -> Array:
    """Returns the exact values rounded to float32, and then to `dtype` if that is float16 or bfloat16."""
    if not isinstance(q, (QTensor, Prepared)):
        raise refuse_operand("q", q)
    (view,) = views_of([q])
    like = q.data if isinstance(q, QTensor) else q._buffer
    out = empty(like, q.shape, "float32" if dtype is None else float_type_name("dtype", dtype))
    library.dequantize(view, export("out", out))
    return out


def convert(
    q: QTensor, format: str | None = None, scale_layout: str | None = None, packed: bool | None = None
) -> QTensor:
    """Copies the codes and scales of `q` into another form, and shares its global scale. None keeps what `q` has.

    Args:
        q: In any format.
        format: `"mxfp8"` if `q` is fp8_block. That loses nothing in a batch whose scales are all powers of two. Any
            other batch is quantized again by the `"rows"` rule, with one scale for each of its blocks.
        scale_layout: `"plain"` or, for nvfp4 and MX, `"interleaved"`.
        packed: Whether FP6 codes take three bytes for four, or a byte each.
    """
    if not isinstance(q, QTensor):
        raise refuse_operand("q", q)
    (view,) = views_of([q])
    format = q.format if format is None else format
    scale_layout = q.scale_layout if scale_layout is None else scale_layout
    packed = q.packed if packed is None else packed
    block = q.block if format == q.format else None
    tag = tag_of(format, scale_layout, block, packed)
    data, scales = _empty_parts(q.data, format, library.converted_shapes(view, tag))
    library.convert(view, export("out", data), export_optional("out", scales), None, tag)
    return QTensor(data, scales, format, q.global_scale, scale_layout, block, packed)
