"""BF16 activations that the wide kernel reads where they are, with no expansion."""

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import error_ratio
from support import LAYOUTS, assert_same_values, exact_product

pytestmark = pytest.mark.parametrize("kind", ["nvfp4", "mxfp4"])


def is_ordered(a, b, **options):
    return "in the order of K" in bs.explain_gemm(a, b, **options)


@pytest.mark.parametrize("m", range(20, 257, 32))
def test_each_weight_comes_out_exactly_at_each_width(hopper, kind, m):
    rng, n, k = np.random.default_rng(m), 150, 288
    b = hopper.operand(rng, kind, n, k, layout=LAYOUTS[m // 32 % 2])
    for picked in np.resize(rng.permutation(k), (-(-k // m), m)):
        a = hopper.floats(np.eye(k)[picked], "bfloat16")
        assert is_ordered(a, b, tile=(0, 256))
        assert_same_values(hopper.product(a, b, tile=(0, 256)).double(), exact_product(a, b))


@pytest.mark.parametrize(
    ("start", "stride", "ordered"), [(0, 400, True), (8, 368, True), (4, 400, False), (0, 356, False)]
)
def test_what_lies_between_rows_is_not_used(hopper, kind, start, stride, ordered):
    values, b = hopper.pair(("bfloat16", kind), (70, 130, 352))
    a = torch.full((70, stride), torch.nan, dtype=torch.bfloat16, device=hopper.device)[:, start : start + 352]
    a.copy_(values)
    assert is_ordered(a, b) == ordered
    hopper.verify(a, b)


def test_groups_are_ordered_together_or_not_at_all(hopper, kind):
    pairs = [hopper.pair(("bfloat16", kind), (30 + 7 * i, 100 + i, 64 + 32 * i), i) for i in range(20)]
    for extra, ordered in (([], True), ([hopper.pair(("float16", kind), (30, 64, 64))], False)):
        a, b = (list(side) for side in zip(*pairs, *extra, strict=True))
        assert ("in the order of K" in bs.explain_grouped_gemm(a, b)) == ordered
        assert max(map(error_ratio, hopper.multiply(a, b), a, b)) <= 1


def test_long_narrow_tiles_are_expanded(hopper, kind):
    a, b = hopper.pair(("bfloat16", kind), (64, 7168, 16384))
    assert not is_ordered(a, b)
    hopper.verify(a, b, "bfloat16")
