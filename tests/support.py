"""Makes operands on a back end's device, and checks products."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

import blockscale as bs
from blockscale._reference import decode, error_ratio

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

    def qtensor(self, codes, scales, layout="plain", global_scale=None):
        """From plain scales. Interleaved ones get NaN as their padding."""
        if isinstance(global_scale, np.ndarray):
            global_scale = self.put(global_scale)
        scales = scales if layout == "plain" else interleave(scales)
        return bs.QTensor(self.put(codes), self.put(scales), "nvfp4", global_scale, layout)

    def random(self, rng, *shape, layout="plain", global_scale=None):
        """All codes, and all finite scales."""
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

    def multiply(self, a, b, dtype="float32", **options):
        out = [self.poisoned(*x.shape[:-1], w.shape[-2], dtype=dtype) for x, w in zip(a, b, strict=True)]
        return bs.grouped_gemm(a, b, out, backend=self.backend, **options)

    def check(self, a, b, dtype="float32", alpha=SAFE_ALPHA, **options):
        """Multiplies into poisoned outputs, and holds each element to the promised bound."""
        out = self.multiply(a, b, dtype, alpha=alpha, **options)
        for i, group in enumerate(zip(out, a, b, strict=True)):
            assert error_ratio(*group, alpha) <= 1, f"group {i}: {a[i]} times {b[i]}"
        return out
