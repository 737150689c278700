"""Prepared weights multiply as the weights they were made from. test_prepare.py tests the preparing itself."""

import numpy as np
import pytest

import blockscale as bs
from blockscale._reference import error_ratio
from kinds import KINDS, PAIRS, is_legal
from support import LAYOUTS, assert_same_bits, each


@each("kinds", PAIRS)
def test_each_route(target, kinds, shape):
    a, b = target.pair(kinds, shape, layout=LAYOUTS[shape[0] % 2])
    prepared = bs.prepare(b)
    assert error_ratio(target.product(a, prepared), a, b) <= 1
    assert_same_bits(target.product(a, prepared, batch_invariant=True), target.product(a, b, batch_invariant=True))


@pytest.mark.parametrize("m", [2, 16, 150])
@pytest.mark.parametrize("kind", KINDS)
def test_ragged_edges(target, kind, m):
    for n, k in [(1, 16), (131, 144), (7, 32), (258, 320), (128, 352), (0, 32), (3, 0)]:
        for a_kind in ("bfloat16", kind) if is_legal(k, kind) else ():
            a, b = target.pair((a_kind, kind), (m, n, k))
            assert error_ratio(target.product(a, bs.prepare(b)), a, b) <= 1, (a_kind, n, k)


@pytest.mark.parametrize("m", [4, 40])
@pytest.mark.parametrize("kind", KINDS)
def test_batches_and_groups(target, kind, m):
    rng = np.random.default_rng(0)
    a = target.operand(rng, "bfloat16", 3, m, 160)
    b = [
        target.operand(rng, kind, *shape, 160, global_scale=target.floats(rng.uniform(0.5, 2, shape)))
        for shape in [(3, 140), (70,)]
    ]
    results = target.multiply([a, a, a], [*map(bs.prepare, b), b[1]])
    assert max(error_ratio(c, a, w) for c, w in zip(results, [*b, b[1]], strict=True)) <= 1


def test_a_qtensor_that_has_moved_is_read_again_beside_them(place):
    a, prepared = place.ones(4, 32), bs.prepare(place.ones(3, 32))
    a.data.data = a.data * 2  # codes of 2
    assert place.product(a, prepared).unique().tolist() == [64]
    a.data.data = a.data // 2
    assert place.multiply([a], [prepared])[0].unique().tolist() == [32]


def test_they_are_refused_as_a(place):
    prepared = bs.prepare(place.ones(4, 32))
    with pytest.raises(TypeError, match="a is of type Prepared; expected a QTensor or an array"):
        bs.gemm(prepared, prepared)
    with pytest.raises(TypeError, match=r"a\[0\] is of type Prepared"):
        bs.grouped_gemm([prepared], [prepared])
