"""Opens a quantized checkpoint as a model of transformers."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from blockscale._qtensor import QTensor
from blockscale._quant import Quant, as_quant
from blockscale._shards import concatenate, stack
from blockscale._text import printable
from blockscale.nn._experts import Experts
from blockscale.nn._layers import DenseExperts, dense_experts, linear_weight
from blockscale.nn._linear import Linear, takes_input_scale

_NOT_NEEDED = (r"\.input_scale$", r"\.[kv]_scale$", r"\.rotary_emb\.inv_freq$")
"""Scales for activations and caches that stay unquantized, and a buffer that old checkpoints have."""


def from_pretrained(
    path: str | os.PathLike[str],
    device: torch.device | str = "cpu",
    dtype: torch.dtype | str | None = None,
    quantize_a: str | Quant | None = None,
    **options: Any,
) -> Any:
    """Returns a causal language model of transformers, in eval mode. Quantized weights are never widened.

    A layer is quantized if its tensors are, whatever the checkpoint's ignore list says.

    Args:
        path: A folder, or the name of a model on the Hugging Face Hub.
        device: Where the model goes.
        dtype: That of the activations and of the tensors that are not quantized. By default the checkpoint's.
            A GPU needs bfloat16 or float16.
        quantize_a: For each `Linear`. One whose weight has that format uses its `input_scale`, if it has one.
        options: For `AutoModelForCausalLM.from_config`, such as `attn_implementation`.
    """
    from blockscale.checkpoints import locate, read  # the other modules do without its packages

    folder = locate(path)
    if not (folder / "config.json").is_file():
        raise ValueError(f"path is {folder}; expected a folder that has a config.json")
    model = _empty_model(folder, device, dtype, options)
    checkpoint = _Checkpoint(folder, dict(read(folder, device=device)), model)
    activations = None if quantize_a is None else as_quant("quantize_a", quantize_a)
    for name, module in list(model.named_modules()):
        if (weight := linear_weight(module)) is not None and checkpoint.is_quantized(name):
            model.set_submodule(name, _linear(checkpoint, name, weight, module.bias, activations))
        elif (dense := dense_experts(module)) is not None and (experts := _experts(checkpoint, name, dense)):
            model.set_submodule(name, experts)
    _fill_the_rest(model, checkpoint)
    return model.eval()


def _empty_model(folder: Path, device: torch.device | str, dtype: Any, options: dict[str, Any]) -> Any:
    """On the meta device, but for the buffers that no checkpoint has, such as rotary frequencies."""
    try:
        import transformers
    except ImportError as error:
        raise ImportError("from_pretrained needs transformers: install blockscale[transformers]") from error
    auto: Any = transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model = auto.from_config(config, dtype=dtype or config.dtype, **options)
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in stored:
            _assign(model, name, torch.zeros_like(buffer, device=device))
    model.initialize_weights()
    if (folder / transformers.utils.GENERATION_CONFIG_NAME).exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _assign(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


class _Checkpoint:
    """The tensors that the model has not yet taken, by the model's names."""

    def __init__(self, folder: Path, tensors: dict[str, Any], model: Any) -> None:
        self.folder, self.tensors = folder, tensors
        prefix = f"{model.base_model_prefix}."
        if model.base_model is not model and not any(name.startswith(prefix) for name in self.tensors):
            self.tensors = {prefix + name: tensor for name, tensor in self.tensors.items()}  # saved without its head

    def error(self, text: str) -> ValueError:
        return ValueError(printable(f"{self.folder}: {text}"))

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


def _linear(
    checkpoint: _Checkpoint, name: str, like: torch.Tensor, bias: torch.Tensor | None, quantize_a: Quant | None
) -> Linear:
    weight = checkpoint.take(name, like.shape)
    suits = quantize_a is not None and quantize_a.format == weight.format and takes_input_scale(quantize_a)
    scale = checkpoint.tensors.get(f"{name}.input_scale") if suits else None
    return Linear(weight, checkpoint.take_like(f"{name}.bias", bias), quantize_a, scale)


def _experts(checkpoint: _Checkpoint, name: str, like: DenseExperts) -> Experts | None:
    """None if they are not quantized."""
    gate_up, down = f"{name}.gate_up_proj", f"{name}.down_proj"
    if like.activation == "swiglu" and gate_up not in checkpoint.tensors:
        checkpoint.tensors[gate_up] = _fused(checkpoint, name, ("gate_proj", "up_proj"), like.gate_up.shape)
        checkpoint.tensors[down] = _fused(checkpoint, name, ("down_proj",), like.down.shape)
    if not checkpoint.is_quantized(gate_up) and not checkpoint.is_quantized(down):
        return None
    if not checkpoint.is_quantized(gate_up) or not checkpoint.is_quantized(down):
        raise checkpoint.error(f"{name} has only one of gate_up_proj and down_proj quantized; expected both or neither")
    return Experts(
        checkpoint.take(gate_up, like.gate_up.shape),
        checkpoint.take(down, like.down.shape),
        like.activation,
        checkpoint.take_like(f"{gate_up}_bias", like.gate_up_bias),
        checkpoint.take_like(f"{down}_bias", like.down_bias),
        like.limit,
    )


def _fused(checkpoint: _Checkpoint, name: str, shards: Sequence[str], shape: Sequence[int]) -> Any:
    """Checkpoints have a module for each shard of each expert, where transformers has one tensor."""
    count, rows, k = shape
    modules = [[f"{name}.{expert}.{shard}" for shard in shards] for expert in range(count)]
    experts = [
        [checkpoint.take(m if checkpoint.is_quantized(m) else f"{m}.weight", (rows // len(shards), k)) for m in expert]
        for expert in modules
    ]
    formats = {getattr(shard, "format", "unquantized") for expert in experts for shard in expert}
    if len(formats) > 1:
        raise checkpoint.error(f"{name} has {' and '.join(shards)} in {sorted(formats)}; expected one format")
    if formats == {"unquantized"}:
        return torch.stack([torch.cat(expert) for expert in experts])
    return stack([concatenate(expert) if len(expert) > 1 else expert[0] for expert in experts])


def _fill_the_rest(model: Any, checkpoint: _Checkpoint) -> None:
    if stray := next(filter(checkpoint.is_quantized, checkpoint.tensors), None):
        raise checkpoint.error(f"{stray} is quantized; expected only linear layers and known experts to be")
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    empty = {name: tensor for name, tensor in tensors if tensor.is_meta}
    tied: dict[int, torch.Tensor] = {}
    for name in sorted(empty, key=lambda name: name not in checkpoint.tensors):
        like = empty[name]
        if name in checkpoint.tensors or id(like) not in tied:
            tensor = checkpoint.take_like(name, like)
            is_parameter = isinstance(like, torch.nn.Parameter)
            tied[id(like)] = torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
        _assign(model, name, tied[id(like)])
    not_needed = re.compile("|".join([*_NOT_NEEDED, *(model._keys_to_ignore_on_load_unexpected or ())]))
    unexpected = [name for name in checkpoint.tensors if not not_needed.search(name)]
    if unexpected:
        count = len(unexpected)
        raise checkpoint.error(f"{type(model).__name__} has no place for {count} of its tensors: {unexpected[:5]}")
