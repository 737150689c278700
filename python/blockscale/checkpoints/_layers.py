"""Decides which tensors of an unquantized model to quantize, by their names and shapes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from blockscale._ignore import ignored
from blockscale.checkpoints._files import Checkpoint, Entry, refuse
from blockscale.checkpoints._schemes import FLOATS, MXFP4, Scheme

_KEPT_BY_NAME = {
    "output head": r"(lm_)?head(\.\w+)?|embed_out|predictions\.decoder|classifier|score|qa_outputs",
    "embedding": r"\w*emb(ed\w*)?(\.\d+)?|w[tp]e|shared|relative_attention_bias",
    "router": r"(shared_expert_)?gate(\.wg)?|router(\.\w+)?",
    "norm": r"\w*norm\w*",
}
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_FUSED_EXPERTS = ("gate_up_proj", "down_proj")


@dataclass
class Layer:
    entry: Entry
    kept: str | None = None
    """Why it stays as it is, if it does."""

    @property
    def module(self) -> str:
        return self.entry.name.removesuffix(".weight")

    @property
    def fused(self) -> bool:
        """Whether its one tensor holds many experts."""
        return len(self.entry.shape) == 3

    @property
    def owner(self) -> str:
        """The module that is kept or quantized as a whole: fused experts are two parameters of one."""
        return self.module.rpartition(".")[0] if self.module.endswith(_FUSED_EXPERTS) and self.fused else self.module


def find_layers(checkpoint: Checkpoint, scheme: Scheme, ignore: Sequence[str]) -> dict[str, Layer]:
    """The matrices and the fused experts, by their tensors' names."""
    layers = {name: Layer(entry) for name, entry in checkpoint.entries.items() if _is_layer(entry)}
    owners = {layer.module: layer.owner for layer in layers.values()}
    left = {owners[module] for module in ignored(owners, ignore)}
    for layer in layers.values():
        if layer.owner in left:
            layer.kept = "ignored"
        else:
            layer.kept = (_why_keep_experts if layer.fused else _why_keep_matrix)(layer, checkpoint, scheme)
    _keep_experts_together(layers.values())
    if has_gpt_oss_experts(checkpoint, layers):
        for layer in layers.values():
            if not (layer.fused or layer.kept):
                layer.kept = "not an expert of gpt-oss"
    if all(layer.kept for layer in layers.values()):
        raise refuse(checkpoint.folder, f"has no linear layer to quantize to {scheme.format}")
    return layers


def _is_layer(entry: Entry) -> bool:
    if len(entry.shape) == 3:
        return re.search(r"experts?\.|moe\.", entry.name) is not None
    return len(entry.shape) == 2 and entry.name.endswith(".weight")


def _keep_experts_together(layers: Iterable[Layer]) -> None:
    """Loaders fuse a layer's experts into one module, which is quantized as a whole or not at all."""
    sets = defaultdict(list)
    for layer in layers:
        if expert := re.match(r"(.*\bexperts)\.\d+\.", layer.module):
            sets[expert[1]].append(layer)
    for experts in sets.values():
        if any(layer.kept for layer in experts):
            for layer in experts:
                layer.kept = layer.kept or "fused with a kept layer"


def _misfit(entry: Entry, k: int, scheme: Scheme) -> str | None:
    if entry.dtype not in FLOATS:
        return f"of type {entry.dtype}"
    if 0 in entry.shape:
        return "empty"
    return f"K is not a multiple of {scheme.k_multiple}" if k % scheme.k_multiple else None


def _why_keep_matrix(layer: Layer, checkpoint: Checkpoint, scheme: Scheme) -> str | None:
    module, entry = layer.module, layer.entry
    for reason, pattern in _KEPT_BY_NAME.items():
        if re.search(rf"(^|\.)({pattern})$", module):
            return reason
    if module in ("output", "proj_out"):  # inside a layer, these names are ordinary
        return "output head"
    bias = checkpoint.entries.get(f"{module}.bias")
    is_conv1d = checkpoint.config.get("model_type") in _CONV1D_MODELS and re.search(r"\.(c_\w+|q_attn)$", module)
    if is_conv1d or (bias and bias.shape != entry.shape[:1]):
        raise entry.refuse("is stored as [K, N], like GPT-2's Conv1D; quantized checkpoints hold only [N, K] layers")
    return _misfit(entry, entry.shape[1], scheme)


def has_gpt_oss_experts(checkpoint: Checkpoint, layers: dict[str, Layer]) -> bool:
    """Whether any are to be quantized, which decides the whole checkpoint's layout."""
    return _is_gpt_oss(checkpoint) and any(layer.fused and not layer.kept for layer in layers.values())


def _is_gpt_oss(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") == "gpt_oss"


def _why_keep_experts(layer: Layer, checkpoint: Checkpoint, scheme: Scheme) -> str | None:
    entry = layer.entry
    parent, _, leaf = entry.name.rpartition(".")
    gate_up, down = (checkpoint.entries.get(f"{parent}.{name}") for name in _FUSED_EXPERTS)
    if leaf in _FUSED_EXPERTS and gate_up and down and len(down.shape) == 3:
        experts, rows, columns = down.shape
        if _is_gpt_oss(checkpoint):
            if scheme is not MXFP4:
                raise entry.refuse("holds gpt-oss experts, which have a layout only in mxfp4; use that, or ignore them")
            known = gate_up.shape == (experts, columns, 2 * rows)
        else:
            known = gate_up.shape == (experts, 2 * columns, rows) and f"{entry.name}_bias" not in checkpoint.entries
        if known:
            return _misfit(entry, rows, scheme) or _misfit(entry, columns, scheme)
    expected = "gate_up_proj [E, 2I, H] and down_proj [E, H, I] with no bias, or gpt-oss's"
    raise entry.refuse(f"holds fused experts as {list(entry.shape)}; expected {expected}. Ignore them to do the rest")


def split_experts(layer: Layer, weights: torch.Tensor) -> Iterator[dict[str, torch.Tensor]]:
    """Each of the fused experts, as the linear layers that checkpoints hold and that loaders fuse again."""
    parent, _, leaf = layer.module.rpartition(".")
    names = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
    for number, expert in enumerate(weights):
        yield {f"{parent}.{number}.{name}": part for name, part in zip(names, expert.chunk(len(names)), strict=True)}
