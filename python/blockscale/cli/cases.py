"""Shapes to run: named ones, and any that a user types."""

import re
from dataclasses import dataclass
from itertools import product


@dataclass(frozen=True)
class Case:
    """Groups that each have their own M, and share N and K."""

    name: str
    ms: tuple[int, ...]
    n: int
    k: int

    @property
    def operations(self) -> int:
        return 2 * sum(self.ms) * self.n * self.k

    @property
    def weights(self) -> int:
        return len(self.ms) * self.n * self.k


GPUMODE = (
    Case("G1", (80, 176, 128, 72, 64, 248, 96, 160), 4096, 7168),
    Case("G2", (40, 76, 168, 72, 164, 148, 196, 160), 7168, 2048),
    Case("G3", (192, 320), 3072, 4096),
    Case("G4", (128, 384), 4096, 1536),
)
MOE_DECODE = Case("G5", (4,) * 32, 4096, 7168)
DENSE = tuple(
    Case(f"D{i}", (m,), n, k)
    for i, ((n, k), m) in enumerate(product([(4096, 4096), (16384, 1024), (7168, 16384)], [1, 16, 128, 512, 4096]), 1)
)
_NAMED = {case.name: case for case in (*GPUMODE, MOE_DECODE, *DENSE)}


def parse_case(text: str, k_multiple: int = 16) -> Case:
    """Reads a name, or sizes such as `16x4096x4096` or `80,176x4096x7168`."""
    if text.upper() in _NAMED:
        return _NAMED[text.upper()]
    match = re.fullmatch(r"([0-9]+(?:,[0-9]+)*)x([0-9]+)x([0-9]+)", text.lower())
    if match is None:
        raise ValueError(f"shape is {text!r}; expected one of G1 to G5, D1 to D15, MxNxK, M1,M2,...xNxK, or a suite")
    case = Case(text, tuple(map(int, match[1].split(","))), int(match[2]), int(match[3]))
    if case.operations == 0 or case.k % k_multiple != 0:
        raise ValueError(f"shape is {text!r}; expected sizes above 0, and K a multiple of {k_multiple}")
    return case
