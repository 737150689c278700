"""Batches, one weight for all of them, and activations with any leading dimensions."""

from itertools import product

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import error_ratio
from kinds import MAIN_PAIRS, PAIRS
from support import LAYOUTS, each


@pytest.mark.parametrize("m", [3, 37])
@each("kinds", PAIRS)
def test_batches(target, kinds, m):
    rng = np.random.default_rng(0)
    for layout in LAYOUTS:
        a, b = (
            target.operand(rng, kind, 3, rows, 160, layout=layout) for kind, rows in zip(kinds, (m, 140), strict=True)
        )
        target.verify(a, b)


@pytest.mark.parametrize("m", [3, 37])
@pytest.mark.parametrize("shared", [False, True], ids=["own_weights", "one_weight"])
@each("kinds", MAIN_PAIRS)
def test_global_scales_and_terms_by_row_and_batch(target, kinds, shared, m):
    rng, n = np.random.default_rng(0), 140

    def floats(shape):
        return target.floats(rng.uniform(0.25, 2, shape))

    def shapes(rows):
        return [(), (rows,), (3, 1), (3, rows)]

    for i, a_scale in enumerate(shapes(m)):
        a = target.operand(rng, kinds[0], 3, m, 160, global_scale=floats(a_scale))
        b_scale = floats(shapes(n)[i % 2 if shared else 3 - i])
        b = target.operand(rng, kinds[1], *([] if shared else [3]), n, 160, global_scale=b_scale)
        target.verify(a, b)
        for bias, row_scale in [((n,), (3, m)), ((3, n), (m,)), ((n,), (m,))]:
            target.verify(a, b, "bfloat16", 0.3, 20 * floats(bias), floats(row_scale))
        target.verify(a, b, "float16", floats((3, 1)))


def test_one_weight_serves_every_batch(target, a_kind):
    rng = np.random.default_rng(0)
    b = target.operand(rng, "mxfp8" if a_kind.startswith("mx") else "fp8", 70, 160)
    for m, layout in product([1, 5, 128], LAYOUTS):
        a = target.operand(rng, a_kind, 3, m, 160, layout=layout)
        target.verify(a, b)
        out = target.poisoned(m, 3, 70).transpose(0, 1)
        assert error_ratio(bs.gemm(a, b, out, backend=target.backend), a, b) <= 1
        target.check([a], [b], alpha=1)


def test_batches_that_share_a_weight_read_it_once(gpu):
    rng = np.random.default_rng(0)
    b = gpu.operand(rng, "nvfp4", 256, 256)
    for a in (gpu.operand(rng, kind, 6, 128, 256, layout="interleaved") for kind in ("bfloat16", "nvfp4")):
        assert "M=768 " in bs.explain_gemm(a, b)


VIEWS = {
    "a vector": lambda x: x[0, 0, 0],
    "four dimensions": lambda x: x,
    "six dimensions": lambda x: x.view(2, 1, 4, 2, 3, 64),
    "a gap between batches": lambda x: x[:, :3],
    "a gap between heads": lambda x: x[:, :, :5],
    "every other row": lambda x: x[:, :, ::2],
    "the last token": lambda x: x[:, :, -1:],
    "repeated batches": lambda x: x[:1].expand(3, -1, -1, -1),
    "no rows": lambda x: x[:, :0],
    "transposed batches": lambda x: x[0].transpose(0, 1),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_leading_dimensions(target, view):
    rng = np.random.default_rng(0)
    a = VIEWS[view](target.operand(rng, "bfloat16", 2, 4, 6, 64))
    b, bias = target.operand(rng, "nvfp4", 50, 64), target.floats(rng.normal(size=50))
    target.verify(a, b, bias=bias, row_scale=target.floats(rng.normal(size=a.shape[:-1])))
    c = bs.gemm(a, b, backend=target.backend)
    assert (c.shape, c.dtype) == ((*a.shape[:-1], 50), torch.bfloat16)
    assert error_ratio(c, a, b) <= 1
