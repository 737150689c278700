"""FP8 activations meet MXFP4 weights on the FP8 tensor cores, which must lose no weight whatever its scale."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import error_ratio
from experts import Routing
from kinds import KINDS
from support import LAYOUTS, assert_same_bits, assert_same_values, exact_product

pytestmark = pytest.mark.parametrize("a_kind", ["fp8", "fp8_rows"])


def test_which_weights_are_folded(hopper, a_kind):
    a, b = hopper.pair((a_kind, "mxfp4"), (40, 64, 64))
    assert "folded into FP8" in bs.explain_gemm(a, bs.prepare(b))
    for plan in (bs.explain_gemm(a, b), bs.explain_gemm(a, bs.prepare(b), batch_invariant=True)):
        assert ("folded into FP8" in plan) == (a_kind != "fp8")


@pytest.mark.parametrize("spread", [0, 11, 12, 40, 249])
@pytest.mark.parametrize("k", [96, 288, 416])
def test_each_weight_comes_out_exactly(place, a_kind, spread, k):
    # Each row of a picks one weight. Some warpgroups have no row whose scales are further apart than 11.
    rng, n = np.random.default_rng(spread), 300
    codes = rng.integers(0, 16, (n, k), np.uint8)
    spreads = np.where(np.isin(np.arange(n), [0, 37, 200, n - 1]), spread, min(spread, 11))[:, None]
    drops = rng.integers(0, spreads + 1, (n, k // 32))
    drops[:, :2] = rng.permuted(spreads * [0, 1], axis=1)
    b = place.build("mxfp4", codes, (rng.integers(2 + spreads, 252) - drops).astype(np.uint8))
    a = place.holding(a_kind, np.eye(k))
    assert_same_values(place.product(a, bs.prepare(b)).double(), exact_product(a, b))


@pytest.mark.parametrize("m", [*range(17, 257, 16), 256])
def test_each_width(gpu, a_kind, m):
    rng, n, k = np.random.default_rng(m), 200, 352
    codes, scales = KINDS["mxfp4"].random(rng, n, k)
    scales[150, 5] = 0
    a, b = gpu.operand(rng, a_kind, m, k), gpu.build("mxfp4", codes, scales, layout=LAYOUTS[m // 16 % 2])
    for dtype in ("float32", "bfloat16"):
        assert error_ratio(gpu.product(a, bs.prepare(b), dtype, tile=(0, 256)), a, b) <= 1


@pytest.mark.parametrize("m", [40, 300])
def test_nan_scales_and_junk_past_the_end_of_k(place, a_kind, m):
    rng, n, k = np.random.default_rng(0), 130, 160
    codes, scales = KINDS["mxfp4"].random(rng, n, k)
    codes[7, :32], scales[7, 0], scales[-1, -1] = 0, 0xFF, 0xFF
    a, b = place.operand(rng, a_kind, m, k), place.build("mxfp4", codes, scales, layout="interleaved")
    for weights in (b, bs.prepare(b)):
        c = place.product(a, weights)
        assert c.isnan().any(0).nonzero().flatten().tolist() == [7, n - 1]
        assert error_ratio(c, a, b) <= 1


def test_a_graph_follows_weights_that_are_prepared_again(gpu, a_kind):
    rng, k = np.random.default_rng(0), 128
    codes, scales = KINDS["mxfp4"].random(rng, 64, k)
    a, prepared = gpu.holding(a_kind, np.eye(k)), bs.prepare(gpu.build("mxfp4", codes, scales))
    out = gpu.product(a, prepared)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        bs.gemm(a, prepared, out, backend=gpu.backend)
    scales[:, 1] -= 60
    bs.prepare(spread := gpu.build("mxfp4", codes, scales), out=prepared)
    out.fill_(math.nan)
    graph.replay()
    assert_same_values(out.double(), exact_product(a, spread))


@pytest.mark.parametrize("m", [24, 500])
def test_a_quantized_result_has_the_bits_of_two_steps(gpu, a_kind, m):
    a, b = gpu.pair((a_kind, "mxfp4"), (m, 512, 1056))
    options = {"backend": gpu.backend, "tile": (0, 256)}
    fused = bs.gemm(a, bs.prepare(b), out_format="mxfp8", **options)
    expected = bs.quantize(bs.gemm(a, bs.prepare(b), **options), "mxfp8")
    assert_same_bits(fused.data, expected.data)
    assert_same_bits(fused.scales, expected.scales)


def test_unaligned_tokens(gpu, a_kind):
    a, b = gpu.pair((a_kind, "mxfp4"), (45, 200, 352))
    shifted = replace(a, data=torch.cat([a.data[:, :3], a.data], 1)[:, 3:])
    assert_same_bits(gpu.product(shifted, bs.prepare(b)), gpu.product(a, bs.prepare(b)))


def test_experts(place, a_kind):
    routing = Routing(place, "offsets", [3, 0, 137, 271])
    routing.verify(*routing.operands((a_kind, "mxfp4"), 200, 288), prepare=True)
