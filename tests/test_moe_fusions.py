"""Products for experts that quantize their input or their result."""

import math

import numpy as np
import pytest
import torch

import blockscale as bs
from experts import MODES, SIZES, Routing
from quantizing import in_spans
from support import LAYOUTS, assert_same_bits, assert_same_values


@pytest.fixture(params=[(mode, path) for mode in MODES for path in ("narrow16", "wide")], ids="-".join)
def routing(request, place):
    mode, path = request.param
    return Routing(place, mode, SIZES[path])


QUANTIZERS = {
    "nvfp4": ({"format": "nvfp4", "global_scale": "row"}, "nvfp4"),
    "nvfp4_tensor": ({"format": "nvfp4", "global_scale": "tensor"}, "nvfp4"),
    "nvfp4_given": ({"format": "nvfp4", "inverse_global_scale": 300.0}, "mxfp4"),
    "mxfp8": ({"format": "mxfp8"}, "mxfp6_e2m3"),
    "mxfp6": ({"format": "mxfp6_e3m2", "global_scale": "row"}, "mxfp4"),
    "fp8_tensor": ({"format": "fp8", "global_scale": "tensor"}, "fp8"),
    "fp8_rows": ({"format": "fp8_block", "block": (1, 128)}, "fp8_block"),
    "fp8_blocks": ({"format": "fp8_block", "block": (128, 128)}, "fp8_block"),
}
"""The arguments of `quantize`, and a kind of weights."""


@pytest.mark.parametrize("case", QUANTIZERS)
def test_pitfall_3_unused_rows_alter_no_scale_of_quantize_a(routing, case):
    options, kind = QUANTIZERS[case]
    x, b = routing.operands(("bfloat16", kind), 130, 288)
    x[~routing.used] = 0
    expected = routing.verify(bs.quantize(x, **options), b)
    for junk in (math.nan, 1e30):
        x[~routing.used] = junk
        assert_same_values(routing.product(x, b, quantize_a=bs.Quant(**options)), expected)


@pytest.mark.parametrize("quantize_a", [None, "mxfp8"])
def test_spans_and_inverse_rope_for_experts(routing, quantize_a):
    place, rng = routing.target, np.random.default_rng(1)
    x, b = routing.operands(("bfloat16", "mxfp8"), 40, 192)
    # Quarter turns, which are exact.
    positions = rng.integers(0, 2, routing.rows[-1])
    rope = bs.InverseRope(place.put(positions), place.floats(np.eye(2).repeat(8, 1)), 64)
    rotated = x.clone()
    pairs = rotated.unflatten(-1, (3, 32, 2))[..., 24:, :]
    turned = torch.stack([pairs[..., 1], -pairs[..., 0]], -1)
    pairs.copy_(torch.where(place.put(positions == 1)[:, None, None, None], turned, pairs))
    spans = in_spans(x, 2)
    c = routing.product(spans, b, quantize_a=quantize_a, inverse_rope=rope, spans=True)
    routing.check(c, rotated if quantize_a is None else bs.quantize(rotated, quantize_a), b)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_quantized_results_of_experts(routing, format, layout):
    place, rng = routing.target, np.random.default_rng(1)
    options = {"format": format, "scale_layout": layout}
    if format == "nvfp4":
        options["global_scale"] = place.floats(rng.uniform(0.05, 0.2, routing.rows))
    for kinds in [("bfloat16", "nvfp4"), ("fp8_rows", "fp8_block")]:
        # The sums are exact, so their order does not matter.
        a = place.whole_numbers(rng, kinds[0], *routing.rows, 160)
        b = place.whole_numbers(rng, kinds[1], len(routing.sizes), 160, 160)
        terms = {"alpha": 2**-6, "bias": place.floats(rng.normal(size=(len(routing.sizes), 160)))}
        expected = bs.dequantize(bs.quantize(routing.verify(a, b, "bfloat16", **terms).nan_to_num(0), **options))
        call = {**routing.keyword, **terms, "out_format": bs.Quant(**options)}
        assert_same_bits(bs.dequantize(bs.moe_gemm(a, b, **call)), expected)

        out = bs.quantize(place.floats(rng.normal(size=(*routing.rows, 160))), **options)
        before = bs.dequantize(out)
        assert bs.moe_gemm(a, b, out=out, **call) is out
        assert_same_bits(bs.dequantize(out), torch.where(routing.used[..., None], expected, before))


def test_a_new_result_with_one_global_scale_is_captured(gpu):
    routing = Routing(gpu, "offsets", [3, 0, 2])
    a, b = routing.operands(("bfloat16", "nvfp4"), 32, 64)
    call = {**routing.keyword, "out_format": bs.Quant("nvfp4", 0.25)}
    expected = bs.moe_gemm(a, b, **call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        c = bs.moe_gemm(a, b, **call)
    graph.replay()
    assert_same_bits(bs.dequantize(c), bs.dequantize(expected))


def test_batch_invariant_experts_refuse_a_tensor_scale(place):
    routing = Routing(place, "offsets", [1, 2])
    a, b = routing.operands(("bfloat16", "nvfp4"), 16, 32)
    with pytest.raises(ValueError, match="quantize_a has the global_scale 'tensor'"):
        routing.product(a, b, quantize_a=bs.Quant("nvfp4", "tensor"), batch_invariant=True)
