"""Conversions between dense and quantized matrices, and from one quantized form to another."""

from collections.abc import Sequence
from typing import Any, cast

from blockscale._arrays import (
    Array,
    empty,
    export,
    export_optional,
    float_type_name,
    is_array,
    namespace,
)
from blockscale._library import library
from blockscale._prepare import Prepared
from blockscale._qtensor import QTensor, refuse_operand, tag_of, views_of
from blockscale._quant import (
    InverseRope,
    Quant,
    check_fillable,
    check_writable,
    export_input,
    export_quant,
    joined_shape,
    new_parts,
    new_qtensor,
)
from blockscale._tracing import call_operator, is_compiling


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
    *,
    inverse_rope: InverseRope | None = None,
    spans: bool = False,
    out: QTensor | None = None,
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
        inverse_rope: Rotates `x` first, in FP32.
        spans: The last two dimensions of `x` are together K. The last is a multiple of 16; the other has any stride.
        out: To fill and return. It is stored as the other arguments say, and does not overlap them.
    """
    if is_compiling():
        options = global_scale, inverse_global_scale, rule, scale_layout, block, counts, packed
        return cast(QTensor, call_operator("quantize", x, format, *options, inverse_rope, spans, out))
    quant = Quant(format, global_scale, inverse_global_scale, rule, scale_layout, block, packed)
    source, recipe, reading = export("x", x), export_quant(quant), export_input(inverse_rope, spans)
    if out is None:
        out = new_qtensor("x", x, joined_shape("x", x, spans), quant)
    check_fillable(out, quant)
    (view,) = views_of([out])
    valid = export_optional("counts", counts if counts is None or is_array(counts) else _count_array(counts, out.data))
    library.quantize(source, view, valid, *recipe, *reading)
    return out


def new_quantized(x: Array, spans: bool, **options: Any) -> QTensor:
    """An unfilled result of `quantize`."""
    return new_qtensor("x", x, joined_shape("x", x, spans), Quant(*[options[name] for name in Quant.__match_args__]))


def _count_array(counts: Any, x: Array) -> Array:
    if not isinstance(counts, Sequence) or not all(hasattr(count, "__index__") for count in counts):
        raise TypeError(f"counts is {counts!r}; expected an int32 array or a list of integers")
    module = namespace(x)
    return module.asarray(
        [min(max(int(count), 0), x.shape[-2]) for count in counts], dtype=module.int32, device=x.device
    )


def dequantize(q: QTensor | Prepared, dtype: Any = None, *, out: Array | None = None) -> Array:
    """Returns the exact values rounded to float32, and then to `dtype`, or `out`'s, if that is float16 or bfloat16."""
    if not isinstance(q, (QTensor, Prepared)):
        raise refuse_operand("q", q)
    if is_compiling():
        return call_operator("dequantize", q, dtype, out)
    (view,) = views_of([q])
    if out is None:
        out = new_dequantized(q, dtype)
    values = export("out", out, written=True)
    if dtype is not None and float_type_name("dtype", dtype) != float_type_name("out.dtype", out.dtype):
        raise TypeError(f"out has dtype {out.dtype}; expected {float_type_name('dtype', dtype)}, the dtype")
    library.dequantize(view, values)
    return out


def new_dequantized(q: QTensor | Prepared, dtype: Any) -> Array:
    like = q.data if isinstance(q, QTensor) else q._buffer
    return empty(like, q.shape, "float32" if dtype is None else float_type_name("dtype", dtype))


def convert(
    q: QTensor,
    format: str | None = None,
    scale_layout: str | None = None,
    packed: bool | None = None,
    *,
    out: QTensor | None = None,
) -> QTensor:
    """Copies the codes and scales of `q` into another form, and shares its global scale. None keeps what `q` has.

    Args:
        q: In any format.
        format: `"mxfp8"` if `q` is fp8_block. That loses nothing in a batch whose scales are all powers of two. Any
            other batch is quantized again by the `"rows"` rule, with one scale for each of its blocks.
        scale_layout: `"plain"` or, for nvfp4 and MX, `"interleaved"`.
        packed: Whether FP6 codes take three bytes for four, or a byte each.
        out: To fill and return; then None means what it has. Its global scale is written if it is an array, and
            otherwise must equal that of `q`.
    """
    if not isinstance(q, QTensor):
        raise refuse_operand("q", q)
    if is_compiling():
        return cast(QTensor, call_operator("convert", q, format, scale_layout, packed, out))
    (view,) = views_of([q])
    stored = None
    if out is None:
        library.check_conversion(view, q.format if format is None else format)
        out = new_converted(q, format, scale_layout, packed)
    else:
        _check_destination(out, q, format=format, scale_layout=scale_layout, packed=packed)
        stored = export("out", out.global_scale) if is_array(out.global_scale) else None
    tag = tag_of(out.format, out.scale_layout, out.block, out.packed)
    library.convert(view, export("out", out.data), export_optional("out", out.scales), stored, tag)
    return out


def new_converted(q: QTensor, format: str | None, scale_layout: str | None, packed: bool | None) -> QTensor:
    format = q.format if format is None else format
    scale_layout = q.scale_layout if scale_layout is None else scale_layout
    packed = q.packed if packed is None else packed
    block = q.block if format == q.format else None
    data, scales = new_parts("q", q.data, q.shape, Quant(format, None, None, None, scale_layout, block, packed))
    return QTensor(data, scales, format, q.global_scale, scale_layout, block, packed)


def _check_destination(out: QTensor, q: QTensor, **asked: Any) -> None:
    check_writable(out)
    for name, value in asked.items():
        if value is not None and value != getattr(out, name):
            raise ValueError(f"out.{name} is {getattr(out, name)!r}; expected {value!r}, the {name}")
    if not is_array(out.global_scale) and (is_array(q.global_scale) or out.global_scale != q.global_scale):
        raise ValueError(f"out.global_scale is {out.global_scale!r}; expected that of q, or an array to write it to")
