"""Quantizes a model in place."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from blockscale._ignore import HEAD, ignored
from blockscale._qtensor import QTensor, tag_of
from blockscale._quant import Quant, as_quant, export_quant
from blockscale._quantize import quantize
from blockscale._shards import k_multiple
from blockscale.nn._experts import Experts
from blockscale.nn._layers import dense_experts, linear_weight
from blockscale.nn._linear import Linear
from blockscale.nn._saving import guard_saving


def quantize_model(
    model: torch.nn.Module,
    format: str,
    ignore: Sequence[str] = (HEAD,),
    quantize_a: str | Quant | None = None,
    **options: Any,
) -> list[str]:
    """Replaces a model's linear layers and experts with quantized ones, one at a time, and returns their names.

    It knows `torch.nn.Linear`, and transformers' `Conv1D` and SwiGLU or gpt-oss experts. A layer stays as it is
    if a format cannot hold its K, or if another module shares its weight, as tied embeddings do.

    Args:
        model: On the CPU or a GPU.
        format: That of the weights.
        ignore: Names or shell patterns of modules to leave, with all that is inside them. Each must match one.
        quantize_a: For each `Linear`.
        options: For `quantize`: `global_scale`, `rule` or `block`.
    """
    tag_of(format, "plain")
    activations = None if quantize_a is None else as_quant("quantize_a", quantize_a)
    if activations is not None:
        export_quant(activations)  # which checks it, before any experts are replaced
    if _is_layer(model):
        raise TypeError(f"model is a lone {type(model).__name__}; expected a module that has the layers to replace")
    left = ignored([name for name, _ in model.named_modules(remove_duplicate=False)], ignore)
    owners = Counter(id(part) for module in model.modules() for part in module.parameters(recurse=False))
    replaced: list[str] = []
    for names in _names_of_each_layer(model):
        module = model.get_submodule(names[0])
        if left.intersection(names) or any(owners[id(part)] > 1 for part in module.parameters(recurse=False)):
            continue
        layer = _quantized(module, format, activations, options)
        if layer is not None:
            for name in names:
                model.set_submodule(name, layer.train(module.training))
            replaced += names
    guard_saving(model)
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


def _quantized(module: Any, format: str, quantize_a: Quant | None, options: dict[str, Any]) -> Linear | Experts | None:
    def fits(weight: torch.Tensor, format: str) -> bool:
        return weight.shape[-1] % k_multiple(format) == 0

    def quantized(weight: torch.Tensor) -> QTensor:
        return quantize(weight.detach().contiguous(), format, **options)

    weight = linear_weight(module)
    if weight is not None and fits(weight, format) and (quantize_a is None or fits(weight, quantize_a.format)):
        return Linear(quantized(weight), module.bias, quantize_a)
    if (dense := dense_experts(module)) is not None and fits(dense.gate_up, format) and fits(dense.down, format):
        biases = dense.gate_up_bias, dense.down_bias
        return Experts(quantized(dense.gate_up), quantized(dense.down), dense.activation, *biases, dense.limit)
    return None
