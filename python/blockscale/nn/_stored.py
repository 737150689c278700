"""A checkpoint's tensors, under the names that a model of transformers has for them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from blockscale._qtensor import QTensor
from blockscale._shards import concatenate, stack
from blockscale._text import printable


class Stored:
    """The tensors that the model has not yet taken."""

    def __init__(self, folder: Path, tensors: dict[str, Any], model: Any) -> None:
        self._folder = folder
        self.tensors = self._renamed(tensors, model)
        prefix = f"{model.base_model_prefix}."
        if model.base_model is not model and not any(name.startswith(prefix) for name in self.tensors):
            self.tensors = {prefix + name: tensor for name, tensor in self.tensors.items()}  # saved without its head

    def error(self, text: str) -> ValueError:
        return ValueError(printable(f"{self._folder}: {text}"))

    def is_quantized(self, name: str) -> bool:
        return isinstance(self.tensors.get(name), QTensor)

    def take(self, name: str, shape: Sequence[int]) -> Any:
        if name not in self.tensors:
            raise self.error(f"{name} is missing; expected a tensor of shape {tuple(shape)}")
        tensor = self.tensors.pop(name)
        if tuple(tensor.shape) != tuple(shape):
            raise self.error(f"{name} has shape {tuple(tensor.shape)}; expected {tuple(shape)}, by the configuration")
        return tensor

    def take_like(self, name: str, like: torch.Tensor | None) -> Any:
        return None if like is None else self.take(name, like.shape).to(like.dtype)

    def fuse_experts(self, name: str, gate_up_shape: Sequence[int], down_shape: Sequence[int]) -> None:
        """Checkpoints have a module for each shard of each expert, where transformers has two tensors for all."""
        is_numbered = any(f"{name}.0.w1{ending}" in self.tensors for ending in ("", ".weight"))
        *gate_up, down = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
        self.tensors[f"{name}.gate_up_proj"] = self._fused(name, gate_up, gate_up_shape)
        self.tensors[f"{name}.down_proj"] = self._fused(name, [down], down_shape)

    def _fused(self, name: str, shards: Sequence[str], shape: Sequence[int]) -> Any:
        count, rows, k = shape

        def take(module: str) -> Any:
            return self.take(module if self.is_quantized(module) else f"{module}.weight", (rows // len(shards), k))

        experts = [[take(f"{name}.{expert}.{shard}") for shard in shards] for expert in range(count)]
        formats = {getattr(shard, "format", "unquantized") for expert in experts for shard in expert}
        if len(formats) > 1:
            raise self.error(f"{name} has {' and '.join(shards)} in {sorted(formats)}; expected one format")
        if formats == {"unquantized"}:
            return torch.stack([torch.cat(expert) for expert in experts])
        return stack([concatenate(expert) if len(expert) > 1 else expert[0] for expert in experts])

    def _renamed(self, tensors: dict[str, Any], model: Any) -> dict[str, Any]:
        """By transformers' own rules. Those that also reorder values are refused: the shapes might not show it."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules, own = get_model_conversion_mapping(model), model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        joins = loading.MergeModulelist, loading.Concatenate
        reorderings = [rule for rule in converters if not all(isinstance(step, joins) for step in rule.operations)]
        renamed = {}
        for name in sorted(tensors, key=loading.dot_natural_key):  # some rules count on this order
            module = name.removesuffix(".input_scale")
            is_linear = isinstance(tensors.get(module), QTensor) and len(tensors[module].shape) == 2
            key = f"{module}.weight" if is_linear else name
            new, reordered = loading.rename_source_key(key, renamings, reorderings)
            if new not in own and key in own:
                new = key
            elif reordered and new in own:
                raise self.error(f"{name} is reordered by transformers as it loads; expected one that is used as it is")
            renamed[new.removesuffix(".weight") + name.removeprefix(module) if is_linear else new] = tensors[name]
        return renamed
