"""Quantizes a model in place."""

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from blockscale._qtensor import QTensor, tag_of
from blockscale._quant import Quant
from blockscale._quantize import quantize
from blockscale._shards import k_multiple
from blockscale.nn._experts import Experts
from blockscale.nn._layers import dense_experts, linear_weight
from blockscale.nn._linear import Linear


def quantize_model(
    model: torch.nn.Module,
    format: str,
    ignore: Sequence[str] = ("lm_head",),
    quantize_a: str | Quant | None = None,
    **options: Any,
) -> list[str]:
    """Replaces a model's linear layers and experts with quantized ones, one at a time, and returns their names.

    It knows `torch.nn.Linear`, and transformers' `Conv1D` and experts of Qwen3-MoE and gpt-oss. A layer stays as it is
    if the format cannot hold its K, or if another module shares its weight, as tied embeddings do.

    Args:
        model: On the CPU or a GPU.
        format: That of the weights.
        ignore: Names or shell patterns of modules to leave, with all that is inside them.
        quantize_a: For each `Linear`.
        options: For `quantize`: `global_scale`, `rule` or `block`.
    """
    tag_of(format, "plain")
    if isinstance(ignore, str):
        raise TypeError(f"ignore is {ignore!r}; expected a list of patterns")
    if _is_layer(model):
        raise TypeError(f"model is a lone {type(model).__name__}; expected a module that has the layers to replace")
    owners = Counter(id(part) for module in model.modules() for part in module.parameters(recurse=False))
    replaced: list[str] = []
    for names in _names_of_each_layer(model):
        module = model.get_submodule(names[0])
        is_ignored = any(fnmatchcase(f"{name}.", f"{pattern}.*") for name in names for pattern in ignore)
        if is_ignored or any(owners[id(part)] > 1 for part in module.parameters(recurse=False)):
            continue
        layer = _quantized(module, format, quantize_a, options)
        if layer is not None:
            for name in names:
                model.set_submodule(name, layer.train(module.training))
            replaced += names
    return replaced


def _is_layer(module: torch.nn.Module) -> bool:
    return linear_weight(module) is not None or dense_experts(module) is not None


def _names_of_each_layer(model: torch.nn.Module) -> list[list[str]]:
    """Names, and not modules, so that each old layer is freed as soon as it is replaced."""
    names: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if _is_layer(module):
            names.setdefault(id(module), []).append(name)
    return list(names.values())


def _quantized(
    module: Any, format: str, quantize_a: str | Quant | None, options: dict[str, Any]
) -> Linear | Experts | None:
    def fit(*weights: torch.Tensor) -> bool:
        return all(weight.shape[-1] % k_multiple(format) == 0 for weight in weights)

    def quantized(weight: torch.Tensor) -> QTensor:
        return quantize(weight.detach().contiguous(), format, **options)

    if (weight := linear_weight(module)) is not None and fit(weight):
        return Linear(quantized(weight), module.bias, quantize_a)
    if (dense := dense_experts(module)) is not None and fit(dense.gate_up, dense.down):
        biases = dense.gate_up_bias, dense.down_bias
        return Experts(quantized(dense.gate_up), quantized(dense.down), dense.activation, *biases, dense.limit)
    return None
