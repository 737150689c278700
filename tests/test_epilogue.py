"""From a sum to the output: alpha, global scales, bias, row scale and their roundings, on every kernel."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import error_ratio
from kinds import MAIN_PAIRS, PAIRS
from support import DTYPES, assert_same_values, each, exact_product


@pytest.mark.parametrize("dtype", DTYPES)
@each("kinds", MAIN_PAIRS)
def test_each_step_rounds_as_documented(target, kinds, dtype, shape):
    rng, (m, n, k) = np.random.default_rng(0), shape
    a, b = target.whole_numbers(rng, kinds[0], m, k), target.whole_numbers(rng, kinds[1], n, k)
    sums = exact_product(a, b).float()
    alpha, b_scale = target.floats(0.0037), target.floats(rng.uniform(0.5, 2, n))
    factor, b = alpha * b_scale, replace(b, global_scale=b_scale)
    if isinstance(a, bs.QTensor):
        a = replace(a, global_scale=target.floats(rng.uniform(0.5, 2, m)))
        factor = factor * a.global_scale[:, None]

    def rounded(values):
        return values.to(getattr(torch, dtype))

    assert_same_values(target.product(a, b, dtype, alpha=alpha), rounded(sums * factor))
    for i in range(3):
        bias = target.floats(rng.normal(size=n), DTYPES[i])
        row_scale = target.floats(rng.normal(size=m), DTYPES[i - 1])
        biased = rounded(sums * factor + bias.float())
        assert_same_values(target.product(a, b, dtype, alpha=alpha, bias=bias), biased)
        twice = rounded(biased.float() * row_scale.float()[:, None])
        assert_same_values(target.product(a, b, dtype, alpha=alpha, bias=bias, row_scale=row_scale), twice)


def through_block_scales(target, sums):
    """Operands whose product is `sums`: row m of a picks the m-th scale of each row of b."""
    m, n = sums.shape
    a = target.holding("fp8", np.eye(128 * m)[::128])
    return a, target.build("fp8_rows", np.full((n, 128 * m), 0x38, np.uint8), sums.T)


def through_three_parts(target, sums):
    """The same by adding three BF16 values, each of which holds 8 bits of a sum."""
    parts = []
    for _ in range(3):
        parts.append((sums.view(np.uint32) & 0xFFFF0000).view(np.float32))
        sums = sums - parts[-1]
    return target.floats(np.hstack(parts), "bfloat16"), target.holding("mxfp8", np.tile(np.eye(sums.shape[1]), 3))


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("operands", [through_block_scales, through_three_parts])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", "bfloat16"), ("f16", "float16")])
def test_golden_epilogue(target, golden, name, dtype, operands, batch_invariant):
    files = golden("fused")
    a, b = operands(target, files["epi.acc"])
    alpha, row_scale = target.put(files["epi.alpha"]), target.put(files[f"epi.{name}.row_scale"])
    for result, terms in {
        "plain": {},
        "c": {"alpha": alpha},
        "c_row": {"alpha": alpha, "row_scale": row_scale},
    }.items():
        c = target.product(a, b, dtype, batch_invariant=batch_invariant, **terms)
        assert_same_values(c, target.put(files[f"epi.{name}.{result}"]))


@pytest.mark.parametrize("dtype", DTYPES)
@each("kinds", MAIN_PAIRS)
def test_nothing_is_written_around_a_strided_output(target, kinds, dtype, shape):
    m, _, k = shape
    for left, n, right in [(0, 130, 2), (1, 130, 1), (2, 129, 1), (8, 136, 8)]:
        a, b = target.pair(kinds, (m, n, k))
        frame = target.poisoned(m + 2, left + n + right, dtype=dtype)
        out = frame[1:-1, left : left + n]
        assert bs.gemm(a, b, out, backend=target.backend) is out
        assert error_ratio(out, a, b) <= 1
        assert frame.isnan().sum() == frame.numel() - out.numel()


@pytest.mark.parametrize("size", [(70, 204, 416), (250, 260, 160), (27, 132, 4128)], ids=["wide", "widest", "cut"])
@each("kinds", PAIRS)
def test_16_bit_results_are_those_of_fp32_rounded(gpu, kinds, size):
    """A GPU stores them in other ways, which depend on the terms that a call has."""
    rng, (m, n, _) = np.random.default_rng(0), size
    a, b = gpu.pair(kinds, size)

    def scaled(x, *shape):
        return replace(x, global_scale=gpu.floats(rng.uniform(0.25, 2, shape))) if isinstance(x, bs.QTensor) else x

    bias = gpu.floats(rng.normal(size=n), "bfloat16")
    hints = {"tile": (128, 256)} if m > 128 else {}
    for i, (x, w, terms) in enumerate(
        [
            (a, b, {}),
            (scaled(a), scaled(b), {"alpha": 0.3}),
            (scaled(a), scaled(b, n), {}),
            (scaled(a, m), scaled(b), {}),
            (scaled(a), b, {"bias": bias}),
            (scaled(a, m), scaled(b, n), {"alpha": 0.3, "bias": bias}),
        ]
    ):
        exact = gpu.verify(x, w, **terms, **hints)
        frame = gpu.poisoned(m + 2, n + 8, dtype=("bfloat16", "float16")[(i + m) % 2])
        out = bs.gemm(x, w, frame[1:-1, 4:-4], backend=gpu.backend, **terms, **hints)
        assert_same_values(out, exact.to(out.dtype))
        assert frame.isnan().sum() == frame.numel() - out.numel()


@each("kinds", MAIN_PAIRS)
def test_strided_and_shared_terms(target, kinds, shape):
    rng, (m, n, _) = np.random.default_rng(0), shape
    a, b = target.pair(kinds, shape)
    bias, row_scale = target.floats(20 * rng.normal(size=(n, 3)), "float16"), target.floats(rng.normal(size=(m, 2)))
    target.verify(a, b, bias=bias[:, 1], row_scale=row_scale[:, 1])
    target.verify(a, b, bias=bias[0, :1].expand(n), row_scale=row_scale[0, :1].expand(m))


def test_fp16_overflows_to_infinity(target, shape):
    m, n, k = shape
    assert (target.product(target.ones(m, k), target.ones(n, k), "float16", alpha=-1024) == -math.inf).all()
