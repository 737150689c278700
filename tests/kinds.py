"""Every way to store an operand, and the pairs and shapes that reach each of a GPU's kernels."""

import math
from dataclasses import dataclass

import numpy as np

from blockscale._reference import ELEMENTS


@dataclass(frozen=True)
class Kind:
    format: str
    bits: int
    block: int
    """Elements of a row that share a scale."""
    block_rows: int = 1

    @property
    def is_mx(self):
        return self.format.startswith("mx")

    @property
    def has_layouts(self):
        return not self.format.startswith("fp8")

    @property
    def options(self):
        """For QTensor."""
        if self.format == "fp8_block":
            return {"block": (self.block_rows, 128)}
        return {"packed": not (self.format.startswith("mxfp6") and self.bits == 8)}

    @property
    def nan_scale(self):
        return 0x7F if self.format == "nvfp4" else 0xFF if self.is_mx else math.nan

    def scale_shape(self, *shape):
        *batches, rows, k = shape
        return (*batches, math.ceil(rows / self.block_rows), math.ceil(k / self.block))

    def codes_of(self, values):
        """The code of each value, all of which the format must hold."""
        table = ELEMENTS[self.format]
        magnitudes = table[: len(table) // 2]
        codes = np.searchsorted(magnitudes, np.abs(values))
        assert (magnitudes[codes] == np.abs(values)).all()
        return (codes + (np.asarray(values) < 0) * len(magnitudes)).astype(np.uint8)

    def scales_of(self, powers):
        """The scales that stand for powers of two."""
        if not self.has_layouts:
            return np.asarray(powers, np.float32)
        return (np.log2(powers) + 127).astype(np.uint8) if self.is_mx else KINDS["fp8"].codes_of(powers)

    def random(self, rng, *shape):
        """Codes and scales of like sizes, so that no term hides another and FP16 results are finite."""
        table = ELEMENTS[self.format]
        codes = rng.integers(0, len(table), shape, np.uint8)
        if len(table) == 256:
            codes = (codes & 0xBF) + 0x18
        if not self.has_layouts:
            return codes, rng.uniform(0.1, 1, self.scale_shape(*shape)).astype(np.float32)
        return codes, rng.integers(*((124, 128) if self.is_mx else (0x20, 0x39)), self.scale_shape(*shape), np.uint8)

    def pack(self, codes):
        """From a code a byte."""
        stream = np.unpackbits(codes[..., None], axis=-1, count=self.bits, bitorder="little")
        return np.packbits(stream.reshape(*codes.shape[:-1], codes.shape[-1] * self.bits), axis=-1, bitorder="little")


KINDS = {
    "nvfp4": Kind("nvfp4", 4, 16),
    "mxfp4": Kind("mxfp4", 4, 32),
    "mxfp6_e2m3": Kind("mxfp6_e2m3", 6, 32),
    "mxfp6_e3m2": Kind("mxfp6_e3m2", 6, 32),
    "e2m3_bytes": Kind("mxfp6_e2m3", 8, 32),
    "e3m2_bytes": Kind("mxfp6_e3m2", 8, 32),
    "mxfp8": Kind("mxfp8", 8, 32),
    "fp8": Kind("fp8", 8, 128),
    "fp8_block": Kind("fp8_block", 8, 128, 128),
    "fp8_rows": Kind("fp8_block", 8, 128),
}
MX_KINDS = [name for name, kind in KINDS.items() if kind.is_mx]

MAIN_PAIRS = [
    ("bfloat16", "nvfp4"),
    ("nvfp4", "nvfp4"),
    ("float16", "mxfp4"),  # FP16 is multiplied in two parts
    ("fp8_rows", "fp8_block"),  # the FP8 tensor cores
    ("fp8_rows", "mxfp4"),  # the same, with scales folded into the weights
    ("fp8_block", "mxfp8"),  # the generic kernel
]
"""Kinds of a and b: a pair for each way from a sum to the output."""

PAIRS = [
    *MAIN_PAIRS,
    ("float16", "nvfp4"),
    ("bfloat16", "mxfp4"),
    ("mxfp8", "mxfp6_e2m3"),
    ("bfloat16", "mxfp6_e3m2"),
    ("mxfp6_e3m2", "e2m3_bytes"),
    ("e2m3_bytes", "e3m2_bytes"),
    ("mxfp4", "mxfp8"),
    ("bfloat16", "fp8"),
    ("float16", "fp8"),
    ("bfloat16", "fp8_block"),
    ("nvfp4", "fp8_rows"),
    ("fp8", "nvfp4"),
    ("fp8", "fp8"),
    ("fp8_block", "fp8_rows"),
    ("fp8", "mxfp4"),  # on the FP8 tensor cores if the weights are prepared
]
"""A pair for each loop that a GPU has compiled, with every size of code on each side."""

ROUTES = {"narrow8": (5, 203, 416), "narrow16": (13, 203, 416), "wide": (70, 203, 416), "cut": (24, 130, 4128)}
"""(M, N, K) for each path on a GPU: the narrow kernel's two variants, the wide or tiled kernel, and K cut."""


def is_legal(k, *kinds):
    return k % (32 if any(kind in MX_KINDS for kind in kinds) else 16) == 0
