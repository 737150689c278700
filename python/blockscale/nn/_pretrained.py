"""Opens a quantized checkpoint as a model of transformers."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from blockscale._quant import Quant, as_quant
from blockscale.nn._experts import Experts
from blockscale.nn._layers import DenseExperts, dense_experts, linear_weight
from blockscale.nn._linear import Linear, takes_input_scale
from blockscale.nn._saving import guard_saving
from blockscale.nn._stored import Stored

_NOT_NEEDED = (r"\.input_scale$", r"\.([qkv]|kv|output)_scale$", r"\.rotary_emb\.inv_freq$")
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
            A GPU needs bfloat16 or float16, unless `quantize_a` is set and the model has no experts.
        quantize_a: For each `Linear`. With nvfp4 or fp8, one whose weight has that format uses any `input_scale`.
        options: For `AutoModelForCausalLM.from_config`, such as `attn_implementation`.
    """
    from blockscale.checkpoints import locate, read  # the other modules do without its packages

    activations = None if quantize_a is None else as_quant("quantize_a", quantize_a)
    folder = locate(path)
    if not (folder / "config.json").is_file():
        raise ValueError(f"path is {folder}; expected a folder that has a config.json")
    model = _empty_model(folder, device, dtype, options)
    checkpoint = Stored(folder, dict(read(folder, device=device)), model)
    for name, module in list(model.named_modules()):
        if (weight := linear_weight(module)) is not None and checkpoint.is_quantized(name):
            model.set_submodule(name, _linear(checkpoint, name, weight, module.bias, activations))
        elif (dense := dense_experts(module)) is not None and (experts := _experts(checkpoint, name, dense)):
            model.set_submodule(name, experts)
    _fill_the_rest(model, checkpoint)
    guard_saving(model)
    return model.eval()


def _empty_model(folder: Path, device: torch.device | str, dtype: Any, options: dict[str, Any]) -> Any:
    """On the meta device, but for the buffers that no checkpoint has, such as rotary frequencies."""
    try:
        import transformers
    except ImportError as error:
        raise ImportError("from_pretrained needs transformers: install blockscale[transformers]") from error
    auto: Any = transformers.AutoModelForCausalLM
    options = {"trust_remote_code": False, **options}  # or else transformers would ask on the terminal
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=options["trust_remote_code"])
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model = auto.from_config(config, dtype=config.dtype if dtype in (None, "auto") else dtype, **options)
    stored = model.state_dict(keep_vars=True)
    for pattern, precise in model._get_dtype_plan(model.dtype).items():  # some routers and norms stay in FP32
        for name in filter(re.compile(pattern.replace("*", ".*")).search, stored):
            stored[name].data = stored[name].to(precise)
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


def _linear(
    checkpoint: Stored, name: str, like: torch.Tensor, bias: torch.Tensor | None, quantize_a: Quant | None
) -> Linear:
    weight = checkpoint.take(name, like.shape)
    suits = quantize_a is not None and quantize_a.format == weight.format and takes_input_scale(quantize_a)
    scale = checkpoint.tensors.get(f"{name}.input_scale") if suits else None
    return Linear(weight, checkpoint.take_like(f"{name}.bias", bias), quantize_a, scale)


def _experts(checkpoint: Stored, name: str, like: DenseExperts) -> Experts | None:
    """None if they are not quantized."""
    gate_up, down = f"{name}.gate_up_proj", f"{name}.down_proj"
    if like.activation == "swiglu" and gate_up not in checkpoint.tensors:
        checkpoint.fuse_experts(name, like.gate_up.shape, like.down.shape)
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


def _fill_the_rest(model: Any, checkpoint: Stored) -> None:
    not_needed = re.compile("|".join([*_NOT_NEEDED, *(model._keys_to_ignore_on_load_unexpected or ())]))
    for name in filter(checkpoint.is_quantized, checkpoint.tensors):
        if not not_needed.search(name):
            raise checkpoint.error(f"{name} is quantized; expected only linear layers and known experts to be")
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
    unexpected = [name for name in checkpoint.tensors if not not_needed.search(name)]
    if unexpected:
        count = len(unexpected)
        raise checkpoint.error(f"{type(model).__name__} has no place for {count} of its tensors: {unexpected[:5]}")
