"""Products for experts, whose rows are known only to the device."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import blockscale as bs
from experts import HINTS, MODES, SIZES, Routing
from kinds import KINDS, MAIN_PAIRS, PAIRS
from support import LAYOUTS, assert_same_bits, assert_same_values, each, replace_arrays

FEW_AND_MANY = ["narrow16", "wide"]


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.mark.parametrize("path", SIZES)
@each("kinds", PAIRS)
def test_each_route_for_experts(place, kinds, path):
    for i, mode in enumerate(MODES):
        routing, turn = Routing(place, mode, SIZES[path]), i + [*SIZES].index(path)
        a, b = routing.operands(kinds, layout=LAYOUTS[turn % 2])
        routing.verify(a, b, prepare=(turn // 2 + PAIRS.index(kinds)) % 2 == 1, expected_m=HINTS.get(path))


@pytest.mark.parametrize("path", FEW_AND_MANY)
@each("kinds", MAIN_PAIRS)
def test_scales_and_terms_of_each_expert(target, kinds, mode, path):
    routing, rng = Routing(target, mode, SIZES[path]), np.random.default_rng(1)
    a, b = routing.operands(kinds, 75, 160, "interleaved")
    experts, n, _ = b.shape

    def floats(*shape, dtype="float32"):
        return target.floats(rng.uniform(0.25, 2, shape), dtype)

    if isinstance(a, bs.QTensor):
        a = replace(a, global_scale=floats(*routing.rows))
    terms = {"alpha": floats(experts, 1), "bias": 20 * floats(experts, n), "row_scale": floats(*routing.rows)}
    routing.verify(a, replace(b, global_scale=floats(experts, n)), "bfloat16", prepare=True, **terms)
    routing.verify(a, replace(b, global_scale=floats(experts, 1)), "float16", bias=floats(n, dtype="float16"))


@pytest.mark.parametrize("path", FEW_AND_MANY)
@pytest.mark.parametrize("gap", [16, 3])
@each("kinds", [("bfloat16", "nvfp4"), ("mxfp8", "mxfp4"), ("fp8", "mxfp4"), ("fp8_rows", "fp8_block")])
def test_strided_experts(place, kinds, gap, mode, path):
    def spread(array):
        *leading, rows, columns = array.shape
        wide = array.new_zeros(*leading, rows + 2, columns + gap)
        return wide[..., 1:-1, gap:].copy_(array)

    routing = Routing(place, mode, SIZES[path])
    a, b = (replace_arrays(x, spread) for x in routing.operands(kinds, 139, 256))
    out = spread(place.poisoned(*routing.rows, 139, dtype="bfloat16"))
    routing.check(bs.moe_gemm(a, b, **routing.keyword, out=out), a, b)
    assert out[~routing.used].isnan().all()
    assert out._base.nan_to_num(1).count_nonzero() == out.nan_to_num(1).count_nonzero()


@pytest.mark.parametrize("most", [3, 40])
@each("kinds", [("bfloat16", "mxfp4"), ("fp8_rows", "fp8_block")])
def test_over_a_thousand_experts(place, kinds, mode, most):
    rng = np.random.default_rng(0)
    routing = Routing(place, mode, (rng.integers(1, most + 1, 1100) * (rng.random(1100) < 0.9)).tolist())
    routing.verify(*routing.operands(kinds, 24, 32))


@pytest.mark.parametrize("busy", [0.05, 0.9])
@each("kinds", [("bfloat16", "nvfp4"), ("mxfp8", "mxfp4"), ("fp8_rows", "fp8_block")])
def test_the_last_experts_of_many_rounds_have_finer_blocks(gpu, kinds, mode, busy):
    rng = np.random.default_rng(0)
    routing = Routing(gpu, mode, (rng.integers(1, 12, 400) * (rng.random(400) < busy)).tolist())
    routing.verify(*routing.operands(kinds, 139, 1568 if kinds[1] == "nvfp4" else 800), "bfloat16", expected_m=4)


@each("kinds", [("bfloat16", "nvfp4"), ("fp8_rows", "fp8_block")])
def test_more_tiles_than_one_launch_lists(gpu, kinds):
    rows = 5000 if kinds[0] == "bfloat16" else 40_000
    routing = Routing(gpu, "offsets", [rows, rows + 3, 0, rows - 9])
    routing.verify(*routing.operands(kinds, 4700 if kinds[0] == "bfloat16" else 2400, 32), "bfloat16", tile=(0, 16))


@pytest.mark.parametrize(
    "hint", [{"expected_m": 1}, {"expected_m": 16}, {"expected_m": 500}, {"tile": (0, 32)}], ids=str
)
def test_any_hint_serves_any_routing(place, mode, hint):
    for path in ("narrow8", "tall"):
        routing = Routing(place, mode, SIZES[path])
        routing.verify(*routing.operands(("bfloat16", "nvfp4"), 130, 144), **hint)


@pytest.mark.parametrize("path", FEW_AND_MANY)
@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4", "fp8_block"])
def test_nan_rows_beside_an_experts_edge(place, kind, mode, path):
    routing = Routing(place, mode, SIZES[path])
    a, b = routing.operands(("bfloat16", kind), 130, 160)
    clean = routing.verify(a, b)
    spoiled = ~routing.used
    first, second = [size for size in routing.sizes if size][:2]
    edges = routing.used.flatten().nonzero()[[first, first + second - 1]]  # the second expert's first and last rows
    spoiled.view(-1)[edges] = True
    a[spoiled] = math.nan
    assert_same_values(routing.product(a, b), clean.masked_fill(spoiled[..., None], math.nan))


@pytest.mark.parametrize("path", FEW_AND_MANY)
@each("kinds", [("mxfp8", "mxfp4"), ("mxfp4", "mxfp8"), ("e3m2_bytes", "mxfp6_e2m3")])
def test_extreme_scales_for_experts(place, kinds, mode, path):
    # In each block of K, a's scales are as far above 1 as b's are below it.
    routing, rng = Routing(place, mode, SIZES[path]), np.random.default_rng(0)
    exponents = np.array([127, -127, 0, 119, -60])

    def operand(kind, sign, *rows):
        codes, scales = KINDS[kind].random(rng, *rows, 160)
        return place.build(kind, codes, np.maximum(scales + sign * exponents, 0).astype(np.uint8))

    bias = place.floats(rng.normal(size=(len(routing.sizes), 70)))
    routing.verify(operand(kinds[0], 1, *routing.rows), operand(kinds[1], -1, len(routing.sizes), 70), bias=bias)


@each("kinds", MAIN_PAIRS)
def test_batch_invariant_rows_are_those_of_gemm(place, kinds, mode):
    for path in FEW_AND_MANY:
        routing = Routing(place, mode, SIZES[path])
        a, b = routing.operands(kinds, 130, 288)
        c = routing.by_expert(routing.verify(a, b, batch_invariant=True))
        for expert in (1, 3):
            same = replace_arrays(b, lambda array, e=expert: array[e])
            whole = routing.by_expert(place.product(a, same, batch_invariant=True))
            assert_same_bits(c[expert], whole[expert])


def test_pitfall_4_empty_experts(target):
    b = replace_arrays(target.ones(8, 128), lambda array: array.repeat(5, 1, 1))
    b = replace(b, global_scale=target.floats(np.arange(1, 6)[:, None]))
    offsets = target.put(np.cumsum([0, 3, 0, 130, 0], dtype=np.int32))
    c = bs.moe_gemm(target.ones(133, 128), b, offsets, backend=target.backend)
    assert (c[:3].unique().tolist(), c[3:].unique().tolist()) == ([256], [512])


def test_pitfall_5_nothing_to_multiply(target, mode):
    idle, busy = Routing(target, mode, [0, 0, 0]), Routing(target, mode, [2, 0, 1])
    for a_kind in ("bfloat16", "nvfp4"):
        a, b = idle.operands((a_kind, "nvfp4"), 20, 32)
        assert idle.product(a, b).isnan().all()
        none = replace_arrays(a, lambda array: array[..., :0, :])
        assert bs.moe_gemm(none, b, **idle.keyword, backend=target.backend).shape == (*none.shape[:-1], 20)
        assert busy.product(*busy.operands((a_kind, "nvfp4"), 0, 32)).numel() == 0
        bias = target.floats(np.arange(60).reshape(3, 20))
        assert_same_bits(busy.product(*busy.operands((a_kind, "nvfp4"), 20, 0), bias=bias)[busy.used], bias[[0, 0, 2]])
        busy.verify(*busy.operands((a_kind, "nvfp4"), 20, 32))


def test_no_experts(target):
    b = target.operand(np.random.default_rng(0), "nvfp4", 0, 20, 32)
    c = bs.moe_gemm(target.ones(4, 32), b, target.put(np.zeros(0, np.int32)), backend=target.backend)
    assert c.tolist() == [[0] * 20] * 4


def test_pitfall_7_rows_past_the_last_group(target):
    b = replace_arrays(target.ones(8, 32), lambda array: array.repeat(2, 1, 1))
    operands = target.ones(16, 32), b, target.put(np.array([4, 10], np.int32))
    given = bs.moe_gemm(*operands, out=target.floats(np.full((16, 8), 5)), backend=target.backend)
    assert given.tolist() == [[32] * 8] * 10 + [[5] * 8] * 6
    assert bs.moe_gemm(*operands, backend=target.backend).tolist() == [[32] * 8] * 10 + [[0] * 8] * 6


def test_pitfall_8_rows_and_experts_beyond_32_bits(gpu):
    rows, experts, n, k = 300_000, 512, 7168, 1280
    a = torch.ones(rows, k, dtype=torch.bfloat16, device=gpu.device)
    data = torch.full((experts, n, k // 2), 0x22, dtype=torch.uint8, device=gpu.device)
    b = bs.QTensor(data, torch.full_like(data[..., : k // 32], 127), "mxfp4")
    a[-1], data[-1] = 2, 0x44
    sizes = np.zeros(experts, np.int32)
    sizes[[0, -1]] = rows - 5, 5
    c = bs.moe_gemm(a, b, gpu.put(np.cumsum(sizes, dtype=np.int32)))
    assert [c[row].unique().tolist() for row in (0, -6, -5, -1)] == [[k], [k], [2 * k], [4 * k]]
    c = bs.moe_gemm(a[-5:], b, gpu.put(np.cumsum(sizes * (sizes == 5), dtype=np.int32)))
    assert [c[row].unique().tolist() for row in (0, -1)] == [[2 * k], [4 * k]]


@pytest.mark.parametrize("path", FEW_AND_MANY)
@each("kinds", [("bfloat16", "nvfp4"), ("mxfp8", "mxfp4"), ("fp8_rows", "fp8_block")])
def test_pitfall_31_one_graph_serves_routings_written_just_before(gpu, kinds, mode, path):
    routings = [Routing(gpu, mode, np.roll(SIZES[path], shift).tolist()) for shift in range(4)]
    a, b = routings[0].operands(kinds, 130, 160)
    expected = torch.stack([routing.verify(a, b) for routing in routings]).nan_to_num(0)
    table = torch.stack([routing.keyword[mode] for routing in routings])

    # The routing is the output of a product, which lets the next kernel start early. Its bits are those of its bias.
    source, written = table[0].clone(), torch.zeros_like(table[0])
    zeros, ones = torch.zeros(1, 4096, dtype=torch.bfloat16, device=gpu.device), gpu.ones(len(source), 4096)
    out, wrong = torch.empty_like(expected[0]), torch.zeros((), dtype=torch.bool, device=gpu.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out.zero_()
        bs.gemm(zeros, ones, written.view(torch.float32)[None], bias=source.view(torch.float32))
        bs.moe_gemm(a, b, **{mode: written}, out=out, backend=gpu.backend)
    for i in range(1000 if kinds[0] == "bfloat16" else 20):
        source.copy_(table[i % 4])
        graph.replay()
        wrong |= (out != expected[i % 4]).any()
    assert not wrong


WILD = [
    [30, 10, 40, 5],
    [-5, 7, -(2**31), 20],
    [2**31 - 1, 3, 1000, 2**31 - 1],
    [41, 41, 0, 41],
    [40, 0, 40, 0],
    [-9, 3, 41, 2**31 - 1],
]


@pytest.mark.parametrize("expected_m", [4, 40])
@each("kinds", MAIN_PAIRS)
def test_wild_routings_stay_inside(target, kinds, mode, expected_m):
    rng, rows = np.random.default_rng(0), (40,) if mode == "offsets" else (4, 40)
    a, b = target.whole_numbers(rng, kinds[0], *rows, 64), target.whole_numbers(rng, kinds[1], 50, 64)
    # All experts are alike, so a row is right whichever of them has it.
    exact, b = target.product(a, b), replace_arrays(b, lambda array: array.repeat(4, 1, 1))
    for values in WILD:
        guarded = target.poisoned(*rows[:-1], 140, 50)
        routing = {mode: target.put(np.array(values, np.int32))}
        bs.moe_gemm(a, b, **routing, out=guarded[..., 50:90, :], expected_m=expected_m, backend=target.backend)
        used = np.arange(40) < (max(values) if mode == "offsets" else np.array(values)[:, None])
        expected = torch.full_like(guarded, math.nan)
        expected[..., 50:90, :] = exact.masked_fill(target.put(~used)[..., None], math.nan)
        if mode == "offsets" and values != sorted(values):  # no row is then promised to be written
            expected[guarded.isnan()] = math.nan
        assert_same_values(guarded, expected)


def test_numpy_arrays_for_experts():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((6, 32), np.float32), bs.quantize(rng.standard_normal((2, 5, 32), np.float32), "mxfp8")
    c, weights = bs.moe_gemm(a, b, np.array([2, 5], np.int32)), bs.dequantize(b)
    np.testing.assert_allclose(c, np.vstack([a[:2] @ weights[0].T, a[2:5] @ weights[1].T, np.zeros(5)]), atol=1e-5)


def integers(target, *values, dtype=np.int32):
    return target.put(np.array(values, dtype))


# Each case changes a call with 8 rows and three experts of 6 x 32.
BAD_CALLS = [
    (lambda t: {"offsets": None}, ValueError, "neither offsets nor counts is given"),
    (lambda t: {"counts": integers(t, 1, 2, 3)}, ValueError, "offsets and counts are both given"),
    (lambda t: {"offsets": [1, 2, 3]}, TypeError, "offsets is of type list"),
    (lambda t: {"offsets": integers(t, 1, 2, 3, dtype=np.int64)}, TypeError, "offsets has dtype int64; expected int32"),
    (lambda t: {"offsets": integers(t, 0, 1, 2, 3)}, ValueError, "offsets has shape (4,); expected (3,)"),
    (lambda t: {"offsets": integers(t, *range(6))[::2]}, ValueError, "offsets has a stride of 2; expected 1"),
    (
        lambda t: {"offsets": None, "counts": integers(t, 1, 2, 3)},
        ValueError,
        "a has shape (8, 32); expected 3 batches",
    ),
    (
        lambda t: {"a": t.poisoned(3, 8, 32, dtype="bfloat16"), "out": t.poisoned(3, 8, 6)},
        ValueError,
        "a has shape (3, 8, 32); expected (rows, K) with offsets",
    ),
    (lambda t: {"a": t.ones(8, 48)}, ValueError, "b has K = 32; expected 48"),
    (lambda t: {"out": t.poisoned(7, 6)}, ValueError, "out has shape (7, 6); expected (8, 6)"),
    (lambda t: {"bias": t.poisoned(2, 6)}, ValueError, "bias has shape (2, 6); expected (6,) or (3, 6)"),
    (lambda t: {"alpha": t.poisoned(2, 1)}, ValueError, "alpha has shape (2, 1)"),
    (lambda t: {"alpha": t.poisoned(3)}, ValueError, "alpha has shape (3,); expected () or (3, 1)"),
    (lambda t: {"row_scale": t.poisoned(3, 8)}, ValueError, "row_scale has shape (3, 8); expected (8,)"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS, ids=[case[2] for case in BAD_CALLS])
def test_refusals_of_moe_gemm(place, change, error, message):
    b = place.operand(np.random.default_rng(0), "nvfp4", 3, 6, 32)
    call = {"a": place.ones(8, 32), "b": b, "offsets": integers(place, 1, 2, 3), "out": place.poisoned(8, 6)}
    call |= change(place)
    with pytest.raises(error, match=re.escape(message)):
        bs.moe_gemm(**call)
    assert call["out"].isnan().all()
