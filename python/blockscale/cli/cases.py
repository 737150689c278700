"""Shapes to run: named ones, and any that a user types."""

import random
import re
from dataclasses import dataclass, replace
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


LAYERS = {
    "DeepSeek-V3": "4096x7168 7168x2048 576x7168 1536x7168 2112x7168 24576x1536 32768x512 7168x16384 36864x7168 "
    "7168x18432",
    "DeepSeek-V2-Lite": "2816x2048 2048x1408 576x2048 21888x2048 2048x10944",
    "gpt-oss-120b": "5760x2880 2880x2880 5120x2880 2880x4096",
    "Qwen3-30B-A3B": "1536x2048 2048x768 5120x2048 2048x4096",
    "Qwen3-235B-A22B": "3072x4096 4096x1536 9216x4096 4096x8192",
    "Llama-3.3-70B": "57344x8192 8192x28672 10240x8192 8192x8192",
    "Qwen2.5-72B": "59136x8192 8192x29568",
}
"""Their N x K."""


def draw_layers(count: int) -> list[Case]:
    """Different layers, always the same ones, each with an M from 1 to 8192 whose logarithm is uniform."""
    generator = random.Random(0)
    layers = sorted(" ".join(LAYERS.values()).split(), key=lambda _: generator.random())
    return [parse_case(f"{round(8192 ** generator.random())}x{layer}") for layer in layers[:count]]


def tenfold(case: Case) -> list[Case]:
    """A case, and the same with ten times the groups, the tokens and K."""
    return [
        case,
        replace(case, name="10 x groups", ms=case.ms * 10),
        replace(case, name="10 x tokens", ms=tuple(10 * m for m in case.ms)),
        replace(case, name="10 x K", k=10 * case.k),
    ]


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
