"""Products hold their error bound for every pair of kinds, at any shape."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockscale as bs
from kinds import KINDS, MAIN_PAIRS, PAIRS, ROUTES, is_legal
from support import DTYPES, LAYOUTS, each, first_rows, host


@pytest.mark.parametrize("b_kind", KINDS)
def test_every_pair_with_ragged_edges(target, a_kind, b_kind):
    for tokens, (i, k) in product([(1, 3, 8, 2), (9, 16, 12, 15), (17, 150, 40, 261)], enumerate((144, 288, 64, 352))):
        if is_legal(k, a_kind, b_kind):
            a, b = target.pair((a_kind, b_kind), (tokens[i], (131, 258, 7, 136)[i], k), i, LAYOUTS[i % 2])
            target.verify(a, b, DTYPES[i % 3])


@given(
    kinds=st.tuples(st.sampled_from([*KINDS, "bfloat16", "float16"]), st.sampled_from(list(KINDS))),
    m=st.integers(0, 17) | st.integers(0, 600),
    n=st.integers(0, 700),
    k=st.integers(0, 90).map(lambda j: 16 * j),
    layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from(DTYPES),
    expected_m=st.sampled_from([None, 1, 100, 4096]),
    batch_invariant=st.booleans(),
)
def test_random_products(target, kinds, m, n, k, layout, dtype, expected_m, batch_invariant):
    a, b = target.pair(kinds, (m, n, k if is_legal(k, *kinds) else k + 16), layout=layout)
    target.verify(a, b, dtype, expected_m=expected_m, batch_invariant=batch_invariant)


@each("kinds", PAIRS)
def test_each_route_in_both_layouts(target, kinds, shape):
    for layout in LAYOUTS:
        target.verify(*target.pair(kinds, shape, layout=layout), "bfloat16")


def test_the_routes_reach_the_kernels_they_are_named_for(gpu):
    explain = partial(bs.explain_gemm, backend=gpu.backend)
    for kinds in MAIN_PAIRS[:-2]:
        plans = {name: explain(*gpu.pair(kinds, shape)) for name, shape in ROUTES.items()}
        if "native kernel" in plans["wide"]:
            assert gpu.backend in ("sm100", "sm120")
            assert all("native kernel" in plan for plan in plans.values())
            assert "K cut" in plans["cut"]
            continue
        assert "narrow kernel" in plans["narrow8"]
        converts = gpu.backend == "sm90" and kinds == ("nvfp4", "nvfp4")
        assert ("into the ring" if converts else "narrow kernel") in plans["narrow16"]
        if gpu.backend == "sm90":
            assert all("wide kernel" in plans[name] for name in ("wide", "cut"))
            assert "K cut" in plans["cut"]
        else:
            assert "tiled kernel" in plans["wide"]
            assert "narrow kernel" in plans["cut"]
    if gpu.backend == "sm90":
        assert "K cut" in explain(*gpu.pair(MAIN_PAIRS[-2], ROUTES["cut"]))
    assert "generic kernel" in explain(*gpu.pair(MAIN_PAIRS[-1], ROUTES["wide"]))


@each("kinds", PAIRS)
def test_every_tile_width(place, kinds):
    a, b = place.pair(kinds, (256, 200, 416))
    for width in range(8, 257, 8):
        dtype = DTYPES[width // 8 % 3]
        place.verify(first_rows(a, width - width // 8 % 8), b, dtype, tile=(128, 256), batch_invariant=True)


@each("kinds", MAIN_PAIRS[:-1])
def test_long_k_at_every_width(place, kinds):
    a, b = place.pair(kinds, (256, 130, 2080))
    for width in range(8, 257, 8):
        place.verify(first_rows(a, width - width // 8 % 8), b, DTYPES[width // 8 % 3], tile=(128, 256))


@pytest.mark.parametrize("m", [2, 11, 40])
@each("kinds", PAIRS)
def test_long_k_with_few_tiles(place, kinds, m):
    place.verify(*place.pair(kinds, (m, 70, 16384 + 96), layout="interleaved"))


@pytest.mark.parametrize("layout", LAYOUTS)
@each("kinds", PAIRS)
def test_blocks_take_several_tiles(place, kinds, layout):
    place.verify(*place.pair(kinds, (300, 2100, 160), layout=layout), "float16", tile=(128, 16))


@each("kinds", PAIRS)
def test_empty_products(target, kinds):
    shapes = [(0, 5, 32), (4, 0, 32), (2, 3, 0)]
    assert [host(target.product(*target.pair(kinds, s))).tolist() for s in shapes] == [[], [[]] * 4, [[0, 0, 0]] * 2]
    bias = target.floats([1, 2, 3])
    assert target.product(*target.pair(kinds, (20, 3, 0)), bias=bias).tolist() == [[1, 2, 3]] * 20


@pytest.mark.parametrize(("a_kind", "m", "k"), [("float16", 9001, 2048), ("mxfp8", 200_001, 32)])
def test_tokens_that_need_several_passes(place, a_kind, m, k):
    # Split or padded, they would take too large a workspace at once.
    a, b = place.pair((a_kind, "mxfp4"), (m, 6, k), layout="interleaved")
    place.verify(a, b, row_scale=place.floats(np.random.default_rng(0).normal(size=m), "bfloat16"))


def test_hints_may_be_numpy_integers(target):
    a, b = target.pair(MAIN_PAIRS[0], ROUTES["wide"])
    target.verify(a, b, expected_m=np.int64(64), tile=(np.int32(128), np.int64(32)))
