"""Operands are decoded exactly, sums are held in FP32, and what is not finite stays where it belongs."""

import math

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import E4M3, ELEMENTS, error_ratio
from kinds import KINDS, MX_KINDS, PAIRS
from support import DTYPES, LAYOUTS, ONE_SCALE, assert_same_values, each, exact_product, replace_arrays

FP32 = torch.finfo(torch.float32)
K = 64
PROBES = {
    "bfloat16": [-100, -20, 0, 20, 100],
    "float16": [-24, 0, 15],
    "nvfp4": [-9, 0, 8],
    "mxfp4": [-127, -120, 0, 119, 127],
    "fp8": [-9, 0, 8],
    "fp8_rows": [-20, 0, 20],
}
"""For some kinds, powers of two from across their range."""


def every_value(target, kind, layout, batch_rows=None):
    """A row for each finite code with each finite scale. That code is somewhere along K, and the rest are zeros."""
    stored = KINDS[kind]
    codes = np.where(np.isnan(ELEMENTS[stored.format]), 0, np.arange(len(ELEMENTS[stored.format])))
    if stored.has_layouts:
        scales = np.arange(stored.nan_scale, dtype=np.uint8)
    else:
        scales = np.array([1, 0.75, 1 + 2**-23, 2**-40, 3e10, 0], np.float32)
    rows = np.arange(len(scales) * len(codes))
    matrix = np.zeros((len(rows), K), np.uint8)
    matrix[rows, (rows + rows // len(codes)) % K] = np.tile(codes, len(scales))
    scales = np.repeat(scales, len(codes))[:, None].repeat(math.ceil(K / stored.block), 1)
    if batch_rows is not None:
        matrix, scales = (array.reshape(-1, batch_rows, array.shape[1]) for array in (matrix, scales))
    return target.build(kind, matrix, scales[..., :: stored.block_rows, :], layout=layout)


def probe(target, kind):
    """Each row repeats one power of two, so its product with a row of `every_value` is a single term."""
    powers = 2.0 ** np.array(PROBES[kind])[:, None]
    if kind == "fp8" or kind in DTYPES:
        return target.holding(kind, powers.repeat(K, 1))
    return target.holding(kind, np.ones((len(powers), K)), powers)


def assert_exact_where_fp32_reaches(c, exact):
    reached = (exact == 0) | ((exact.abs() >= FP32.tiny) & (exact.abs() <= FP32.max))
    assert reached.double().mean() > 0.5
    assert_same_values(c[reached], exact.float()[reached])


@pytest.mark.parametrize("kind", KINDS)
def test_every_weight_is_decoded_exactly(target, kind):
    weights = [every_value(target, kind, layout) for layout in LAYOUTS]
    for i, other in enumerate(PROBES):
        a = probe(target, other)
        exact = exact_product(a, weights[0])
        assert_exact_where_fp32_reaches(target.product(a, weights[i % 2]), exact)
        assert_exact_where_fp32_reaches(target.product(a, weights[1 - i % 2], batch_invariant=True), exact)


@pytest.mark.parametrize("batch_rows", [None, 16])
@pytest.mark.parametrize("kind", KINDS)
def test_every_activation_is_decoded_exactly(target, kind, batch_rows):
    a = every_value(target, kind, "plain" if batch_rows else "interleaved", batch_rows)
    for other in ("nvfp4", "mxfp4", "fp8", "fp8_rows"):
        b = probe(target, other)
        if batch_rows:  # weights of their own keep the batches apart, so each has few rows
            b = replace_arrays(b, lambda array: array.repeat(a.shape[0], 1, 1))
        assert_exact_where_fp32_reaches(target.product(a, b), exact_product(a, b))


@each("kinds", [("mxfp8", "mxfp4"), ("mxfp4", "mxfp8"), ("mxfp6_e2m3", "mxfp6_e3m2"), ("e3m2_bytes", "e2m3_bytes")])
@pytest.mark.parametrize("reach", [119, 127])
def test_tiny_scales_against_huge_ones(target, kinds, reach, shape):
    # In each block of K, a's scales are as far above 1 as b's are below it.
    rng, (m, n, k) = np.random.default_rng(0), shape
    exponents = rng.integers(-reach, reach + 1, k // 32)
    exponents[:2] = reach, -reach

    def operand(kind, rows, sign):
        codes, scales = KINDS[kind].random(rng, rows, k)
        return target.build(kind, codes, np.maximum(scales + sign * exponents, 0).astype(np.uint8))

    target.verify(operand(kinds[0], m, 1), operand(kinds[1], n, -1))


@pytest.mark.parametrize("kind", MX_KINDS)
@pytest.mark.parametrize(("extreme", "balance"), [((0, 5), 13), ((244, 255), -20)], ids=["tiny", "huge"])
def test_a_few_rows_of_extreme_scales(target, kind, extreme, balance, shape):
    # The other operand is scaled so that FP32 holds every sum.
    rng, (m, n, k) = np.random.default_rng(0), shape

    def with_extremes(rows):
        codes, scales = KINDS[kind].random(rng, rows, k)
        scales[[0, rows // 2]] = rng.integers(*extreme, (2, k // 32))
        scales[-1, -1] = extreme[0] if balance > 0 else extreme[1] - 1
        return target.build(kind, codes, scales, layout="interleaved", global_scale=0.75)

    def balanced(other, rows):
        values = rng.integers(-4, 5, (rows, k))
        return target.holding(other, values * 2.0**balance if other in DTYPES else values, 2.0**balance)

    b = with_extremes(n)
    for other in ("bfloat16", "float16", "mxfp8"):
        target.verify(balanced(other, m), b)
    terms = {"bias": target.floats(rng.normal(size=n)), "row_scale": target.floats(rng.normal(size=m))}
    target.verify(balanced("bfloat16", m), b, "bfloat16", alpha=3, **terms)
    target.verify(with_extremes(m), balanced("mxfp4", n))


def test_fp8_by_mxfp4_keeps_fp32_sums_where_it_is_not_folded(target, shape):
    # Against plain values the bound is that of FP32 sums, and not the wider one of this pair of formats.
    a, b = target.pair(("fp8", "mxfp4"), shape)
    for c in (target.product(a, b), target.product(a, bs.prepare(b), batch_invariant=True)):
        assert error_ratio(c, bs.dequantize(a), b) <= 1


@each("kinds", PAIRS)
def test_sums_of_whole_numbers_are_exact(target, kinds, shape):
    rng, (m, n, k) = np.random.default_rng(0), shape
    a, b = target.whole_numbers(rng, kinds[0], m, k), target.whole_numbers(rng, kinds[1], n, k)
    assert_same_values(target.product(a, b).double(), exact_product(a, b))


@pytest.mark.parametrize("scale", [0x01, 0x07, 0x08, ONE_SCALE, 0x78])
def test_sums_that_fp32_can_hold_are_exact(target, scale):
    rng = np.random.default_rng(scale)
    codes = rng.integers(0, 256, (2, 150, 1024), np.uint8)
    a, b = (target.qtensor(part, np.full((150, 128), scale, np.uint8)) for part in codes)
    (c,) = target.multiply([a], [b])
    assert torch.equal(c.double(), exact_product(a, b))


@pytest.mark.parametrize("small_scale", [0x01, 0x08, ONE_SCALE])
@pytest.mark.parametrize("apart", [16, 128])
def test_a_sum_keeps_all_24_bits(target, small_scale, apart):
    # One product is 2^23 times another. Both are in one wgmma, or in different ones.
    codes = np.zeros((2, 1, 128), np.uint8)
    scales = np.full((2, 1, 16), small_scale, np.uint8)
    codes[:, 0, 0] = 0x01
    codes[:, 0, apart // 2] = 0x06
    raised = {0x01: (0x30, 0x38), 0x08: (0x48, 0x50), ONE_SCALE: (0x78, 0x78)}[small_scale]
    scales[:, 0, apart // 16] = raised
    a, b = (target.qtensor(*parts) for parts in zip(codes, scales, strict=True))
    (c,) = target.multiply([a], [b])
    assert c.double().item() == exact_product(a, b).item()


@each("kinds", PAIRS)
def test_nan_stays_in_its_row_or_column(target, kinds, shape):
    m, n, k = shape

    def operand(kind, rows, spoiled):
        rng = np.random.default_rng(rows)
        if kind in DTYPES:
            values = rng.normal(size=(rows, k))
            values[1, -1] = math.nan if spoiled else 0
            return target.floats(values, kind)
        stored = KINDS[kind]
        codes, scales = stored.random(rng, rows, k)
        if spoiled and ELEMENTS[stored.format] is E4M3:
            codes[1, -1], codes[2, 37] = 0x7F, 0xFF
        if spoiled and len(scales) > 1:
            scales[-1, 0] = scales[len(scales) // 2, -1] = stored.nan_scale
        return target.build(kind, codes, scales, layout=LAYOUTS[m % 2])

    clean = target.product(operand(kinds[0], m, False), operand(kinds[1], n, False))
    a, b = operand(kinds[0], m, True), operand(kinds[1], n, True)
    reached = exact_product(a, b).isnan()
    assert 0 < reached.sum() < reached.numel()
    assert_same_values(target.product(a, b), clean.masked_fill(reached, math.nan))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("b_kind", ["nvfp4", "mxfp4", "mxfp6_e3m2", "mxfp8", "fp8", "fp8_block"])
def test_infinite_activations(target, dtype, b_kind, shape):
    a, b = target.pair((dtype, b_kind), shape)
    a[0, 3], a[2, -1] = math.inf, -math.inf
    c = target.verify(a, b)
    assert c[[0, 2]].isinf().any(1).all()


def test_the_largest_fp16_activations(target, shape):
    # In BF16 they would round up, to a value that FP16 lacks.
    m, n, k = shape
    a = target.floats(np.eye(m, k) * 65504, "float16")
    b = target.whole_numbers(np.random.default_rng(0), "mxfp4", n, k)
    assert_same_values(target.product(a, b).double(), exact_product(a, b))


GOLDEN_PAIRS = ["e2m1_e2m1", "e4m3_e4m3", "e2m3_e2m3", "e3m2_e3m2", "e4m3_e2m3", "e2m3_e3m2", "e3m2_e4m3"]


@pytest.mark.parametrize("case", ["nvfp4", "fp8", "block", *(f"mx_{pair}" for pair in GOLDEN_PAIRS)])
def test_golden_products(target, golden, case):
    files = golden("gemm_dense")

    def operand(side):
        data = target.put(files[f"{case}.{side}"])
        if case == "fp8":
            return bs.QTensor(data, None, "fp8")
        scales = target.put(files[f"{case}.sf{side}"])
        if case == "block":
            return bs.QTensor(data, scales, "fp8_block", block=(1, 128) if side == "a" else None)
        element = case.split("_")[-2 if side == "a" and case != "nvfp4" else -1]
        format = {"nvfp4": "nvfp4", "e2m1": "mxfp4", "e4m3": "mxfp8"}.get(element, f"mxfp6_{element}")
        return bs.QTensor(data, scales, format, scale_layout="interleaved")

    a, b = operand("a"), operand("b")
    torch.testing.assert_close(exact_product(a, b).float(), target.put(files[f"{case}.acc"]), rtol=2**-22, atol=1e-6)
    target.verify(a, b)
    target.verify(a, b, batch_invariant=True)


@pytest.mark.parametrize(("first", "bound"), [(256, 2.0**-5), (2.0**-9, 2.0**-4)], ids=["normal", "subnormal"])
@pytest.mark.parametrize("b_kind", ["fp8", "mxfp4"])
def test_the_worst_sums_of_the_fp8_tensor_cores(gpu, b_kind, first, bound):
    # They drop the bits of small terms that follow a large one. Rows of a try each value, and rows of b each weight.
    k, values = 256, np.array(E4M3[1:127])
    a = values[:, None].repeat(k, 1)
    a[:, 0] = first
    if b_kind == "fp8":
        weights = a.copy()
        weights[:, 0] = 256
        b = gpu.holding("fp8", weights)
    else:
        codes, scales = np.tile(np.arange(1, 8, dtype=np.uint8), 12)[:, None].repeat(k, 1), np.full((84, k // 32), 127)
        codes[:, 0] = 6
        scales[:, 0] += np.arange(84) // 7
        b = gpu.build("mxfp4", codes, scales.astype(np.uint8))
    a = gpu.holding("fp8", a)
    exact = exact_product(a, b)
    assert ((gpu.product(a, bs.prepare(b), tile=(0, 128)) - exact).abs() <= bound * exact).all()
