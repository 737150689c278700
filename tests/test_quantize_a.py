"""Activations that a product quantizes, joins or rotates on their way in."""

import ctypes
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import decode, error_ratio
from kinds import KINDS
from quantizing import FORMS, MX, assert_same_qtensor, fused, in_spans, random_rope, rotated, spread_values
from support import assert_same_bits, assert_same_values

RECIPES = {
    **{f"nvfp4-{rule}": ("nvfp4", {"rule": rule}) for rule in ("b12x", "torchao", "modelopt")},
    "nvfp4-tensor": ("nvfp4", {"global_scale": "tensor"}),
    "nvfp4-given": ("nvfp4", {"global_scale": 0.03}),
    "nvfp4-inverse": ("nvfp4", {"inverse_global_scale": 30.0}),
    **{format: (format, {}) for format in (*MX.values(), "fp8", "fp8_block")},
    **{f"mxfp8-{rule}": ("mxfp8", {"rule": rule}) for rule in ("floor", "rows", "moe", "global")},
    **{f"{format}-row": (format, {"global_scale": "row"}) for format in ("mxfp8", "mxfp6_e2m3", "mxfp6_e3m2")},
    "mxfp4-floor": ("mxfp4", {"rule": "floor", "scale_layout": "interleaved"}),
    "fp8-tensor-pow2": ("fp8", {"global_scale": "tensor", "rule": "pow2"}),
    "fp8_block-squares": ("fp8_block", {"block": (128, 128)}),
}
MX_RULES = ("ceil", "floor", "rows", "moe")


def quantized_first(x, format, options, **reading):
    """What `quantize_a` promises, with its defaults spelled out."""
    if format in ("nvfp4", "fp8") and "inverse_global_scale" not in options:
        options = {"global_scale": "row", **options}
    if format == "fp8_block":
        options = {"block": (1, 128), **options}
    return bs.quantize(x, format, **options, **reading)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_bits_are_those_of_quantizing_first(target, recipe):
    rng, (format, options) = np.random.default_rng(0), RECIPES[recipe]
    b = target.operand(rng, format, 40, 288)
    for m, dtype in zip((1, 5, 8, 16, 17, 300), ("bfloat16", "float16") * 3, strict=True):
        x = target.floats(spread_values(rng, m, 288), dtype)
        assert_same_bits(fused(target, x, b, format, options), target.product(quantized_first(x, format, options), b))


@pytest.mark.parametrize("recipe", ["mxfp8-rows", "nvfp4-b12x", "nvfp4-tensor", "mxfp6_e2m3-row", "fp8_block-squares"])
@pytest.mark.parametrize("m", [3, 16, 70])
def test_strided_batches_and_spans(target, recipe, m):
    rng, (format, options), (batches, k) = np.random.default_rng(m), RECIPES[recipe], (3, 192)
    for gap, dtype in [(8, "bfloat16"), (3, "float16"), (4, "float32")]:
        x = target.floats(rng.standard_normal((batches, m, k)) * rng.uniform(0.1, 9, (batches, m, 1)), dtype)
        between_rows = target.poisoned(m, batches, k + gap, dtype=dtype)[..., :k].transpose(0, 1).copy_(x)
        spans = target.poisoned(k // 48, batches, m, 48 + gap, dtype=dtype)[..., :48].movedim(0, 2)
        spans.copy_(x.unflatten(-1, (-1, 48)))
        a = quantized_first(x, format, options)
        assert_same_qtensor(quantized_first(spans, format, options, spans=True), a)
        for b in (target.operand(rng, format, batches, 24, k), target.operand(rng, format, 24, k)):
            assert error_ratio(fused(target, between_rows, b, format, options), a, b) <= 1
            assert error_ratio(fused(target, spans, b, format, options, spans=True), a, b) <= 1


def test_given_scales_for_each_row_and_batch(target):
    rng = np.random.default_rng(0)
    x, b = target.operand(rng, "bfloat16", 2, 5, 64), target.operand(rng, "nvfp4", 24, 64)
    for shape in [(), (5,), (2, 1), (2, 5)]:
        for name in ("global_scale", "inverse_global_scale"):
            options = {name: target.floats(rng.uniform(0.1, 4, shape))}
            assert_same_bits(
                fused(target, x, b, "nvfp4", options), target.product(bs.quantize(x, "nvfp4", **options), b)
            )


@pytest.mark.parametrize("b_kind", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("k", [1056, 4128])
def test_mxfp8_over_many_stages(target, b_kind, k):
    """A narrow kernel rounds whole rows stage by stage, and holds spans."""
    rng = np.random.default_rng(k)
    b = target.operand(rng, b_kind, 70, k)
    for m in (1, 7, 9, 16):
        x = target.floats(spread_values(rng, m, k), "bfloat16")
        expected = target.product(bs.quantize(x, "mxfp8"), b)
        assert_same_bits(fused(target, x, b, "mxfp8", {}), expected)
        assert_same_bits(fused(target, in_spans(x, 2), b, "mxfp8", {}, spans=True), expected)


def hard_values(rng, m, k, dtype):
    """Rows of blocks that have ties, zeros, subnormals, the largest values, and maxima on the edge of a scale."""
    limits = torch.finfo(getattr(torch, dtype))
    least, most = math.log2(limits.tiny * limits.eps), math.log2(limits.max)
    tops = 2.0 ** np.floor(np.linspace(least, most, m * k // 32))[:, None]
    shares = rng.integers(-63, 64, (len(tops), 32)) / 64 * 2.0 ** -rng.integers(0, 20, (len(tops), 32))
    shares[:, 7] = rng.choice([1, -1.75, 1.75 + 2**-7, 1.75 - 2**-7, 2 - 2**-7], len(tops))
    shares[rng.random(len(tops)) < 0.1] = 0
    blocks = shares * tops
    blocks[1, 0], blocks[2] = -0.0, -0.0
    return blocks.reshape(m, k)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("b_kind", KINDS)
def test_mxfp8_values_read_back_exactly(target, b_kind, dtype):
    """An identity matrix returns each quantized value, whichever kernel rounded it."""
    rng, k = np.random.default_rng(1), 128
    b = target.holding(b_kind, np.eye(k))
    hard = hard_values(rng, 48, k, dtype)
    for rule in MX_RULES:
        for first, end in [(0, 16), (16, 24), (24, 35), (35, 47), (47, 48)]:
            x = target.floats(hard[first:end], dtype)
            a = bs.quantize(x, "mxfp8", rule=rule)
            c = fused(target, x, b, "mxfp8", {"rule": rule})
            assert_same_values(c, target.product(a, b))
            assert_same_values(fused(target, in_spans(x, 2), b, "mxfp8", {"rule": rule}, spans=True), c)
            exact = decode(a)
            is_normal = (exact.abs() > 2.0**-100) & (exact.abs().amax(1, keepdim=True) < 2.0**120)
            assert_same_values(c[is_normal], exact[is_normal].float())


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp8-floor", "mxfp8-moe", "mxfp4", "nvfp4-b12x", "fp8", "fp8_block"])
@pytest.mark.parametrize("m", [6, 16, 40])
def test_what_is_not_finite_stays_in_its_row(target, recipe, m):
    rng, (format, options) = np.random.default_rng(0), RECIPES[recipe]
    x, b = target.operand(rng, "bfloat16", m, 256), target.operand(rng, format, 24, 256)
    x[0], x[2, 200], x[3, 31], x[4] = math.nan, math.nan, -math.inf, 0
    c = fused(target, x, b, format, options)
    assert_same_values(c, target.product(quantized_first(x, format, options), b))
    assert c[[0, 2]].isnan().all()
    assert c[[1, *range(4, m)]].isfinite().all()


@pytest.mark.parametrize("form", FORMS)
def test_quantize_rotates_in_fp32(place, form):
    rng = np.random.default_rng(0)
    for m, k, dtype, rope_dim, head_dim, cache, index in [
        (5, 192, "bfloat16", 32, 96, "bfloat16", np.int32),
        (131, 64, "float16", 64, 64, "float32", np.int64),
        (2, 16448, "float32", 16, 64, "float16", np.int64),
    ]:
        x, rope = place.operand(rng, dtype, 2, m, k), random_rope(place, rng, m, rope_dim, head_dim, cache, index)
        expected = bs.quantize(rotated(place, x, rope), **FORMS[form])
        assert_same_qtensor(bs.quantize(x, **FORMS[form], inverse_rope=rope), expected)


@pytest.mark.parametrize("m", [1, 8, 13, 70])
@pytest.mark.parametrize("recipe", ["mxfp8-rows", "nvfp4-b12x", None])
def test_gemm_rotates(target, recipe, m):
    rng, k = np.random.default_rng(m), 256
    b = target.holding("mxfp8", np.eye(k))
    for dtype, cache, index in [("bfloat16", "float32", np.int64), ("float16", "bfloat16", np.int32)]:
        x, rope = target.operand(rng, dtype, 2, m, k), random_rope(target, rng, 2 * m, 32, 128, cache, index)
        rope = replace(rope, positions=rope.positions[::2])
        spans = in_spans(x, 4)
        values = rotated(target, x, rope)
        format, options = RECIPES.get(recipe, (None, None))
        expected = target.product(quantized_first(values, format, options) if recipe else values.to(x.dtype), b)
        keywords = {"quantize_a": recipe and bs.Quant(format, **options), "inverse_rope": rope}
        assert_same_values(target.product(x, b, **keywords), expected)
        c = bs.gemm(spans, b, target.poisoned(2, m, k), spans=True, backend=target.backend, **keywords)
        assert_same_values(c, expected)


@pytest.mark.parametrize("m", [7, 40])
@pytest.mark.parametrize("quantize_a", ["mxfp8", "nvfp4", None])
def test_a_position_outside_the_cache_gives_nan(target, quantize_a, m):
    rng = np.random.default_rng(0)
    x, b = target.operand(rng, "bfloat16", m, 128), target.operand(rng, "mxfp8", 24, 128)
    for index, cache, outside in [
        (np.int32, "bfloat16", [-1, 50, 2**31 - 1, -(2**31)]),
        (np.int64, "float32", [2**32, 2**32 + 3, -(2**32), 2**63 - 1]),
        (np.int64, "float16", [-1, 50, 2**31, -(2**63)]),
    ]:
        rope = random_rope(target, rng, m, 32, 64, cache, index)
        rope.positions[0] = 49
        inside = target.product(x, b, quantize_a=quantize_a, inverse_rope=rope)
        rope.positions[1:5] = target.put(np.array(outside, index))
        c = target.product(x, b, quantize_a=quantize_a, inverse_rope=rope)
        assert inside.isfinite().all()
        inside[1:5] = math.nan
        assert_same_values(c, inside)


def test_golden_spans(target, golden):
    files = golden("fused")
    x = target.put(files["span.x"]).transpose(0, 1)
    a = bs.quantize(x, "mxfp8", rule="rows", spans=True)
    assert_same_bits(a.data, files["span.a"])
    assert_same_bits(a.scales, files["span.a_scales"])
    b = bs.QTensor(target.put(files["span.b"][0]), target.put(files["span.sfb"][0]), "mxfp8", None, "interleaved")
    assert error_ratio(target.put(files["span.acc"][0]), a, b) <= 1
    assert error_ratio(fused(target, x, b, "mxfp8", {"rule": "rows"}, spans=True), a, b) <= 1


@pytest.mark.parametrize("case", ["rope_bf16", "rope_f32"])
def test_golden_rotation(target, golden, case):
    files = {name.removeprefix(case + "."): target.put(array) for name, array in golden("fused").items()}
    x, rope = files["x"].transpose(0, 1), bs.InverseRope(files["positions"], files["cache"], int(files["dims"][0]))
    assert_same_bits(rotated(target, x, rope).transpose(0, 1).contiguous(), files["rotated"])
    a = bs.quantize(x, "mxfp8", rule="rows", inverse_rope=rope)
    assert_same_bits(a.data, files["a"])
    assert_same_bits(a.scales, files["a_scales"])
    b = bs.QTensor(files["b"], files["sfb"], "mxfp8", None, "interleaved")
    assert error_ratio(files["acc"], a, b) <= 1
    assert error_ratio(fused(target, x, b, "mxfp8", {"rule": "rows"}, inverse_rope=rope), a, b) <= 1


@pytest.mark.parametrize("element", ["e2m3", "e3m2"])
def test_golden_fp6_with_a_scale_for_each_row(place, golden, element):
    """That recipe rounds the scaled rows to BF16 first, which is the caller's to do."""
    files = {name: golden("fused")[f"perrow_{element}.{name}"] for name in ("x", "data", "sf", "row_scale")}
    x = files["x"].astype(np.float32)
    g = np.float32(448 * {"e2m3": 7.5, "e3m2": 28}[element]) / np.maximum(abs(x).max(1), np.float32(1e-6))
    q = bs.quantize(place.floats(x * g[:, None], "bfloat16"), MX[element], rule="global", scale_layout="interleaved")
    assert_same_bits(q.data, files["data"])
    assert_same_bits(q.scales, files["sf"][0])
    stored = bs.quantize(place.put(files["x"]), MX[element], "row").global_scale
    assert_same_bits(stored.bfloat16(), files["row_scale"])


def test_any_leading_dimensions_and_empty_sizes(target):
    rng = np.random.default_rng(0)
    b, x = target.operand(rng, "nvfp4", 24, 64), target.operand(rng, "bfloat16", 2, 3, 4, 64)
    rows = fused(target, x.flatten(0, 2), b, "nvfp4", {})
    assert_same_bits(fused(target, x, b, "nvfp4", {}), rows.view(2, 3, 4, 24))
    assert_same_bits(fused(target, x[0, 0, 0], b, "nvfp4", {}), fused(target, x[0, 0, :1], b, "nvfp4", {})[0])
    assert fused(target, x[0, :, :0], b, "nvfp4", {}).shape == (3, 0, 24)
    for format in ("nvfp4", "mxfp8", "fp8_block"):
        assert not fused(target, x[0, :, :, :0], target.operand(rng, "nvfp4", 24, 0), format, {}).any()


def test_rows_are_independent_by_default(place):
    rng = np.random.default_rng(0)
    x = place.floats(spread_values(rng, 140, 256), "bfloat16")
    for format in ("nvfp4", "mxfp8", "fp8", "fp8_block"):
        b, options = place.operand(rng, format, 24, 256), {"quantize_a": format, "batch_invariant": True}
        assert_same_bits(place.product(x[130:133], b, **options), place.product(x, b, **options)[130:133])


def test_numpy_arrays():
    x = spread_values(np.random.default_rng(0), 4, 64)
    rope = bs.InverseRope(np.arange(4), np.ones((4, 16), np.float32), 32)
    b = bs.quantize(x, "mxfp8")
    c = bs.gemm(bs.quantize(x, "mxfp4", inverse_rope=rope), b)
    assert_same_bits(bs.gemm(x, b, quantize_a="mxfp4", inverse_rope=rope), c)


def test_the_plan_shows_a_first_step(place):
    x, b = place.pair(("bfloat16", "mxfp8"), (70, 24, 64))
    assert "a of shape (70, 64) is quantized to mxfp8" in bs.explain_gemm(x, b, quantize_a="mxfp8")
    assert "workspace" not in bs.explain_gemm(x.unflatten(1, (2, 32)), b, spans=True)


@pytest.mark.parametrize("m", [1, 8, 16])
def test_mxfp8_for_few_rows_is_one_launch(hopper, m):
    rng = np.random.default_rng(0)
    x, b = hopper.operand(rng, "bfloat16", 4, m, 1024), bs.prepare(hopper.operand(rng, "mxfp8", 4, 256, 1024))
    options = {"quantize_a": "mxfp8", "inverse_rope": random_rope(hopper, rng, m, 64, 512), "out_format": "mxfp8"}
    out = bs.gemm(x, b, **options)
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        bs.gemm(x, b, out, **options)
    nodes = ctypes.c_size_t()
    handle = ctypes.c_void_p(graph.raw_cuda_graph())
    assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(nodes)) == 0
    assert nodes.value == 1
