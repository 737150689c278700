"""`blockscale bench moe-layer`"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import blockscale as bs
from blockscale._arrays import Array, empty, namespace
from blockscale._reference import decode, widen
from blockscale.cli.buffers import batch_of, stored_bytes
from blockscale.cli.comparison import Comparison, Entrant, Setting, Tables, compare
from blockscale.cli.measurement import H100_BYTES_PER_US
from blockscale.cli.output import with_progress
from blockscale.cli.places import Random, beside

LEGEND = (
    "bf16: the layer in PyTorch, on _grouped_mm and weights expanded beforehand. "
    "floor: the chosen experts' weights at an H100's 3.05 TB/s."
)
TOKENS = (1, 32, 2048)
ROUTINGS = 4
TOLERANCE = 0.02
"""Of each token's norm. The peer rounds to BF16 about ten times, by up to 2^-8 each."""
GPT_OSS_LIMIT, GPT_OSS_SHARPNESS = 7.0, 1.702


@dataclass(frozen=True)
class Model:
    name: str
    format: str
    activation: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int


MODELS = (
    Model("gpt-oss-120b", "mxfp4", "gpt_oss", 128, 4, 2880, 2880),
    Model("Qwen3-30B-A3B", "nvfp4", "swiglu", 128, 8, 2048, 768),
)


class Layer:
    """A model's experts, with random codes. gpt-oss has biases, and NVFP4 a global scale for each expert."""

    def __init__(self, model: Model, random: Random, layout: str) -> None:
        def weights(n: int, k: int) -> bs.QTensor:
            q = random.operand(model.format, n, k, layout, batches=(model.experts,))
            return replace(q, global_scale=abs(random.normal(model.experts, 1)) + 1) if q.format == "nvfp4" else q

        self.model, self.is_gpt_oss = model, model.activation == "gpt_oss"
        self.weights = weights(2 * model.intermediate, model.hidden), weights(model.hidden, model.intermediate)
        self.biases = [random.normal(*q.shape[:2], dtype="bfloat16") if self.is_gpt_oss else None for q in self.weights]

    def exact(self, x: Array, ids: Array, shares: Array) -> Array:
        """The outputs in FP64, for each routing. `ids` is on the host."""
        x, shares = widen(x, x), widen(shares, x)
        total = widen(np.zeros((len(ids), 1, 1)), x) * x
        for expert in np.unique(ids).tolist():
            routing, token, slot = (beside(x, index, "int64") for index in np.nonzero(ids == expert))
            y = self._exact_product(self._exact_activation(self._exact_product(x[token], 0, expert)), 1, expert)
            total[routing, token] += y * shares[routing, token, slot][:, None]
        return total

    def _exact_product(self, x: Array, step: int, expert: int) -> Array:
        y, bias = x @ decode(batch_of(self.weights[step], expert)).T, self.biases[step]
        return y if bias is None else y + widen(bias[expert], y)

    def _exact_activation(self, h: Array) -> Array:
        exp, half = namespace(h).exp, self.model.intermediate
        if not self.is_gpt_oss:
            return h[:, :half] / (1 + exp(-h[:, :half])) * h[:, half:]
        gate, up = h[:, 0::2].clip(max=GPT_OSS_LIMIT), h[:, 1::2].clip(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
        return gate / (1 + exp(-GPT_OSS_SHARPNESS * gate)) * (up + 1)


class TorchLayer:
    """The same experts in BF16."""

    def __init__(self, layer: Layer) -> None:
        import torch

        self.is_gpt_oss = layer.is_gpt_oss
        self.weights = [_tensor(bs.dequantize(q, "bfloat16")).mT for q in layer.weights]
        self.biases = [None if bias is None else _tensor(bias) for bias in layer.biases]
        self.every_expert = torch.arange(layer.model.experts, dtype=torch.int32, device=self.weights[0].device)

    def __call__(self, x: Array, ids: Array, shares: Array, out: Array) -> None:
        import torch

        def product(rows: Array, step: int) -> Array:
            y, bias = torch._grouped_mm(rows, self.weights[step], ends), self.biases[step]
            return y if bias is None else y.add_(bias.index_select(0, experts))

        experts, order = ids.flatten().sort()
        ends = torch.searchsorted(experts, self.every_expert, right=True, out_int32=True)
        h = product(x.index_select(0, order // ids.shape[1]), 0)
        if self.is_gpt_oss:
            gate, up = h[:, 0::2].clamp(max=GPT_OSS_LIMIT), h[:, 1::2].clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
            h = gate * torch.sigmoid(GPT_OSS_SHARPNESS * gate) * (up + 1)
        else:
            gate, up = h.chunk(2, dim=1)
            h = torch.nn.functional.silu(gate) * up
        y = product(h, 1)
        by_token = torch.empty_like(y).index_copy_(0, order, y).view(*ids.shape, -1)
        torch.bmm(shares.bfloat16()[:, None], by_token, out=out[:, None])


def tables(setting: Setting) -> Tables:
    for full in MODELS:
        hidden, intermediate = setting.shrink(full.hidden, 32), setting.shrink(full.intermediate, 32)
        model = replace(full, hidden=hidden, intermediate=intermediate)
        sizes = f"top {model.top_k} of {model.experts}, hidden {hidden}, intermediate {intermediate}"
        yield f"{model.name}, {model.format}, {sizes}", _rows(model, setting)


def _rows(model: Model, setting: Setting) -> list[Comparison]:
    random = Random(setting.device)
    layer = Layer(model, random, setting.layout)
    gate_up, down = map(setting.weights, layer.weights)
    peer = TorchLayer(layer) if setting.with_bf16 and find_spec("torch") else None

    def ours(x: Array, ids: Array, shares: Array, out: Array) -> None:
        bs.moe(x, gate_up, down, ids, shares, model.activation, *layer.biases, out=out, backend=setting.backend)

    def row(tokens: int) -> Comparison:
        x = random.normal(tokens, model.hidden, dtype="bfloat16")
        x *= 2.0 ** -round(math.log2(model.hidden) / 2)  # so that the gates are near 1, and few are clamped
        ids, shares = _routings(model, tokens)
        inputs = x, beside(x, ids, "int32"), beside(x, shares, "float32")
        exact = layer.exact(x, ids, inputs[2])
        entrants = {"blockscale": _entrant(ours, *inputs, exact)}
        if peer is not None:
            entrants["bf16"] = _entrant(peer, *map(_tensor, (*inputs, exact)))
        result = compare(f"{tokens} tokens" if tokens > 1 else "1 token", entrants, setting)
        if setting.on_gpu:
            chosen = float(np.mean([len(np.unique(routing)) for routing in ids])) / model.experts
            result.microseconds["floor"] = chosen * stored_bytes(layer.weights) / H100_BYTES_PER_US
        return result

    return [row(setting.shrink(tokens)) for tokens in with_progress(model.name, TOKENS)]


def _routings(model: Model, tokens: int) -> tuple[Array, Array]:
    """The experts and their shares, `[routings, tokens, top_k]`. Calls rotate over the routings.

    One token's routings take all the experts in turn, which keeps L2 cold. More tokens read more than it holds.
    """
    generator = np.random.default_rng(tokens)
    if tokens == 1:
        ids = generator.permutation(model.experts).reshape(-1, 1, model.top_k)
    else:
        ids = generator.random((ROUTINGS, tokens, model.experts)).argsort()[..., : model.top_k].copy()
    shares = generator.uniform(1, 2, ids.shape)
    return ids, shares / shares.sum(-1, keepdims=True)


def _entrant(call: Callable[..., None], x: Array, ids: Array, shares: Array, exact: Array) -> Entrant:
    outputs = empty(x, exact.shape, "bfloat16")

    def error() -> float:
        worst = float((((widen(outputs, x) - exact) ** 2).sum(-1) / (exact**2).sum(-1)).max()) ** 0.5
        return math.inf if math.isnan(worst) else worst / TOLERANCE

    return Entrant([partial(call, x, *routing) for routing in zip(ids, shares, outputs, strict=True)], [outputs], error)


def _tensor(array: Array) -> Any:
    """As PyTorch's, without a copy."""
    import torch

    if isinstance(array, np.ndarray) and array.dtype.name == "bfloat16":
        return torch.as_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.as_tensor(array)
