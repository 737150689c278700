"""b12x's dense products, on PyTorch tensors. Its matrices have their batches last: `(rows, row bytes, L)`."""

from dataclasses import replace
from math import ceil
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale._arrays import float_type_name
from blockscale.compat._b12x_arguments import (
    checked_qtensor,
    expect_shape,
    expect_together,
    format_of,
    on_stream,
    output,
    own_format,
    read_alpha,
    read_operand,
    refuse_outside_fp6,
    unpack,
    usable_hints,
)

__all__ = ["dense_gemm", "dense_gemm_fused_quant_a", "dense_gemm_fused_quant_a_grouped"]

_ROWS_RULE = bs.Quant("mxfp8", rule="rows")


def dense_gemm(
    lhs: tuple[Tensor, Tensor],
    rhs: tuple[Tensor, Tensor],
    out: Tensor | None = None,
    *,
    ab_dtype: str,
    sf_dtype: str,
    c_dtype: str,
    sf_vec_size: int,
    sm_count: int | None = None,
    mma_tiler_mn: tuple[int, int] | None = None,
    cluster_shape_mn: tuple[int, int] = (1, 1),
    alpha: Tensor | None = None,
    alpha_dtype: str | None = None,
    expected_m: int | None = None,
    load_path: str | None = None,
    swap_ab: bool | None = None,
    sfb_k_replicated: bool = False,
    rhs_values_tiled: Tensor | None = None,
    _quantized_c: tuple[Tensor, Tensor, Tensor] | None = None,
    stream: object = None,
    a_preexpanded: bool = False,
    b_preexpanded: bool = False,
    b_packed: bool = False,
    a_fmt: str | None = None,
    b_fmt: str | None = None,
    x_bf16: Tensor | None = None,
    w_gscale: Tensor | None = None,
    plain_fp8: bool = False,
    row_scale: Tensor | None = None,
    block_fp8: bool = False,
) -> Tensor:
    """Returns `alpha * A @ B.T` for each batch, as `(M, N, L)` with strides `(N, 1, M * N)`, or in `out`.

    The keywords that are not listed here are tuning hints, of which only `expected_m` has an effect.

    Args:
        lhs: A, `(M, row bytes, L)`, and its interleaved scales.
        rhs: B, `(N, row bytes, L)`, and its interleaved scales.
        ab_dtype: With `sf_dtype` and `sf_vec_size`, the format: NVFP4, MXFP4, MXFP6 or MXFP8.
        c_dtype: float32, float16 or bfloat16.
        alpha: One element, or one for each batch. Its bytes are read as `alpha_dtype`, if that is given.
        _quantized_c: MXFP8 codes `(M, L * N)`, plain scales and interleaved scales, which get the result with its
            batches side by side. The tensor that is returned is then not written.
        stream: Where all the work is queued: a `torch.cuda.Stream` or a raw handle. By default the current one.
        a_fmt: For MXFP6, A's own type: `"e2m3"`, `"e3m2"` or `"e4m3"`. `b_fmt` is B's.
        a_preexpanded: For MXFP6, each of A's codes has a byte. `b_preexpanded` says so of B.
        x_bf16: For MXFP6, `(M, K)` values that are quantized and take A's place in every batch. They are multiplied by
            one `g`, from the largest magnitude of all rows, which `alpha` must undo.
        w_gscale: Comes with `x_bf16`, and is not read: `alpha` must undo it too.
        plain_fp8: The codes are E4M3, and the scales are not read.
        row_scale: `(M,)`. It multiplies the rounded result, which is then rounded again.
        block_fp8: The codes are E4M3, with float32 scales for 1x128 blocks of A and 128x128 blocks of B.
    """
    format = format_of((ab_dtype, sf_dtype, sf_vec_size), plain_fp8, block_fp8)
    dtype = float_type_name("c_dtype", c_dtype)
    expect_together(x_bf16=x_bf16, w_gscale=w_gscale)
    if not format.startswith("mxfp6"):
        refuse_outside_fp6(
            ab_dtype, a_fmt=a_fmt, b_fmt=b_fmt, a_preexpanded=a_preexpanded, b_preexpanded=b_preexpanded, x_bf16=x_bf16
        )
    if _quantized_c is not None and dtype != "bfloat16":
        raise ValueError(f"c_dtype is {c_dtype!r}; expected 'bfloat16', since _quantized_c is given")
    a_format, b_format = own_format("a_fmt", a_fmt, format), own_format("b_fmt", b_fmt, format)
    (codes, scales), (b, sfb) = unpack("lhs", lhs, 2), unpack("rhs", rhs, 2)
    m, _, batches = expect_shape("lhs", codes, "M", "row bytes", "L")
    w = read_operand("rhs", b, sfb, b_format, batches, b_preexpanded)

    with on_stream(stream, codes.device):
        if x_bf16 is None:
            a = read_operand("lhs", codes, scales, a_format, batches, a_preexpanded, block_rows=1)
        else:
            expect_shape("x_bf16", x_bf16, m, w.shape[-1])
            a = _quantize_without_undoing(x_bf16, a_format, batches)
        out = output(out, m, w, dtype)
        options = {"alpha": read_alpha(alpha, alpha_dtype, batches), "row_scale": row_scale, **usable_hints(expected_m)}
        if _quantized_c is None:
            bs.gemm(a, w, out.permute(2, 0, 1), **options)
        else:
            _multiply_and_quantize(a, w, *unpack("_quantized_c", _quantized_c, 3), **options)
    return out


def dense_gemm_fused_quant_a(
    source: Tensor,
    b: Tensor,
    sfb: Tensor,
    *,
    out: Tensor | None = None,
    expected_m: int | None = None,
    sfb_k_replicated: bool = False,
    rhs_values_tiled: Tensor | None = None,
    a_inner_span: int = 0,
    mma_tiler_mn: tuple[int, int] | None = None,
    _atomic_output_precleared: bool = False,
    stream: object = None,
) -> Tensor:
    """Quantizes `source` to MXFP8 by the `"rows"` rule and multiplies it by `b`. Returns BF16 `(M, N, 1)`.

    `out`, `stream` and the hints are as for `dense_gemm`.

    Args:
        source: `(M, K)`, or `(M, a_inner_span, K / a_inner_span)`: a batched result, read side by side.
        b: MXFP8 codes `(N, K, 1)`, whose interleaved scales are `sfb`.
    """
    w = read_operand("b", b, sfb, "mxfp8", 1)
    if a_inner_span == 0:
        expect_shape("source", source, "M", w.shape[-1])
        return _quantize_and_multiply(source[None], w, out, stream, **usable_hints(expected_m))
    if a_inner_span < 0 or w.shape[-1] % a_inner_span != 0:
        raise ValueError(f"a_inner_span is {a_inner_span}; expected 0, or a divisor of K = {w.shape[-1]}")
    expect_shape("source", source, "M", a_inner_span, w.shape[-1] // a_inner_span)
    return _quantize_and_multiply(source.mT[None], w, out, stream, spans=True, **usable_hints(expected_m))


def dense_gemm_fused_quant_a_grouped(
    source: Tensor,
    b: Tensor,
    sfb: Tensor,
    *,
    groups: int,
    out: Tensor | None = None,
    positions: Tensor | None = None,
    cos_sin_cache: Tensor | None = None,
    head_dim: int = 0,
    nope_dim: int = 0,
    rope_dim: int = 0,
    expected_m: int | None = None,
    sfb_k_replicated: bool = False,
    mma_tiler_mn: tuple[int, int] | None = None,
    stream: object = None,
) -> Tensor:
    """`dense_gemm_fused_quant_a` of each `source[:, g]` and `b[..., g]`. Returns BF16 `(M, N, groups)`.

    Args:
        source: `(M, groups, K)`.
        b: MXFP8 codes `(N, K, groups)`, whose interleaved scales are `sfb`.
        positions: `(M,)`. With `cos_sin_cache`, `(P, rope_dim)`, it switches on the inverse rotary embedding of the
            last `rope_dim` values of each head, which come after `nope_dim` others.
    """
    w = read_operand("b", b, sfb, "mxfp8", groups)
    expect_shape("source", source, "M", groups, w.shape[-1])
    expect_together(positions=positions, cos_sin_cache=cos_sin_cache)
    rope = None
    if cos_sin_cache is not None:
        if head_dim != nope_dim + rope_dim:
            raise ValueError(f"head_dim is {head_dim}; expected nope_dim + rope_dim, which is {nope_dim + rope_dim}")
        expect_shape("cos_sin_cache", cos_sin_cache, "P", rope_dim)
        rope = bs.InverseRope(positions, cos_sin_cache, head_dim)
    return _quantize_and_multiply(source.transpose(0, 1), w, out, stream, inverse_rope=rope, **usable_hints(expected_m))


def _quantize_and_multiply(x: Tensor, w: bs.QTensor, out: Tensor | None, stream: object, **options: Any) -> Tensor:
    """`x` has its batches first."""
    with on_stream(stream, x.device):
        out = output(out, x.shape[1], w, "bfloat16")
        bs.gemm(x, w, out.permute(2, 0, 1), quantize_a=_ROWS_RULE, **options)
    return out


def _quantize_without_undoing(x: Tensor, format: str, batches: int) -> bs.QTensor:
    """The codes of `x * g`, as every batch."""
    q: Any = bs.quantize(x, format, "tensor", rule="global")
    return bs.QTensor(q.data.expand(batches, -1, -1), q.scales.expand(batches, -1, -1), format)


def _multiply_and_quantize(
    a: bs.QTensor, w: bs.QTensor, codes: Tensor, plain: Tensor, interleaved: Tensor, **options: Any
) -> None:
    batches, n, _ = w.shape
    expect_shape("_quantized_c[0]", codes, a.shape[1], batches * n)
    expect_shape("_quantized_c[1]", plain, a.shape[1], batches * n // 32)
    checked_qtensor("_quantized_c", codes, plain, "mxfp8")  # for its checks
    result = checked_qtensor("_quantized_c", codes, interleaved, "mxfp8", scale_layout="interleaved")
    out_format = replace(_ROWS_RULE, scale_layout="interleaved")
    bs.gemm(a, w, result, out_format=out_format, side_by_side=True, **options)
    _copy_scales(plain.view(torch.uint8), interleaved.view(torch.uint8))


def _copy_scales(plain: Tensor, interleaved: Tensor) -> None:
    """Into `plain`. With up to 32 rows of whole tiles, that is one launch."""
    rows, blocks = plain.shape
    across, (whole, rest) = ceil(blocks / 4), divmod(blocks, 4)
    sizes = ceil(rows / 128), min(ceil(rows / 32), 4), 32, across, 4
    tiles = interleaved.as_strided(sizes, (across * 512, 4, 16, 512, 1)).flatten(0, 2)[:rows]
    plain[:, : 4 * whole].view(rows, whole, 4).copy_(tiles[:, :whole])
    if rest:
        plain[:, 4 * whole :].copy_(tiles[:, whole, :rest])
