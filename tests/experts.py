"""Makes routings and layers of experts, and checks what the library makes of them against FP64."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

import blockscale as bs
from blockscale._reference import decode, error_ratio
from kinds import KINDS

MODES = ("offsets", "counts")

SIZES = {
    "narrow8": [3, 0, 8, 1, 0, 5],
    "narrow16": [13, 16, 0, 2, 9],
    "one_busy": [1, 0, 75, 2, 0, 1, 0, 0, 0, 0, 0, 1],
    "wide": [0, 70, 3, 131, 0],
    "tall": [300, 0, 1, 257],
}
"""The rows of each expert, for each path on a GPU."""

HINTS = {"one_busy": 7}
"""The `expected_m` that keeps counts on the path that offsets take."""


@dataclass(frozen=True)
class Routing:
    """The rows of each expert. Three more end `a`, or each of its batches unless that would change a GPU's kernel."""

    target: object
    mode: str
    sizes: list

    @property
    def rows(self):
        """The leading dimensions of a."""
        if self.mode == "offsets":
            return (sum(self.sizes) + 3,)
        most = max(self.sizes)
        return len(self.sizes), most if most in (8, 16) else most + 3

    @property
    def keyword(self):
        values = np.cumsum(self.sizes) if self.mode == "offsets" else self.sizes
        return {self.mode: self.target.put(np.asarray(values, np.int32))}

    def _within(self, most):
        return self.target.put(np.arange(most) < np.asarray(self.sizes)[:, None])

    @property
    def used(self):
        """Whether an expert has each row of a."""
        if self.mode == "counts":
            return self._within(self.rows[1])
        return self.target.put(np.arange(self.rows[0]) < sum(self.sizes))

    def by_expert(self, rows):
        """What has a's leading dimensions as `[E, most rows, ...]`, with NaN beyond each expert's rows."""
        within = self._within(max(self.sizes))
        padded = rows.new_full((*within.shape, *rows.shape[len(self.rows) :]), math.nan)
        padded[within] = rows[self.used]
        return padded

    def operands(self, kinds, n=203, k=416, layout="plain"):
        rng = np.random.default_rng(0)
        a = self.target.operand(rng, kinds[0], *self.rows, k, layout=layout)
        return a, self.target.operand(rng, kinds[1], len(self.sizes), n, k, layout=layout)

    def product(self, a, b, dtype="float32", **options):
        out = self.target.poisoned(*self.rows, b.shape[-2], dtype=dtype)
        return bs.moe_gemm(a, b, **self.keyword, out=out, backend=self.target.backend, **options)

    def check(self, c, a, b, alpha=1.0, bias=None, row_scale=None):
        values = self.by_expert(decode(a))
        values.format = getattr(a, "format", "")  # the promised bound depends on it
        row_scale = None if row_scale is None else self.by_expert(row_scale)
        assert error_ratio(self.by_expert(c), values, b, alpha, bias, row_scale) <= 1

    def verify(self, a, b, dtype="float32", *, prepare=False, alpha=1.0, bias=None, row_scale=None, **options):
        """Multiplies into a poisoned output. Each expert's rows keep the promised bound, and the others the poison."""
        terms = {"alpha": alpha, "bias": bias, "row_scale": row_scale}
        c = self.product(a, bs.prepare(b) if prepare else b, dtype, **terms, **options)
        self.check(c, a, b, **terms)
        assert c[~self.used].isnan().all()
        return c


def _rounded(value, radius, dtype):
    """The middle and the radius of what values within a radius round to."""
    low, high = ((value + side * radius).to(dtype).double() for side in (-1, 1))
    return (low + high) / 2, (high - low) / 2


@dataclass(frozen=True)
class Layer:
    target: object
    gate_up: bs.QTensor
    down: bs.QTensor
    activation: str = "swiglu"
    gate_up_bias: object = None
    down_bias: object = None
    limit: float | None = None

    @staticmethod
    def random(target, kind, experts, hidden, inner, layout="plain", **options):
        """With a scale and a bias for each row of each expert. Gates are about 4, so that limits matter."""
        rng = np.random.default_rng(0)

        def weights(n, k, gain):
            q = target.build(kind, *KINDS[kind].random(rng, experts, n, k), layout=layout)
            norm = float(decode(q).square().sum(-1).mean() ** 0.5) if experts * n * k != 0 else 1
            return replace(q, global_scale=target.floats(rng.uniform(0.5, 1.5, (experts, n)) * gain / norm))

        biases = {
            "gate_up_bias": target.floats(rng.normal(size=(experts, 2 * inner)), "bfloat16"),
            "down_bias": target.floats(rng.normal(size=(experts, hidden))),
        }
        return Layer(target, weights(2 * inner, hidden, 4), weights(hidden, inner, 0.25), **biases | options)

    def tokens(self, count, top_k, dtype="bfloat16", seed=0):
        """x, ids and weights. A token may name an expert twice."""
        rng, (experts, hidden, _) = np.random.default_rng(seed), self.down.shape
        ids = self.target.put(rng.integers(0, max(experts, 1), (count, top_k)))
        weights = self.target.floats(rng.uniform(0.1, 1, (count, top_k)))
        return self.target.floats(rng.normal(size=(count, hidden)), dtype), ids, weights

    def __call__(self, x, ids, weights, *, prepare=False, **options):
        matrices = [bs.prepare(q) if prepare else q for q in (self.gate_up, self.down)]
        if "out" not in options:
            options["out"] = torch.full_like(x, math.nan)
        terms = self.activation, self.gate_up_bias, self.down_bias, self.limit
        return bs.moe(x, *matrices, ids, weights, *terms, backend=self.target.backend, **options)

    def _activate(self, value, radius):
        oss = self.activation == "gpt_oss"
        limit = self.limit or (7 if oss else math.inf)
        (g, u), (dg, du) = ((v[:, ::2], v[:, 1::2]) if oss else v.chunk(2, 1) for v in (value, radius))
        g, u = g.clamp(max=limit), u.clamp(-limit, limit) + (1 if oss else 0)
        swish = g * torch.sigmoid((1.702 if oss else 1) * g)  # whose slope is at most 1.1
        return swish * u, 1.1 * dg * (u.abs() + du) + swish.abs() * (du + 2**-15 * u.abs()) + 1e-30

    def bounds(self, x, ids, weights, dtype):
        """The exact result with the documented roundings, and how far sums within their promise can move it."""
        matrices = decode(self.gate_up), decode(self.down)

        def product(value, radius, step, expert):
            w, bias = matrices[step][expert].T, (self.gate_up_bias, self.down_bias)[step]
            exact = value @ w + (0 if bias is None else bias[expert].double())
            slack = max(2**-14, len(w) * 2**-23) * (value.abs() + radius)
            return _rounded(exact, (radius + slack) @ w.abs() + 2**-21 * exact.abs(), x.dtype)

        total, spread = torch.zeros((2, *x.shape), dtype=torch.float64, device=x.device)
        for expert in set(ids.flatten().tolist()) & set(range(self.down.shape[0])):
            token, slot = torch.where(ids == expert)
            gated = _rounded(*self._activate(*product(x[token].double(), 0, 0, expert)), x.dtype)
            y, dy = product(*gated, 1, expert)
            weight = weights[token, slot, None].double()
            total.index_add_(0, token, weight * y)
            spread.index_add_(0, token, weight.abs() * (dy + (ids.shape[1] + 1) * 2**-24 * (y.abs() + dy)))
        return _rounded(total, spread, dtype)

    def check(self, y, x, ids, weights):
        expected, radius = self.bounds(x, ids, weights, y.dtype)
        assert ((y.double() - expected).abs() <= radius).all()

    def verify(self, x, ids, weights, **options):
        y = self(x, ids, weights, **options)
        self.check(y, x, ids, weights)
        return y
