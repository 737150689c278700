"""Up to 16 tokens that a GPU's blocks decode or quantize themselves, alone or as a cluster."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import error_ratio
from kinds import KINDS
from quantizing import assert_same_qtensor, fused, in_spans, random_rope, rotated, spread_values
from support import DTYPES, LAYOUTS, assert_same_bits

SHAPES = {
    "alone": (3, 70, 1184),
    "pair": (7, 200, 3104),
    "eight": (8, 290, 8352),
    "stretches": (5, 40, 33_056),
    "one_stage": (9, 70, 96),
    "cut": (16, 290, 8352),
    "long": (16, 40, 33_056),
}
"""(M, N, K). The first four are the narrow kernel's ways to share out tokens, the last of them too long for a cluster
to hold at once. The wide kernel takes the rest, and all of them if the weights are bytes."""


@pytest.fixture(params=SHAPES.values(), ids=SHAPES)
def few(request):
    return request.param


@pytest.mark.parametrize("a_kind", [name for name in KINDS if name not in ("fp8_block", "fp8_rows")])
@pytest.mark.parametrize("b_kind", ["nvfp4", "mxfp6_e2m3", "mxfp8"])
def test_few_quantized_tokens(place, a_kind, b_kind):
    for i, (m, k) in enumerate([(1, 16384), (2, 1216), (5, 1984), (9, 960), (16, 64)]):
        place.verify(*place.pair((a_kind, b_kind), (m, 70, k), i, LAYOUTS[i % 2]))


@pytest.mark.parametrize("b_kind", ["nvfp4", "mxfp4", "mxfp6_e3m2", "mxfp8"])
def test_few_tokens_give_the_bits_of_quantizing_first(place, b_kind, few):
    rng, (m, n, k) = np.random.default_rng(0), few
    b = bs.prepare(place.operand(rng, b_kind, n, k))
    for dtype in ("bfloat16", "float16"):
        x = place.floats(spread_values(rng, m, k), dtype)
        a = bs.quantize(x, "mxfp8")
        c = fused(place, in_spans(x, 2), b, "mxfp8", {}, spans=True)
        assert error_ratio(c, a, bs.dequantize(b)) <= 1
        assert_same_bits(c, place.product(a, b))


@pytest.mark.parametrize("b_kind", ["mxfp4", "mxfp8"])
def test_few_tokens_in_rotated_batches(place, b_kind, few):
    rng, (m, n, k) = np.random.default_rng(0), few
    x, b = place.operand(rng, "bfloat16", m, 3, k).transpose(0, 1), place.operand(rng, b_kind, 3, n // 32 * 32, k)
    rope = random_rope(place, rng, m, 16, 32)
    c = fused(place, x, b, "mxfp8", {}, inverse_rope=rope)
    assert error_ratio(c, bs.quantize(rotated(place, x, rope), "mxfp8"), b) <= 1
    q = bs.gemm(x, b, quantize_a="mxfp8", inverse_rope=rope, out_format="mxfp8", backend=place.backend)
    assert_same_qtensor(q, bs.quantize(c.bfloat16(), "mxfp8"))


@pytest.mark.parametrize("cache", DTYPES)
@pytest.mark.parametrize(("rope_dim", "head_dim"), [(32, 32), (64, 96), (64, 512), (160, 192), (48, 64), (32, 48)])
def test_rotated_tokens_give_the_bits_of_quantizing_first(place, rope_dim, head_dim, cache):
    rng = np.random.default_rng(0)
    # A cluster shares the first product's K. In the second, some blocks have two tiles.
    for m, n, heads, b_kind, index in [(16, 70, 22, "mxfp4", np.int32), (3, 17_000, 2, "mxfp8", np.int64)]:
        k = heads * head_dim
        x, b = place.floats(spread_values(rng, m, k), "bfloat16"), place.operand(rng, b_kind, n, k)
        rope = random_rope(place, rng, m, rope_dim, head_dim, cache, index)
        expected = place.verify(bs.quantize(rotated(place, x, rope), "mxfp8"), b)
        assert_same_bits(fused(place, x, b, "mxfp8", {}, inverse_rope=rope), expected)
        unaligned = replace(rope, cos_sin_cache=torch.nn.functional.pad(rope.cos_sin_cache, (1, 0))[:, 1:])
        assert_same_bits(fused(place, x, b, "mxfp8", {}, inverse_rope=unaligned), expected)


@pytest.mark.parametrize("m", [5, 16])
def test_few_tokens_in_strided_batches(place, m):
    rng = np.random.default_rng(m)
    x, b = place.operand(rng, "bfloat16", m, 3, 1184).transpose(0, 1), place.operand(rng, "mxfp4", 3, 96, 1184)
    c = fused(place, x, b, "mxfp8", {})
    assert error_ratio(c, bs.quantize(x, "mxfp8"), b) <= 1
    q = bs.gemm(x, b, quantize_a="mxfp8", out_format="mxfp4", backend=place.backend)
    assert_same_qtensor(q, bs.quantize(c.bfloat16(), "mxfp4"))


@pytest.mark.parametrize("spans", [False, True])
@pytest.mark.parametrize("b_kind", ["mxfp6_e3m2", "mxfp8"])
def test_an_extreme_block_is_seen_by_every_tile(place, b_kind, spans, few):
    # Each token has one block that BF16 cannot round, and a row of MXFP8 has one that it cannot hold.
    rng, (m, n, k) = np.random.default_rng(0), few
    codes, scales = KINDS[b_kind].random(rng, n, k)
    scales -= 40
    scales[n - 3, -1] = 0
    values = rng.standard_normal((m, k // 32, 32))
    values[range(m), rng.integers(0, k // 32, m)] = rng.uniform(1, 1.7, (m, 32)) * 2.0**126
    x, b = place.floats(values.reshape(m, k), "bfloat16"), place.build(b_kind, codes, scales)
    c = fused(place, in_spans(x, 2) if spans else x, b, "mxfp8", {}, spans=spans)
    assert c.isfinite().all()
    assert error_ratio(c, bs.quantize(x, "mxfp8"), b) <= 1


@pytest.mark.parametrize("k", [128, 256, 352])
@pytest.mark.parametrize("kinds", [("nvfp4", "nvfp4"), ("mxfp6_e2m3", "mxfp4"), ("bfloat16", "mxfp8")])
def test_converters_keep_their_turns_from_tile_to_tile(gpu, kinds, k):
    a, b = gpu.pair(kinds, (13, 70_016, k))
    c = gpu.verify(a, b, "bfloat16")
    assert_same_qtensor(bs.gemm(a, b, out_format="mxfp8", backend=gpu.backend), bs.quantize(c, "mxfp8"))


def test_these_shapes_reach_the_ways_they_are_named_for(hopper):
    x, b = hopper.pair(("bfloat16", "mxfp4"), SHAPES["pair"])
    assert "stage by stage" in bs.explain_gemm(x, b, quantize_a="mxfp8")
    assert "into shared memory" in bs.explain_gemm(in_spans(x, 2), b, quantize_a="mxfp8", spans=True)
    assert "into shared memory" in bs.explain_gemm(*hopper.pair(("mxfp6_e2m3", "nvfp4"), (5, 70, 1984)))
    assert "in registers" in bs.explain_gemm(*hopper.pair(("fp8", "nvfp4"), SHAPES["cut"]))
    assert "into the ring" in bs.explain_gemm(*hopper.pair(("bfloat16", "mxfp8"), (13, 70_016, 128)))
    plan = bs.explain_gemm(*hopper.pair(("bfloat16", "mxfp4"), SHAPES["cut"]), quantize_a="mxfp8")
    assert "into the ring" in plan
    assert "K cut" in plan
