"""Conversions between dense and quantized matrices."""

from collections.abc import Sequence
from typing import Any

from blockscale._arrays import Array, empty, export, export_factor, float_type_name, is_array, namespace
from blockscale._library import library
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
) -> QTensor:
    """Quantizes `x`, with the same bits on every device.

    Args:
        x: `[rows, K]` or `[L, rows, K]`, in float32, float16 or bfloat16. K is a multiple of 16.
        format: `"nvfp4"`.
        global_scale: `"tensor"` (the default: from each batch's largest finite magnitude), `"row"`, or a value.
        inverse_global_scale: In place of that, a value that multiplies `x`. Its FP32 reciprocal is stored.
        rule: Whose rounding to reproduce: `"b12x"` (the default), `"torchao"` or `"modelopt"`.
        scale_layout: `"plain"` or `"interleaved"`.
        block: The format fixes it, so only None is accepted.
        counts: The valid rows of each batch, as int32 on `x`'s device, or as a list, which is copied there.
            Other rows are never read, and become zeros.
    """
    source, tag = export("x", x), tag_of(format, scale_layout, block)
    row_bytes, row_scales, batch_scales = library.quantized_sizes(source, tag)
    *batches, rows, _ = x.shape

    if inverse_global_scale is not None and global_scale is not None:
        raise ValueError("global_scale and inverse_global_scale are both given; expected at most one")
    if inverse_global_scale is not None:
        mode, given = "inverse", export_factor("inverse_global_scale", inverse_global_scale)
        stored_shape = tuple(getattr(inverse_global_scale, "shape", ()))
    elif global_scale is not None and not isinstance(global_scale, str):
        mode, given = "given", export_factor("global_scale", global_scale)
        stored_shape = tuple(getattr(global_scale, "shape", ()))
    elif global_scale == "row":
        mode, given, stored_shape = "row", None, (*batches, rows)
    elif global_scale in (None, "tensor"):
        mode, given, stored_shape = "tensor", None, (*batches, 1) if batches else ()
    else:
        raise ValueError(f"global_scale is {global_scale!r}; expected 'tensor', 'row' or a value")

    if counts is not None and not is_array(counts):
        counts = _count_array(counts, x)
    scales_shape = (*batches, rows, row_scales) if scale_layout == "plain" else (*batches, batch_scales)
    data, scales = empty(x, (*batches, rows, row_bytes), "uint8"), empty(x, scales_shape, "uint8")
    stored = empty(x, stored_shape, "float32")
    valid = None if counts is None else export("counts", counts)
    library.quantize(source, rule, mode, given, valid, *(export("out", array) for array in (data, scales, stored)), tag)
    return QTensor(data, scales, format, stored, scale_layout, block)


def _count_array(counts: Any, x: Array) -> Array:
    if not isinstance(counts, Sequence) or not all(hasattr(count, "__index__") for count in counts):
        raise TypeError(f"counts is {counts!r}; expected an int32 array or a list of integers")
    module = namespace(x)
    return module.asarray(
        [min(max(int(count), 0), x.shape[-2]) for count in counts], dtype=module.int32, device=x.device
    )


def dequantize(q: QTensor, dtype: Any = None) -> Array:
    """Returns (code * block scale) * global scale, as float32 unless `dtype` is float16 or bfloat16."""
    if not isinstance(q, QTensor):
        raise refuse_operand("q", q)
    (view,) = views_of([q])
    out = empty(q.data, q.shape, "float32" if dtype is None else float_type_name("dtype", dtype))
    library.dequantize(view, export("out", out))
    return out
