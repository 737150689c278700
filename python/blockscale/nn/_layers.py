"""The layers of PyTorch and transformers that have a quantized counterpart."""

from dataclasses import dataclass
from typing import Any

import torch


def _class_in_transformers(module: torch.nn.Module) -> str | None:
    """By name, since transformers need not be installed. A subclass does not count: it may compute otherwise."""
    return type(module).__name__ if type(module).__module__.startswith("transformers.") else None


def linear_weight(module: torch.nn.Module) -> torch.Tensor | None:
    """The weight as `[N, K]`, if `module` is a linear layer."""
    if type(module) is torch.nn.Linear:
        return module.weight
    return module.get_parameter("weight").T if _class_in_transformers(module) == "Conv1D" else None


@dataclass(frozen=True)
class DenseExperts:
    """What a module of transformers holds, with weights as `[E, N, K]`."""

    gate_up: torch.Tensor
    down: torch.Tensor
    activation: str = "swiglu"
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    limit: float | None = None


def dense_experts(module: Any) -> DenseExperts | None:
    """Its weights and activation, if `module` is a set of experts that `moe` can compute."""
    name = _class_in_transformers(module)
    if name is not None and _is_plain_swiglu(module):
        return DenseExperts(module.gate_up_proj, module.down_proj)
    if name == "GptOssExperts" and module.alpha == 1.702:
        biases = module.gate_up_proj_bias, module.down_proj_bias
        return DenseExperts(module.gate_up_proj.mT, module.down_proj.mT, "gpt_oss", *biases, module.limit)
    return None


def _is_plain_swiglu(module: Any) -> bool:
    """transformers runs the experts of all its models through common code, and these are what that code looks at."""
    return (
        getattr(getattr(module, "_apply_gate", None), "__name__", None) == "_default_apply_gate"
        and {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation")
        and not module.is_transposed
        and getattr(module, "is_concatenated", True)
        and not getattr(module, "has_post_expert_norm", False)
    )
