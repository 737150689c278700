"""Makes operands on a back end's device, and checks products."""

import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import decode, error_ratio
from kinds import KINDS

LAYOUTS = ("plain", "interleaved")
DTYPES = ("float32", "float16", "bfloat16")
NAN_SCALE = 0x7F
ONE_SCALE = 0x38
SAFE_ALPHA = 2.0**-18
"""Keeps FP16 results finite with any scales."""


def interleave(plain, padding=NAN_SCALE):
    """`[..., rows, blocks]` to `[..., bytes]`, by the layout's formula."""
    *batches, rows, blocks = plain.shape
    across = math.ceil(blocks / 4)
    flat = np.full((*batches, math.ceil(rows / 128) * across * 512), padding, np.uint8)
    r, j = np.ogrid[:rows, :blocks]
    flat[..., (r // 128 * across + j // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + j % 4] = plain
    return flat


def six_dimensional(flat, rows, k):
    """The 6-D view of a tensor of interleaved scales."""
    return flat.view(-1, math.ceil(rows / 128), math.ceil(k / 64), 32, 4, 4).permute(3, 4, 1, 5, 2, 0)


def host(array):
    if isinstance(array, np.ndarray):
        return array
    if array.dtype == torch.bfloat16:
        return array.cpu().view(torch.uint16).numpy().view(ml_dtypes.bfloat16)
    return array.cpu().numpy()


def assert_same_bits(got, expected):
    got, expected = host(got), host(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), expected.view(f"u{got.itemsize}"))


def assert_same_values(got, expected):
    """Any NaN equals any other, and zero's sign is free."""
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def each(names, cases):
    """Parametrizes a test over tuples of words."""
    return pytest.mark.parametrize(names, cases, ids=["-".join(case) for case in cases])


def replace_arrays(x, change):
    """An operand like `x`, with `change` applied to its values, or to its codes and scales."""
    if not isinstance(x, bs.QTensor):
        return change(x)
    return replace(x, data=change(x.data), scales=None if x.scales is None else change(x.scales))


def first_rows(x, count):
    """Of a matrix whose scales are plain."""
    if getattr(x, "block", None) == (128, 128):
        return replace(x, data=x.data[:count], scales=x.scales[: math.ceil(count / 128)])
    return replace_arrays(x, lambda array: array[:count])


def exact_product(a, b):
    return decode(a) @ decode(b).swapaxes(-1, -2)


@dataclass(frozen=True)
class Target:
    backend: str
    device: str

    def put(self, array):
        """A tensor with a buffer of its own, of exactly the array's size."""
        if array.dtype == ml_dtypes.bfloat16:
            return self.put(array.view(np.uint16)).view(torch.bfloat16)
        return torch.tensor(array.copy(), device=self.device)

    def floats(self, values, dtype="float32"):
        return torch.tensor(np.asarray(values, np.float32)).to(getattr(torch, dtype)).to(self.device)

    def qtensor(self, codes, scales, layout="plain", global_scale=None, kind="nvfp4"):
        """From packed codes and plain scales. Interleaved ones get NaN as their padding, and FP8 ignores the layout."""
        stored = KINDS[kind]
        if isinstance(global_scale, np.ndarray):
            global_scale = self.put(global_scale)
        layout = layout if stored.has_layouts else "plain"
        scales = scales if layout == "plain" else interleave(scales, stored.nan_scale)
        scales = None if kind == "fp8" else self.put(scales)
        return bs.QTensor(self.put(codes), scales, stored.format, global_scale, layout, **stored.options)

    def build(self, kind, codes, scales, **options):
        """From a code a byte."""
        return self.qtensor(KINDS[kind].pack(codes), scales, kind=kind, **options)

    def holding(self, kind, values, powers=1, **options):
        """An operand of any kind, from the values of its codes and from scales that are powers of two."""
        if kind in DTYPES:
            return self.floats(values, kind)
        stored = KINDS[kind]
        scales = stored.scales_of(np.broadcast_to(powers, stored.scale_shape(*values.shape)))
        return self.build(kind, stored.codes_of(values), scales, **options)

    def operand(self, rng, kind, *shape, **options):
        """A random one of any kind."""
        if kind in DTYPES:
            return self.floats(rng.standard_normal(shape, np.float32), kind)
        return self.build(kind, *KINDS[kind].random(rng, *shape), **options)

    def whole_numbers(self, rng, kind, *shape, **options):
        """A random operand whose products' partial sums are all exact. Unquantized values use every bit they have."""
        if kind in DTYPES:
            most = 255 if kind == "bfloat16" else 2047
            return self.floats(rng.integers(-most, most + 1, shape), kind)
        powers = 2.0 ** rng.integers(0, 3, KINDS[kind].scale_shape(*shape))
        return self.holding(kind, rng.integers(-2, 3, shape), powers, **options)

    def pair(self, kinds, shape, seed=0, layout="plain"):
        """Random operands of two kinds, for a product of shape (M, N, K)."""
        rng, (m, n, k) = np.random.default_rng(seed), shape
        return self.operand(rng, kinds[0], m, k, layout=layout), self.operand(rng, kinds[1], n, k, layout=layout)

    def random(self, rng, *shape, layout="plain", global_scale=None):
        """NVFP4 with all codes, and all finite scales."""
        *rows, k = shape
        codes = rng.integers(0, 256, (*rows, k // 2), np.uint8)
        return self.qtensor(codes, rng.integers(0, NAN_SCALE, (*rows, k // 16), np.uint8), layout, global_scale)

    def ones(self, rows, k, **options):
        codes, scales = np.full((rows, k // 2), 0x22, np.uint8), np.full((rows, k // 16), ONE_SCALE, np.uint8)
        return self.qtensor(codes, scales, **options)

    def groups(self, shapes, seed=0, layout="interleaved"):
        rng = np.random.default_rng(seed)
        a = [self.random(rng, m, k, layout=layout) for m, _, k in shapes]
        return a, [self.random(rng, n, k, layout=layout) for _, n, k in shapes]

    def poisoned(self, *shape, dtype="float32"):
        return torch.full(shape, math.nan, dtype=getattr(torch, dtype), device=self.device)

    def product(self, a, b, dtype="float32", **options):
        return bs.gemm(a, b, self.poisoned(*a.shape[:-1], b.shape[-2], dtype=dtype), backend=self.backend, **options)

    def verify(self, a, b, dtype="float32", alpha=1.0, bias=None, row_scale=None, **options):
        """Multiplies into a poisoned output, and holds each element to the promised bound."""
        c = self.product(a, b, dtype, alpha=alpha, bias=bias, row_scale=row_scale, **options)
        assert error_ratio(c, a, b, alpha, bias, row_scale) <= 1, bs.explain_gemm(a, b, backend=self.backend, **options)
        return c

    def multiply(self, a, b, dtype="float32", **options):
        out = [self.poisoned(*x.shape[:-1], w.shape[-2], dtype=dtype) for x, w in zip(a, b, strict=True)]
        return bs.grouped_gemm(a, b, out, backend=self.backend, **options)

    def check(self, a, b, dtype="float32", alpha=SAFE_ALPHA, **options):
        """`verify` for groups."""
        out = self.multiply(a, b, dtype, alpha=alpha, **options)
        for i, group in enumerate(zip(out, a, b, strict=True)):
            assert error_ratio(*group, alpha) <= 1, f"group {i}: {a[i].shape} times {b[i]}"
        return out
