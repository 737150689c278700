"""Operands as b12x lays them out, and its calls on them."""

import numpy as np
import torch

from blockscale._reference import error_ratio
from blockscale.compat import b12x
from kinds import KINDS
from support import exact_product, six_dimensional

MX = {"sf_dtype": "float8_e8m0fnu", "sf_vec_size": 32}
MODES = {
    "nvfp4": {"ab_dtype": "float4_e2m1fn", "sf_dtype": "float8_e4m3fn", "sf_vec_size": 16},
    "mxfp4": {"ab_dtype": "float4_e2m1fn", **MX},
    "mxfp6_e2m3": {"ab_dtype": "float6_e2m3fn", **MX},
    "mxfp6_e3m2": {"ab_dtype": "float6_e3m2fn", **MX},
    "mxfp8": {"ab_dtype": "float8_e4m3fn", **MX},
    "fp8": {"ab_dtype": "float8_e4m3fn", **MX, "plain_fp8": True},
    "fp8_block": {"ab_dtype": "float8_e4m3fn", "sf_dtype": "float32", "sf_vec_size": 128, "block_fp8": True},
}
"""The keywords of `dense_gemm` for each format."""


def operand(target, kind, *shape, seed=0):
    return target.operand(np.random.default_rng([seed, *shape]), kind, *shape, layout="interleaved")


def operands(target, format, m=5, n=40, k=256, batches=2):
    a_kind = "fp8_rows" if format == "fp8_block" else format
    return operand(target, a_kind, batches, m, k), operand(target, format, batches, n, k, seed=1)


def batches_last(q):
    """The codes and scales of `[L, rows, K]`, with the types that b12x gives them."""
    batches, rows, k = q.shape
    code_type = {4: torch.float4_e2m1fn_x2, 6: torch.uint8, 8: torch.float8_e4m3fn}[q.data.shape[-1] * 8 // k]
    codes = q.data.view(code_type).permute(1, 2, 0)
    if q.format == "fp8":
        return codes, torch.full((512,), 255, dtype=torch.uint8, device=codes.device)
    if q.format == "fp8_block":
        return codes, q.scales[0] if batches == 1 else q.scales.permute(1, 2, 0)
    scales = q.scales.view(torch.float8_e4m3fn if q.format == "nvfp4" else torch.float8_e8m0fnu)
    return codes, six_dimensional(scales, rows, k * 16 // KINDS[q.format].block)


def poisoned_out(target, m, n, batches, dtype="bfloat16"):
    return target.poisoned(batches, m, n, dtype=dtype).permute(1, 2, 0)


def multiply(target, a, b, c_dtype="bfloat16", **keywords):
    """`dense_gemm` into a poisoned output, by default in b's mode. Returns that with its batches first."""
    out = poisoned_out(target, a.shape[1], b.shape[1], a.shape[0], c_dtype)
    keywords = MODES[b.format] | keywords
    assert b12x.dense_gemm(batches_last(a), batches_last(b), out, c_dtype=c_dtype, **keywords) is out
    return out.permute(2, 0, 1)


def verify(target, a, b, **keywords):
    assert error_ratio(multiply(target, a, b, **keywords), a, b) <= 1


def assert_is_golden_sum(c, a, b, golden_sum, alpha=1.0):
    """The operands' exact product is the golden one, and `c` is within the promised bound of it."""
    torch.testing.assert_close(exact_product(a, b).float().cpu(), torch.tensor(golden_sum), rtol=2**-22, atol=1e-6)
    assert error_ratio(c, a, b, alpha) <= 1


def quantized_c(target, m, width):
    """Buffers for `_quantized_c`, full of NaN."""
    sizes = (m, width), (m, width // 32), (-(-m // 128) * -(-width // 128) * 512,)
    codes, plain, flat = (torch.full(size, 255, dtype=torch.uint8, device=target.device) for size in sizes)
    scales = plain.view(torch.float8_e8m0fnu), six_dimensional(flat.view(torch.float8_e8m0fnu), m, width // 2)
    return codes.view(torch.float8_e4m3fn), *scales


def stored_bytes_of(view):
    """Of a 6-D view of scales, in memory order."""
    return view.view(torch.uint8).permute(5, 2, 4, 0, 1, 3).flatten()
