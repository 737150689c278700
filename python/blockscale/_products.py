"""Products of quantized matrices. Every microsecond here delays the GPU."""

from collections.abc import Callable, Sequence
from typing import Any

from blockscale._arrays import Array, export, export_factor, export_optional, is_array
from blockscale._library import direct, library
from blockscale._operands import (
    DEFAULT_SETTINGS,
    Weights,
    check_weights,
    export_operands,
    export_result,
    export_settings,
    export_terms,
    export_values,
    have_sound_shapes,
    new_result,
    result_parts,
)
from blockscale._qtensor import QTensor, views_of
from blockscale._quant import InverseRope, Quant, export_fusions
from blockscale._tracing import call_operator, is_compiling

_direct_gemm, _direct_grouped_gemm = direct(library.gemm), direct(library.grouped_gemm)


def gemm(
    a: QTensor | Array,
    b: Weights,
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
    side_by_side: bool = False,
    expected_m: int | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    tile: tuple[int, int] | None = None,
) -> Array:
    """Returns `(alpha * a @ b.T + bias) * row_scale[..., None]`, summed in FP32.

    On a GPU the call uses PyTorch's current stream, never synchronizes, and can be captured in a CUDA graph.

    Args:
        a: A QTensor of shape `[M, K]` or `[L, M, K]`. Or values that are used as they are, of shape `[..., K]`:
            bfloat16 or float16, and on the CPU also float32.
        b: A QTensor in any format, or prepared weights: `[N, K]`, or `[L, N, K]` if `a` is `[L, M, K]`.
        out: Of `a`'s shape, with N for K; rows may be strided. It may not overlap an operand. With
            `out_format` it is a QTensor that is stored as that says.
        out_dtype: float32, float16 or bfloat16. By default that of `out`, else of an unquantized `a`, else bfloat16
            (float32 for NumPy).
        alpha: A number, or a float32 array of one element or of shape `[L, 1]`, read when the product runs.
        bias: `[N]` or `[L, N]`, in float32, float16 or bfloat16. It is added before the result is rounded.
        row_scale: `[M]` or `[L, M]`, in those types. It multiplies the rounded result, which is then rounded again.
        quantize_a: Quantizes `a`, which may then be float32 anywhere, with the bits that `quantize` gives.
        out_format: Rounds the result to bfloat16 and returns it as a QTensor: mxfp8, mxfp4, or nvfp4 with a given
            global scale. N is a multiple of the format's block.
        inverse_rope: Rotates `a` first, in FP32. Without `quantize_a` the values are then rounded to their own type.
        spans: The last two dimensions of `a` are together K. The last is a multiple of 16; the other has any stride.
        side_by_side: With `out_format`, returns `[L, M, N]` as `[M, L * N]`.
        expected_m: A tuning hint: the M to plan for. The real M may be anything.
        batch_invariant: Makes the bits of a row independent of M, of the other rows and of the hints.
        backend: `"sm120"`, `"sm100"`, `"sm90"`, `"sm80"`, `"cpu"` or `"reference"`. By default the fastest for the
            operands' device.
        tile: A GPU tuning hint, (weight rows, most tokens), with 0 for either left open. The first sizes no tile.
    """
    if is_compiling():
        fused = quantize_a, out_format, inverse_rope, spans, side_by_side
        hints = expected_m, batch_invariant, backend, tile
        return call_operator("gemm", a, b, out, out_dtype, alpha, bias, row_scale, *fused, *hints)
    options = DEFAULT_SETTINGS
    if not (out_dtype is None and backend is None and tile is None and expected_m is None and batch_invariant is False):
        options = export_settings(False, out_dtype, backend, tile, expected_m, batch_invariant)
    if not (quantize_a is out_format is None and inverse_rope is None and spans is side_by_side is False):
        options += export_fusions(quantize_a, out_format, inverse_rope, spans, side_by_side)
    x, w = a._view if type(a) is QTensor else a, getattr(b, "_view", None)
    if out is None:
        if not have_sound_shapes(x, w):
            export_operands(a, b)  # refuses them, or brings their shapes up to date
        out = new_result(a, b, out_dtype, out_format, spans, side_by_side)
    if options is DEFAULT_SETTINGS:  # the commonest call is spared the packing of its arguments
        has_run = _direct_gemm(x, w, out, alpha, bias, row_scale)
    else:
        c = result_parts(out, out_dtype, out_format)
        has_run = _direct_gemm(x, w, *c, alpha, bias, row_scale, *options)
    if not has_run:
        arrays = *export_operands(a, b), *export_result(out, out_format)
        library.gemm(*arrays, *export_terms(alpha, bias, row_scale), *options)
    return out


def explain_gemm(
    a: QTensor | Array,
    b: Weights,
    *,
    quantize_a: str | Quant | None = None,
    out_format: str | Quant | None = None,
    inverse_rope: InverseRope | None = None,
    spans: bool = False,
    side_by_side: bool = False,
    expected_m: int | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    tile: tuple[int, int] | None = None,
) -> str:
    """Returns the back end, kernel and tiles that `gemm` would use, as text for a person."""
    settings = export_settings(True, None, backend, tile, expected_m, batch_invariant)
    fusions = export_fusions(quantize_a, out_format, inverse_rope, spans, side_by_side)
    operands = export_operands(a, b)
    out = export_result(new_result(a, b, None, out_format, spans, side_by_side), out_format)
    return str(library.gemm(*operands, *out, None, None, None, *settings, *fusions))


def grouped_gemm(
    a: Sequence[QTensor | Array],
    b: Sequence[Weights],
    out: Sequence[Array] | None = None,
    out_dtype: Any = None,
    alpha: Array | float | Sequence[Array | float] | None = None,
    *,
    bias: Sequence[Array | None] | None = None,
    row_scale: Sequence[Array | None] | None = None,
    expected_m: int | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    tile: tuple[int, int] | None = None,
) -> list[Array]:
    """Returns `gemm(a[i], b[i])` for each group, in one call. The other arguments are as for `gemm`.

    Args:
        a: `[M, K]` for each group, or `[L, M, K]`. Every group has its own formats and sizes, and any size may be 0.
        b: `[N, K]` for each group, or `[L, N, K]`.
        out: `[M, N]` for each group, or `[L, M, N]`; rows may be strided. None may overlap another, or an operand.
        alpha: A number or a float32 array of one element, read when the product runs; or one for each group.
        bias: An array or None for each group.
        row_scale: Likewise.
    """
    if is_compiling():
        hints = expected_m, batch_invariant, backend, tile
        return list(call_operator("grouped_gemm", a, b, out, out_dtype, alpha, bias, row_scale, *hints))
    settings = export_settings(False, out_dtype, backend, tile, expected_m, batch_invariant)
    count = _length("b", b, _length("a", a, None))
    terms = () if alpha is None and bias is None and row_scale is None else _terms(alpha, bias, row_scale, count)
    operands = [x._view if type(x) is QTensor else x for x in a] + [getattr(w, "_view", None) for w in b]
    if out is None:
        if not have_sound_shapes(*operands):
            _grouped_operands(a, b)  # refuses them, or brings their shapes up to date
        out = new_results(a, b, out_dtype)
    _length("out", out, count)
    if not _direct_grouped_gemm(*settings, count, *operands, *out, *terms):
        library.grouped_gemm(*settings, count, *_grouped_operands(a, b), *_export_outputs(out), *terms)
    return list(out)


def explain_grouped_gemm(
    a: Sequence[QTensor | Array],
    b: Sequence[Weights],
    *,
    expected_m: int | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    tile: tuple[int, int] | None = None,
) -> str:
    """Returns the back end, tiles and schedule that `grouped_gemm` would use, as text for a person."""
    settings = export_settings(True, None, backend, tile, expected_m, batch_invariant)
    operands = _grouped_operands(a, b)
    return str(library.grouped_gemm(*settings, len(a), *operands, *_export_outputs(new_results(a, b, None))))


def _grouped_operands(a: Any, b: Any) -> list[Any]:
    """Every a and then every b."""
    _length("b", b, _length("a", a, None))
    for i, w in enumerate(b):
        check_weights(f"b[{i}]", w)
    views = views_of([*(x for x in a if isinstance(x, QTensor)), *b])
    for i, x in enumerate(a):
        if not isinstance(x, QTensor):
            views.insert(i, export_values(f"a[{i}]", x))
    return views


def _export_outputs(out: Sequence[Array]) -> list[Any]:
    return [export(f"out[{i}]", c, written=True) for i, c in enumerate(out)]


def new_results(a: Sequence[Any], b: Sequence[Weights], out_dtype: Any, **_: Any) -> list[Array]:
    return [new_result(x, w, out_dtype) for x, w in zip(a, b, strict=True)]


def _length(argument: str, items: Any, expected: int | None) -> int:
    if not isinstance(items, (list, tuple)):
        raise TypeError(f"{argument} is of type {type(items).__name__}; expected a list with an item for each group")
    if expected is not None and len(items) != expected:
        raise ValueError(f"{argument} has {len(items)} items; expected {expected}, one for each group of a")
    return len(items)


def _terms(alpha: Any, bias: Any, row_scale: Any, count: int) -> list[Any]:
    """Every alpha, then every bias and every row scale."""
    if is_array(alpha) and alpha.ndim == 1 and len(alpha) != 1:
        alpha = [alpha[i : i + 1] for i in range(len(alpha))]
    shared = not isinstance(alpha, (list, tuple))
    terms = [export_factor("alpha", alpha)] * count if shared else _export_each(export_factor, "alpha", alpha, count)
    if bias is not None or row_scale is not None:
        terms += [None] * count if bias is None else _export_each(export_optional, "bias", bias, count)
    if row_scale is not None:
        terms += _export_each(export_optional, "row_scale", row_scale, count)
    return terms


def _export_each(export_one: Callable[[str, Any], Any], argument: str, items: Any, count: int) -> list[Any]:
    _length(argument, items, count)
    return [export_one(f"{argument}[{i}]", item) for i, item in enumerate(items)]
