"""Up to 16 tokens that a GPU's blocks decode or quantize themselves, alone or as a cluster."""

import numpy as np
import pytest

import blockscale as bs
from blockscale._reference import error_ratio
from kinds import KINDS
from quantizing import assert_same_qtensor, fused, in_spans, random_rope, rotated, spread_values
from support import LAYOUTS, assert_same_bits

HELD = {"alone": (3, 70, 1184), "pair": (7, 200, 3104), "eight": (11, 290, 8352), "stretches": (16, 40, 33_056)}
"""(M, N, K) for each way to share out the tokens. The last are too long for a cluster to hold at once."""


@pytest.fixture(params=HELD.values(), ids=HELD)
def held(request):
    return request.param


@pytest.mark.parametrize("a_kind", [name for name in KINDS if name not in ("fp8_block", "fp8_rows")])
@pytest.mark.parametrize("b_kind", ["nvfp4", "mxfp6_e2m3", "mxfp8"])
def test_few_quantized_tokens(place, a_kind, b_kind):
    for i, (m, k) in enumerate([(1, 16384), (2, 1216), (5, 1984), (9, 960), (16, 64)]):
        place.verify(*place.pair((a_kind, b_kind), (m, 70, k), i, LAYOUTS[i % 2]))


@pytest.mark.parametrize("b_kind", ["nvfp4", "mxfp4", "mxfp6_e3m2", "mxfp8"])
def test_held_tokens_give_the_bits_of_quantizing_first(place, b_kind, held):
    rng, (m, n, k) = np.random.default_rng(0), held
    b = bs.prepare(place.operand(rng, b_kind, n, k))
    for dtype in ("bfloat16", "float16"):
        x = place.floats(spread_values(rng, m, k), dtype)
        a = bs.quantize(x, "mxfp8")
        c = fused(place, in_spans(x, 2), b, "mxfp8", {}, spans=True)
        assert error_ratio(c, a, bs.dequantize(b)) <= 1
        assert_same_bits(c, place.product(a, b))


def test_held_tokens_in_rotated_batches(place, held):
    rng, (m, n, k) = np.random.default_rng(0), held
    x, b = place.operand(rng, "bfloat16", m, 3, k).transpose(0, 1), place.operand(rng, "mxfp8", 3, n // 32 * 32, k)
    rope = random_rope(place, rng, m, 16, 32)
    c = fused(place, x, b, "mxfp8", {}, inverse_rope=rope)
    assert error_ratio(c, bs.quantize(rotated(place, x, rope), "mxfp8"), b) <= 1
    q = bs.gemm(x, b, quantize_a="mxfp8", inverse_rope=rope, out_format="mxfp8", backend=place.backend)
    assert_same_qtensor(q, bs.quantize(c.bfloat16(), "mxfp8"))


@pytest.mark.parametrize("m", [5, 16])
def test_rounded_tokens_in_strided_batches(place, m):
    rng = np.random.default_rng(m)
    x, b = place.operand(rng, "bfloat16", m, 3, 1184).transpose(0, 1), place.operand(rng, "mxfp4", 3, 96, 1184)
    c = fused(place, x, b, "mxfp8", {})
    assert error_ratio(c, bs.quantize(x, "mxfp8"), b) <= 1
    q = bs.gemm(x, b, quantize_a="mxfp8", out_format="mxfp4", backend=place.backend)
    assert_same_qtensor(q, bs.quantize(c.bfloat16(), "mxfp4"))


@pytest.mark.parametrize("spans", [False, True])
def test_an_extreme_block_is_seen_by_every_tile(place, spans, held):
    # Each token has one block that BF16 cannot round, and one row of b has one that it cannot hold.
    rng, (m, n, k) = np.random.default_rng(0), held
    codes, scales = KINDS["mxfp8"].random(rng, n, k)
    scales -= 40
    scales[n - 3, -1] = 0
    values = rng.standard_normal((m, k // 32, 32))
    values[range(m), rng.integers(0, k // 32, m)] = rng.uniform(1, 1.7, (m, 32)) * 2.0**126
    x, b = place.floats(values.reshape(m, k), "bfloat16"), place.build("mxfp8", codes, scales)
    c = fused(place, in_spans(x, 2) if spans else x, b, "mxfp8", {}, spans=spans)
    assert c.isfinite().all()
    assert error_ratio(c, bs.quantize(x, "mxfp8"), b) <= 1


def test_these_shapes_reach_the_ways_they_are_named_for(hopper):
    x, b = hopper.pair(("bfloat16", "mxfp8"), HELD["pair"])
    assert "stage by stage" in bs.explain_gemm(x, b, quantize_a="mxfp8")
    assert "into shared memory" in bs.explain_gemm(in_spans(x, 2), b, quantize_a="mxfp8", spans=True)
    assert "into shared memory" in bs.explain_gemm(*hopper.pair(("mxfp6_e2m3", "nvfp4"), (9, 70, 960)))
