"""FP8 by FP8 with several tiles for each block, whose results Hopper stores through a buffer."""

import numpy as np
import pytest

import blockscale as bs
from blockscale._reference import error_ratio
from support import assert_same_bits, each

FP8_PAIRS = [("fp8", "fp8"), ("fp8_rows", "fp8_block"), ("fp8_block", "fp8_rows")]


@pytest.mark.parametrize("width", [64, 128, 192, 256])
@each("kinds", FP8_PAIRS)
def test_buffered_tiles_end_with_the_output(gpu, kinds, width):
    m, n = 1157, 30 * width + 72
    a, b = gpu.pair(kinds, (m, n, 272))
    bias = gpu.floats(np.random.default_rng(0).normal(size=n))
    # TMA cannot write rows that start 4 elements in.
    for dtype, left, terms in [("bfloat16", 8, {}), ("float16", 16, {"bias": bias}), ("bfloat16", 4, {})]:
        frame = gpu.poisoned(m + 32, n + 320, dtype=dtype)
        out = frame[16:-16, left : left + n]
        bs.gemm(a, b, out, backend=gpu.backend, tile=(0, width), **terms)
        assert error_ratio(out, a, b, **terms) <= 1
        assert frame.isfinite().sum() == m * n


@each("kinds", FP8_PAIRS)
def test_buffered_groups_of_many_widths(gpu, kinds):
    shapes = [(900, 8, 16), (700, 4104, 128), (1, 9000, 400), (1300, 2048, 32), (2100, 184, 1024), (130, 3001, 256)]
    a, b = zip(*(gpu.pair(kinds, shape) for shape in shapes), strict=True)
    for count in (5, 6):  # TMA cannot write the last group's rows, so a launch with that one has no buffer
        gpu.check(a[:count], b[:count], "bfloat16", alpha=0.5, tile=(0, 256))
        plan = bs.explain_grouped_gemm(a[:count], b[:count], backend=gpu.backend, tile=(0, 256))
        assert ("buffer" in plan) == (gpu.backend == "sm90" and count == 5)


def test_a_buffered_tile_is_stored_before_the_next_takes_its_place(gpu):
    # With one stage a tile, the sums are made sooner than they can be stored.
    a, b = gpu.pair(FP8_PAIRS[0], (4096, 8192, 16))
    expected = gpu.verify(a, b).bfloat16()
    for _ in range(5):
        assert_same_bits(gpu.product(a, b, "bfloat16"), expected)


def test_only_short_products_of_several_rounds_have_a_buffer(hopper):
    def plan(m, k, n=2048, **options):
        return bs.explain_gemm(*hopper.pair(FP8_PAIRS[0], (m, n, k)), **options)

    assert "buffer" in plan(4096, 256)
    assert "buffer" in plan(1157, 272, tile=(0, 64))
    assert "buffer" not in plan(128, 256)
    assert "buffer" not in plan(4096, 8192)
    assert "buffer" not in plan(4096, 256, n=2052)
    assert "buffer" not in plan(4096, 256, out_format="mxfp8")
