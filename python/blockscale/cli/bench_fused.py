"""`blockscale bench fused`"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import blockscale as bs
from blockscale._arrays import Array, empty, namespace
from blockscale._reference import decode, error_ratio, widen
from blockscale.cli.cases import Case, parse_case
from blockscale.cli.comparison import Comparison, Entrant, Setting, Tables, compare
from blockscale.cli.output import with_progress
from blockscale.cli.places import Random, beside

LEGEND = "two steps: quantize and gemm, through a buffer. beforehand: gemm alone, on activations already quantized."
HEAD_DIM, ROPE_DIM, POSITIONS = 512, 64, 4096
ROPE_BATCHES = 4
BLOCK_ERROR = {"mxfp8": 1 / 14, "mxfp4": 1 / 4, "nvfp4": 1 / 4}
"""As a share of a block's largest magnitude: rounding costs up to 1/17 or 1/5, and the rest is for the sum."""


def _cases(ms: Sequence[int] = (1, 16, 128, 4096), shapes: Sequence[str] = ("4096x4096",)) -> list[Case]:
    return [parse_case(f"{m}x{shape}") for shape in shapes for m in ms]


@dataclass(frozen=True)
class QuantizedInput:
    """BF16 activations that the product quantizes."""

    quant: bs.Quant
    b: str
    cases: Sequence[Case]
    rope: bool = False

    @property
    def title(self) -> str:
        scale = " with row scales" if self.quant.global_scale == "row" else ""
        rope = f", after inverse RoPE, in {ROPE_BATCHES} batches" if self.rope else ""
        return f"quantize_a to {self.quant.format}{scale}{rope}; {self.b} weights"

    def entrants(self, m: int, n: int, k: int, setting: Setting) -> dict[str, Entrant]:
        random, batches = Random(setting.device), (ROPE_BATCHES,) if self.rope else ()
        x = random.normal(m, *batches, k, dtype="bfloat16").swapaxes(0, -2)  # as attention leaves its output
        rope = _random_rope(random, x) if self.rope else None
        b = random.operand(self.b, n, k, setting.layout, batches=batches)
        weights = [setting.weights(b) for _ in range(setting.copies([b]))]
        quantize = partial(_quantize, x, self.quant, inverse_rope=rope)
        gemm = partial(bs.gemm, backend=setting.backend)
        q, between = quantize(), quantize()

        def entrant(call: Any) -> Entrant:
            outputs = [empty(x, (*batches, m, n), "bfloat16") for _ in weights]
            return Entrant.on_copies(call, weights, outputs, lambda c: error_ratio(c, q, b))

        return {
            "fused": entrant(partial(gemm, x, quantize_a=self.quant, inverse_rope=rope)),
            "two steps": entrant(lambda w, out: gemm(quantize(out=between), w, out)),
            "beforehand": entrant(partial(gemm, q)),
        }


@dataclass(frozen=True)
class QuantizedOutput:
    """A product that quantizes its result."""

    format: str
    a: str
    b: str
    cases: Sequence[Case]

    @property
    def title(self) -> str:
        return f"out_format {self.format}; {self.a} x {self.b}"

    def entrants(self, m: int, n: int, k: int, setting: Setting) -> dict[str, Entrant]:
        random = Random(setting.device)
        a, b = random.activations(self.a, m, k), random.operand(self.b, n, k, setting.layout)
        weights = [setting.weights(b) for _ in range(setting.copies([b]))]
        gemm = partial(bs.gemm, a, backend=setting.backend)
        c, between = (gemm(weights[0], out_dtype="bfloat16") for _ in range(2))
        sum_error = error_ratio(c, a, b)
        quant = bs.Quant(self.format)
        if self.format == "nvfp4":
            quant = replace(quant, global_scale=float(abs(c).max()) / (448 * 6))

        def entrant(call: Any) -> Entrant:
            outputs = [_quantize(c, quant) for _ in weights]
            return Entrant.on_copies(call, weights, outputs, lambda q: max(sum_error, _rounding_error(q, c)))

        return {
            "fused": entrant(partial(gemm, out_format=quant)),
            "two steps": entrant(lambda w, out: _quantize(gemm(w, between), quant, out=out)),
        }


_DENSE_SHAPES = ("4096x4096", "16384x1024", "7168x16384")
_OUTPUT_CASES = [*_cases(), *_cases((512, 4096), ["16384x1024"])]
"""A short K leaves the least room for an ending."""
FORMS: list[QuantizedInput | QuantizedOutput] = [
    QuantizedInput(bs.Quant("mxfp8"), "mxfp8", _cases((1, 8, 16, 128, 4096), _DENSE_SHAPES)),
    *(QuantizedInput(bs.Quant("mxfp8"), b, _cases((1, 16), _DENSE_SHAPES)) for b in ("mxfp4", "nvfp4")),
    *(QuantizedInput(bs.Quant(format, "row"), format, _cases()) for format in ("nvfp4", "mxfp6_e2m3", "fp8")),
    QuantizedInput(bs.Quant("fp8_block", block=(1, 128)), "fp8_block", _cases()),
    QuantizedInput(bs.Quant("mxfp8", rule="rows"), "mxfp8", _cases(shapes=["1024x4096"]), rope=True),
    *(QuantizedOutput(format, "bfloat16", "nvfp4", _OUTPUT_CASES) for format in BLOCK_ERROR),
    QuantizedOutput("mxfp8", "fp8_block", "fp8_block", _OUTPUT_CASES),
]


def tables(setting: Setting) -> Tables:
    def run(form: QuantizedInput | QuantizedOutput, case: Case) -> Comparison:
        sizes = sum(case.ms), case.n, case.k
        return compare("x".join(map(str, sizes)), form.entrants(*sizes, setting), setting)

    for form in FORMS:
        yield form.title, [run(form, setting.shrink_case(case)) for case in with_progress(form.title, form.cases)]


def _quantize(x: Array, quant: bs.Quant, **options: Any) -> bs.QTensor:
    return bs.quantize(x, quant.format, quant.global_scale, rule=quant.rule, block=quant.block, **options)


def _random_rope(random: Random, x: Array) -> bs.InverseRope:
    module, angles = namespace(x), random.normal(POSITIONS, ROPE_DIM // 2)
    positions = np.random.default_rng(0).integers(POSITIONS, size=x.shape[-2])
    cache = module.hstack([module.cos(angles), module.sin(angles)])
    return bs.InverseRope(beside(x, positions, "int64"), cache, HEAD_DIM)


def _rounding_error(q: bs.QTensor, c: Array) -> float:
    """How far `q` is from the BF16 result of another call, which may have summed in another order."""
    got, expected = decode(q).reshape(-1, 32), widen(c, c).reshape(-1, 32)
    allowed = namespace(c).amax(abs(expected), 1)[:, None] * BLOCK_ERROR[q.format]
    worst = float((abs(got - expected) / allowed).max())
    return math.inf if math.isnan(worst) else worst
