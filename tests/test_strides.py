"""Operands at any alignment and stride, and the bits that must not depend on those, on M or on hints."""

import math

import pytest
import torch

import blockscale as bs
from blockscale._reference import error_ratio
from kinds import MAIN_PAIRS, PAIRS
from support import LAYOUTS, assert_same_bits, each, first_rows, replace_arrays


def shifted(x, offset, gap):
    """The same operand in buffers of NaN, its rows `offset` items in and `gap` items apart."""

    def move(tensor):
        rows, width = tensor.reshape(-1, tensor.shape[-1]).shape
        buffer = tensor.new_full((offset + rows * (width + gap) - gap,), 0xFF if tensor.itemsize == 1 else math.nan)
        return buffer.as_strided(tensor.shape, (width + gap, 1)[-tensor.ndim :], offset).copy_(tensor)

    return replace_arrays(x, move)


@pytest.mark.parametrize("m", [3, 70])
@each("kinds", PAIRS)
def test_strided_and_unaligned_operands(target, kinds, m):
    for layout in LAYOUTS:
        a, b = target.pair(kinds, (m, 140, 288), layout=layout)
        expected = target.verify(a, b, batch_invariant=True)
        for move in [(0, 16), (16, 48), (8, 0), (0, 8), (4, 4), (1, 0), (2, 3)]:
            x, w = shifted(a, *move), shifted(b, *move)
            assert_same_bits(target.product(x, w, batch_invariant=True), expected)
            if m <= 16:  # where the kernel depends on the alignment
                target.verify(x, w)
                target.verify(x, b)


@pytest.mark.parametrize("m", [1, 16, 130])
@pytest.mark.parametrize("b_kind", ["mxfp4", "mxfp6_e2m3", "mxfp8"])
def test_plain_scales_whose_rows_are_unaligned(target, b_kind, m):
    for a_kind in ("bfloat16", "mxfp8"):
        target.verify(*target.pair((a_kind, b_kind), (m, 260, 2880)))  # 90 bytes a row


@each("kinds", PAIRS)
def test_rows_repeated_by_a_stride_of_zero(target, kinds):
    def repeated(x, rows):
        if getattr(x, "block", None) == (128, 128):
            return bs.QTensor(x.data.expand(rows, -1), x.scales.expand(math.ceil(rows / 128), -1), "fp8_block")
        return replace_arrays(x, lambda array: array.expand(rows, -1))

    a, b = target.pair(kinds, (1, 1, 256))
    for m in (7, 200):
        target.verify(repeated(a, m), repeated(b, 200))


@each("kinds", [*MAIN_PAIRS, ("mxfp6_e3m2", "mxfp6_e2m3")])
def test_offsets_are_64_bit(place, kinds):
    # Three rows that lie over 2^31 bytes apart. The memory between them is never touched.
    def spread(tensor):
        stride = (2**31 + 16) // tensor.itemsize
        buffer = tensor.new_empty(2 * stride + tensor.shape[1])
        return buffer.as_strided(tensor.shape, (stride, 1)).copy_(tensor)

    a, b = place.pair(kinds, (3, 3, 256))
    for batch_invariant in (False, True):
        place.verify(replace_arrays(a, spread), b, batch_invariant=batch_invariant)
        place.verify(a, replace_arrays(b, spread), batch_invariant=batch_invariant)
        out = spread(place.poisoned(3, 3, dtype="float16"))
        assert error_ratio(bs.gemm(a, b, out, batch_invariant=batch_invariant), a, b) <= 1


@pytest.mark.parametrize("stride", [2**31 - 4, 2**31 + 4])
def test_aligned_rows_of_the_output_are_64_bit_apart(gpu, stride):
    out = gpu.poisoned(stride + 8, dtype="bfloat16").as_strided((2, 8), (stride, 1))
    for kinds in [("bfloat16", "nvfp4"), ("fp8", "fp8")]:
        a, b = gpu.pair(kinds, (2, 8, 256))
        assert error_ratio(bs.gemm(a, b, out.fill_(math.nan), backend=gpu.backend, batch_invariant=True), a, b) <= 1


@each("kinds", PAIRS)
def test_invariant_bits_depend_on_neither_m_nor_the_hints(target, kinds):
    a, b = target.pair(kinds, (257, 200, 2080))
    whole = target.verify(a, b, batch_invariant=True)
    hints = [{}, {"tile": (256, 8)}, {"expected_m": 4096}, {"tile": (128, 16)}, {"expected_m": 1}, {"tile": (0, 40)}]
    for m, hint in zip((1, 2, 16, 17, 130, 257), hints, strict=True):
        assert_same_bits(target.product(first_rows(a, m), b, batch_invariant=True, **hint), whole[:m])
    few, many = target.multiply([first_rows(a, 3), a], [b, b], batch_invariant=True)
    assert torch.equal(few, whole[:3])
    assert torch.equal(many, whole)


@each("kinds", MAIN_PAIRS)
def test_the_same_call_gives_the_same_bits(target, kinds, shape):
    a, b = target.pair(kinds, shape)
    first = target.product(a, b)
    assert all(torch.equal(target.product(a, b), first) for _ in range(5))
