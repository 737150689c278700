"""Grouped products: every group has its own sizes, formats and epilogue."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blockscale as bs
from blockscale._reference import error_ratio
from kinds import PAIRS
from support import DTYPES, LAYOUTS, each, host

RAGGED = [
    (1, 1, 16),
    (5, 131, 80),
    (0, 64, 64),
    (3, 0, 32),
    (2, 7, 0),
    (130, 258, 2880),
    (257, 129, 1440),
    (9, 384, 176),
]
TILES = [None, (128, 256), (256, 128)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tile", TILES)
def test_ragged_shapes(target, layout, dtype, tile):
    target.check(*target.groups(RAGGED, layout=layout), dtype, tile=tile)


@given(
    shapes=st.lists(
        st.tuples(st.integers(0, 300), st.integers(0, 400), st.integers(0, 40).map(lambda j: 16 * j)), max_size=5
    ),
    layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from(DTYPES),
    tile=st.sampled_from(TILES),
    seed=st.integers(0, 999),
)
def test_random_shapes(target, shapes, layout, dtype, tile, seed):
    target.check(*target.groups(shapes, seed, layout), dtype, tile=tile)


@pytest.mark.parametrize("count", [1, 8, 9, 16, 17, 100, 512])
def test_many_groups(target, count):
    rng = np.random.default_rng(count)
    shapes = [
        (int(rng.integers(0, 20)), int(rng.integers(1, 200)), 16 * int(rng.integers(1, 20))) for _ in range(count)
    ]
    target.check(*target.groups(shapes), "bfloat16")


@pytest.mark.parametrize("most_tokens", [8, 16, 90])
@each("kinds", PAIRS)
def test_more_groups_than_one_launch_takes(place, kinds, most_tokens):
    shapes = np.random.default_rng(0).integers((0, 1, 1), (most_tokens + 1, 200, 12), (19, 3)) * (1, 1, 32)
    a, b = zip(*(place.pair(kinds, shape, i, LAYOUTS[i % 2]) for i, shape in enumerate(shapes)), strict=True)
    place.check(a, b, alpha=1)


@pytest.mark.parametrize("m", [5, 40])
@each("kinds", [("nvfp4", "nvfp4"), ("bfloat16", "mxfp4"), ("fp8", "fp8")])
def test_each_count_of_groups(gpu, kinds, m):
    # Where the tensor maps lie depends on the count. An eager launch sends nothing after them, and a graph all.
    a, b = zip(*(gpu.pair(kinds, (m + i % 3, 72 + 8 * i, 160), i) for i in range(18)), strict=True)
    launches = []
    for count in range(1, len(a) + 1):
        expected = gpu.check(a[:count], b[:count], alpha=1)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            launches.append((graph, gpu.multiply(a[:count], b[:count], alpha=1), expected))
    for graph, captured, expected in launches:
        graph.replay()
        assert all(map(torch.equal, captured, expected))


@pytest.mark.parametrize("most_tokens", [16, 90])
def test_mixed_formats_and_epilogues_in_one_call(target, most_tokens):
    rng = np.random.default_rng(0)
    shapes = rng.integers((0, 1, 0), (most_tokens + 1, 200, 12), (2 * len(PAIRS), 3)) * (1, 1, 32)
    a, b = zip(*(target.pair(PAIRS[i % len(PAIRS)], shape, i) for i, shape in enumerate(shapes)), strict=True)
    out = [target.poisoned(m, n, dtype=DTYPES[i % 3]) for i, (m, n, _) in enumerate(shapes)]
    alpha = rng.uniform(0.5, 2, len(a)).tolist()
    bias = [target.floats(50 * rng.normal(size=n)) if i % 2 else None for i, (_, n, _) in enumerate(shapes)]
    row_scale = [target.floats(rng.normal(size=m)) if i % 5 else None for i, (m, _, _) in enumerate(shapes)]
    bs.grouped_gemm(a, b, out, alpha=alpha, bias=bias, row_scale=row_scale, backend=target.backend)
    assert max(map(error_ratio, out, a, b, alpha, bias, row_scale)) <= 1


def test_a_bias_or_a_row_scale_alone(target):
    a, two = [target.ones(1, 32)] * 2, target.floats([2])
    assert [c.item() for c in target.multiply(a, a, bias=[None, two])] == [32, 34]
    assert [c.item() for c in target.multiply(a, a, row_scale=[two, None], expected_m=64)] == [64, 32]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_take_many_tiles_of_several_kinds(place, layout):
    shapes = [(600, 4100, 208), (20, 9000, 1296), (130, 7000, 64), (1, 30000, 16)]
    place.check(*place.groups(shapes, layout=layout), "float16")


def test_alpha_in_each_form(target):
    a = [target.ones(2, 64, global_scale=0.5), target.ones(3, 32)]
    values = target.put(np.array([3, -2], np.float32))
    forms = [(3, (3, 3)), (values[0], (3, 3)), (values[1:], (-2, -2)), (values, (3, -2)), ([4.0, values[1]], (4, -2))]
    for alpha, expected in forms:
        first, second = target.multiply(a, a, alpha=alpha)
        assert (first.unique().tolist(), second.unique().tolist()) == ([16 * expected[0]], [32 * expected[1]])


def test_calls_whose_padding_needs_several_passes(place):
    rng = np.random.default_rng(0)
    tall = place.random(
        rng, 300_001, 16, layout="interleaved", global_scale=rng.uniform(1, 2, 300_001).astype(np.float32)
    )
    place.check([tall], [place.random(rng, 6, 16)])
    weights = place.random(rng, 10, 7168)
    place.check([place.random(rng, 1, 7168) for _ in range(400)], [weights] * 400)


def test_empty_calls(target):
    assert bs.grouped_gemm([], [], backend=target.backend) == []
    results = target.multiply(*target.groups([(0, 5, 16), (4, 0, 16), (2, 3, 0)]))
    assert [host(c).tolist() for c in results] == [[], [[]] * 4, [[0, 0, 0]] * 2]
    assert target.multiply(*target.groups([(0, 5, 16)]))[0].shape == (0, 5)
