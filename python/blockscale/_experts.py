"""Mixtures of experts. The routing stays on the device, so that one captured graph serves any."""

from typing import Any

import numpy as np

from blockscale._arrays import Array, empty, export, export_optional, fill_with_zeros, float_type_name
from blockscale._library import direct, library
from blockscale._operands import (
    Weights,
    check_weights,
    export_operands,
    export_result,
    export_settings,
    export_terms,
    have_sound_shapes,
    new_result,
    result_parts,
)
from blockscale._qtensor import QTensor, views_of
from blockscale._quant import InverseRope, Quant, export_fusions
from blockscale._tracing import call_operator, is_compiling

_moe, _direct_moe_gemm = library.moe, direct(library.moe_gemm)


def moe_gemm(
    a: QTensor | Array,
    b: Weights,
    offsets: Array | None = None,
    counts: Array | None = None,
    out: Array | QTensor | None = None,
    out_dtype: Any = None,
    alpha: Array | float | None = None,
    bias: Array | None = None,
    row_scale: Array | None = None,
    quantize_a: str | Quant | None = None,
    out_format: str | Quant | None = None,
    *,
    inverse_rope: InverseRope | None = None,
    spans: bool = False,
    expected_m: int | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    tile: tuple[int, int] | None = None,
) -> Array:
    """Multiplies each expert's rows of `a` by its weights. The other arguments are as for `gemm`.

    Rows that no expert has are left as they are in a given `out`, and are otherwise zero. So is the global scale
    of an nvfp4 result, if no expert has any row.

    Args:
        a: `[T, K]` with `offsets`, or `[E, most rows, K]` with `counts`.
        b: `[E, N, K]`.
        offsets: int32 of shape `[E]`, read when the product runs: where each expert's rows end, and the next one's
            start. They should not decrease.
        counts: In their place: how many rows of each batch are used. Either is clamped to the rows that exist.
        alpha: A number, or a float32 array of one element or of shape `[E, 1]`.
        bias: `[N]` or `[E, N]`.
        quantize_a: Rows that no expert has are not read, so they alter no scale.
        expected_m: A tuning hint: the rows of one expert. By default T / E, or with `counts` the most rows.
    """
    if is_compiling():
        options = quantize_a, out_format, inverse_rope, spans, expected_m, batch_invariant, backend, tile
        return call_operator("moe_gemm", a, b, offsets, counts, out, out_dtype, alpha, bias, row_scale, *options)
    if (offsets is None) == (counts is None):
        given = "neither offsets nor counts is" if offsets is None else "offsets and counts are both"
        raise ValueError(f"{given} given; expected one of them")
    settings = export_settings(False, out_dtype, backend, tile, expected_m, batch_invariant)
    fusions = export_fusions(quantize_a, out_format, inverse_rope, spans, False)
    x, w = a._view if type(a) is QTensor else a, getattr(b, "_view", None)
    if out is None:
        if not have_sound_shapes(x, w):
            export_operands(a, b)  # refuses them, or brings their shapes up to date
        out = new_result(a, b, out_dtype, out_format, spans)
        for part in (out,) if out_format is None else (out.data, out.scales, out.global_scale):
            if part is not None:
                fill_with_zeros(part)
    c = result_parts(out, out_dtype, out_format)
    if not _direct_moe_gemm(offsets, counts, x, w, *c, alpha, bias, row_scale, *settings, *fusions):
        routing = export_optional("offsets", offsets), export_optional("counts", counts)
        arrays = *routing, *export_operands(a, b), *export_result(out, out_format)
        library.moe_gemm(*arrays, *export_terms(alpha, bias, row_scale), *settings, *fusions)
    return out


def moe(
    x: Array,
    gate_up: Weights,
    down: Weights,
    topk_ids: Array,
    topk_weights: Array,
    activation: str = "swiglu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    limit: float | None = None,
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    expected_m: int | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    tile: tuple[int, int] | None = None,
) -> Array:
    """Returns, for each token, the weighted sum of what its experts make of it.

    Each product's result, and the activation's, is rounded to `x`'s type. The sum is in FP32, in the order of the ids.
    On a GPU the call uses PyTorch's current stream, never synchronizes, and can be captured in a CUDA graph.

    Args:
        x: `[..., H]`, in bfloat16 or float16, and on the CPU also float32.
        gate_up: A QTensor in any format, or prepared weights, of shape `[E, 2 * I, H]`.
        down: Likewise, `[E, H, I]`.
        topk_ids: `[..., k]`, in int32 or int64. An id outside `[0, E)` adds nothing, whatever its weight.
        topk_weights: `[..., k]`, in float32, float16 or bfloat16.
        activation: `"swiglu"` is `g * sigmoid(g) * u`, with all gate rows first and then all up rows. `"gpt_oss"` is
            `g * sigmoid(1.702 * g) * (u + 1)`, with even rows as gates and odd ones as up.
        gate_up_bias: `[E, 2 * I]` in the order of the rows, or `[2 * I]`.
        down_bias: `[E, H]` or `[H]`. It is added before a weight multiplies.
        limit: First cuts g to at most this, and u to within plus or minus this. By default none, or 7 for `"gpt_oss"`.
        out: Of `x`'s shape. It may not overlap an operand.
        out_dtype: float32, float16 or bfloat16. By default that of `out`, else of `x`.
        expected_m: A tuning hint: the rows of one expert. By default the ids are taken to be spread evenly.
        batch_invariant: As for `gemm`, like `backend` and `tile`.
    """
    if is_compiling():
        layer = x, gate_up, down, topk_ids, topk_weights, activation, gate_up_bias, down_bias, limit
        return call_operator("moe", *layer, out, out_dtype, expected_m, batch_invariant, backend, tile)
    settings = export_settings(False, out_dtype, backend, tile, expected_m, batch_invariant)
    check_weights("gate_up", gate_up)
    check_weights("down", down)
    if limit is not None and not isinstance(limit, (int, float, np.integer, np.floating)):
        raise TypeError(f"limit is of type {type(limit).__name__}; expected a number or None")
    tokens = export("x", x)
    if out is None:
        out = new_tokens(x, out_dtype)
    _moe(
        tokens,
        *views_of((gate_up, down)),
        export("topk_ids", topk_ids),
        export("topk_weights", topk_weights),
        export("out", out, written=True),
        activation,
        None if limit is None else float(limit),
        export_optional("gate_up_bias", gate_up_bias),
        export_optional("down_bias", down_bias),
        *settings,
    )
    return out


def new_tokens(x: Array, out_dtype: Any, **_: Any) -> Array:
    """An unfilled result of `moe`."""
    return empty(x, x.shape, None if out_dtype is None else float_type_name("out_dtype", out_dtype))
