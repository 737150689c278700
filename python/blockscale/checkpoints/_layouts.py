"""The tensors and the settings that other tools expect: compressed-tensors', Quark's for MXFP6, and gpt-oss's."""

from typing import Any

import torch

from blockscale._qtensor import QTensor
from blockscale.checkpoints._schemes import Scheme

_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_COMPRESSED: dict[str, tuple[str, dict[str, Any]]] = {
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    ),
    "mxfp4": ("mxfp4-pack-quantized", _MX),
    "mxfp8": ("mxfp8-quantized", _MX),
    "fp8": ("float-quantized", {"strategy": "tensor"}),
    "fp8_block": ("float-quantized", {"strategy": "block", "block_structure": [128, 128]}),
}


def linear_tensors(module: str, q: QTensor, divisor: torch.Tensor | None) -> dict[str, Any]:
    """`divisor` is the one that an NVFP4 weight was quantized with."""
    parts: dict[str, Any]
    if q.format == "nvfp4":
        scales = torch.as_tensor(q.scales).view(torch.float8_e4m3fn)
        parts = {"weight_packed": q.data, "weight_scale": scales, "weight_global_scale": divisor}
    elif q.format == "mxfp4":
        parts = {"weight_packed": q.data, "weight_scale": q.scales}
    elif q.format.startswith("mxfp6"):
        parts = {"weight": q.data, "weight_scale": q.scales}
    else:
        scales = torch.as_tensor(q.global_scale).reshape(1) if q.scales is None else q.scales
        parts = {"weight": q.data.view(torch.float8_e4m3fn), "weight_scale": scales}
    return {f"{module}.{name}": part for name, part in parts.items()}


def linear_settings(scheme: Scheme, kept: list[str]) -> dict[str, Any]:
    """Activations stay in 16 bits, since nothing here calibrates them."""
    if scheme.bits == 6:
        return _quark_settings(scheme, kept)
    format, grouping = _COMPRESSED[scheme.format]
    weights = {"num_bits": scheme.bits, "type": "float", "symmetric": True, "dynamic": False, **grouping}
    group = {"targets": ["Linear"], "format": format, "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": kept,
    }


def _quark_settings(scheme: Scheme, kept: list[str]) -> dict[str, Any]:
    weight = {
        "dtype": scheme.format.removeprefix("mx"),
        "is_dynamic": False,
        "qscheme": "per_group",
        "ch_axis": -1,
        "group_size": 32,
        "symmetric": None,
        "round_method": "half_even",
        "scale_type": "float",
        "scale_format": "e8m0",
        "scale_calculation_mode": "ceil",
        "observer_cls": "PerBlockMXObserver",
    }
    layer = {"weight": weight, "bias": None, "input_tensors": None, "output_tensors": None, "target_device": None}
    return {
        "quant_method": "quark",
        "quant_mode": "eager_mode",
        "global_quant_config": layer,
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": kept,
        "export": {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"},
    }


def gpt_oss_tensors(module: str, experts: list[QTensor]) -> dict[str, torch.Tensor]:
    return {
        f"{module}_blocks": torch.stack([q.data.unflatten(-1, (-1, 16)) for q in experts]),
        f"{module}_scales": torch.stack([torch.as_tensor(q.scales) for q in experts]),
    }


def gpt_oss_settings(kept: list[str]) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": kept}
