"""Which schemes a checkpoint's settings allow. Its tensors then choose among them: ignore lists are never read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from blockscale.checkpoints._files import CONFIG, Checkpoint, read_json, refuse
from blockscale.checkpoints._schemes import (
    FP8,
    FP8_BLOCK,
    FP8_ROW_BLOCK,
    MXFP4,
    MXFP6_E2M3,
    MXFP6_E3M2,
    MXFP8,
    NVFP4,
    SELF_EVIDENT,
    Scheme,
)

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    schemes: tuple[Scheme, ...]
    by_pattern: dict[str, tuple[Scheme, ...]] = field(default_factory=dict)
    """For modules whose names match. The first match counts."""
    b12x: bool = False
    """Its tensors have Model Optimizer's names, but global scales divide, and scale byte 0 means zero."""

    def schemes_of(self, module: str) -> tuple[Scheme, ...]:
        return next((found for pattern, found in self.by_pattern.items() if fnmatchcase(module, pattern)), self.schemes)


def find_settings(checkpoint: Checkpoint) -> tuple[Path, Any] | None:
    """The file that says how the model is quantized, and what it says."""
    for part in (checkpoint.config, checkpoint.config.get("text_config")):
        if isinstance(part, dict) and (found := part.get("quantization_config") or part.get("compression_config")):
            return checkpoint.folder / CONFIG, found
    file = checkpoint.folder / "hf_quant_config.json"
    found = read_json(file).get("quantization")
    return (file, found) if found else None


def read_settings(checkpoint: Checkpoint) -> Settings:
    if (found := find_settings(checkpoint)) is None:
        return Settings(SELF_EVIDENT)
    file, settings = found
    try:
        method = "modelopt" if "quant_algo" in settings else settings.get("quant_method")
        return _choose("quant_method", method, _METHODS)(settings)
    except ValueError as error:
        raise refuse(file, str(error)) from None
    except (AttributeError, KeyError, TypeError) as error:
        raise refuse(file, f"has quantization settings that are incomplete or malformed ({error!r})") from None


def _choose(setting: str, value: Any, choices: dict[Any, T]) -> T:
    key = value.lower() if isinstance(value, str) else value
    if key not in choices:
        raise ValueError(f"{setting} is {value!r}; expected one that runs exactly: {', '.join(map(repr, choices))}")
    return choices[key]


_MODELOPT_ALGORITHMS = {
    "nvfp4": NVFP4,
    "w4a16_nvfp4": NVFP4,
    "mxfp4": MXFP4,
    "w4a16_mxfp4": MXFP4,
    "w4a8_mxfp4_fp8": MXFP4,
    "mxfp8": MXFP8,
    "fp8": FP8,
    "fp8_per_channel_per_token": FP8,
    "fp8_pb_wo": FP8_BLOCK,
}


def _modelopt(settings: Any) -> Settings:
    algorithm = str(settings.get("quant_algo")).lower()
    if algorithm == "none":  # only the KV cache is quantized
        return Settings(())
    if algorithm == "w6a6":
        scheme = _choose("weight_format", settings.get("weight_format"), {"e2m3": MXFP6_E2M3, "e3m2": MXFP6_E3M2})
        return Settings((scheme,), b12x=True)
    layers = settings["quantized_layers"].values() if algorithm == "mixed_precision" else [settings]
    return Settings(tuple(dict.fromkeys(map(_modelopt_scheme, layers))))


def _modelopt_scheme(layer: Any) -> Scheme:
    scheme = _choose("quant_algo", layer["quant_algo"], _MODELOPT_ALGORITHMS)
    if scheme.block is not None and layer.get("group_size") not in (None, scheme.block[1]):
        raise ValueError(f"group_size is {layer['group_size']!r}; expected {scheme.block[1]} for {scheme.format}")
    return scheme


_COMPRESSED_WEIGHTS = {
    "4-bit float by tensor_group 16": NVFP4,
    "4-bit float by group 32": MXFP4,
    "6-bit float by group 32": MXFP6_E2M3,
    "8-bit float by group 32": MXFP8,
    "8-bit float by tensor": FP8,
    "8-bit float by channel": FP8,
    "8-bit float by block [128, 128]": FP8_BLOCK,
    "8-bit float by block [1, 128]": FP8_ROW_BLOCK,
    "8-bit float by group 128": FP8_ROW_BLOCK,
}


def _compressed_tensors(settings: Any) -> Settings:
    if settings.get("transform_config"):
        raise ValueError("transform_config is set; expected weights that need no transform of their inputs or outputs")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"sparsity_config has the format {sparsity!r}; expected 'dense'")
    groups = (settings.get("config_groups") or {}).values()
    return Settings(tuple(dict.fromkeys(_compressed_scheme(g["weights"]) for g in groups if g.get("weights"))))


def _compressed_scheme(weights: Any) -> Scheme:
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    size = weights["block_structure"] if strategy == "block" else weights["group_size"] if "group" in strategy else ""
    kind = f"{weights['num_bits']}-bit {weights['type']} by {strategy} {size}".strip()
    return _choose("a group's kind of weights", kind, _COMPRESSED_WEIGHTS)


_DEEPSEEK_BLOCKS: dict[Any, tuple[Scheme, ...]] = {
    None: (FP8,),
    (128, 128): (FP8_BLOCK, MXFP4),  # DeepSeek-V4's routed experts are MXFP4
    (1, 128): (FP8_ROW_BLOCK,),
    (1, 32): (MXFP8,),
}


def _deepseek(settings: Any) -> Settings:
    block = settings.get("weight_block_size")
    return Settings(_choose("weight_block_size", block and tuple(block), _DEEPSEEK_BLOCKS))


_QUARK_WEIGHTS = {
    "fp4 per_group 32": MXFP4,
    "fp6_e2m3 per_group 32": MXFP6_E2M3,
    "fp6_e3m2 per_group 32": MXFP6_E3M2,
    "fp8_e4m3 per_group 32": MXFP8,
    "fp8_e4m3 per_tensor": FP8,
}


def _quark(settings: Any) -> Settings:
    algorithms = settings.get("algo_config") or []
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if algorithm.get("name") in ("rotation", "quarot"):
            raise ValueError(f"algo_config has {algorithm['name']!r}; expected weights that need no transform")
    usual = (settings.get("layer_type_quant_config") or {}).get("Linear") or settings["global_quant_config"]
    layers = settings.get("layer_quant_config") or {}
    return Settings(_quark_schemes(usual), {pattern: _quark_schemes(layer) for pattern, layer in layers.items()})


def _quark_schemes(layer: Any) -> tuple[Scheme, ...]:
    if (weight := layer.get("weight")) is None:
        return ()
    if isinstance(weight, list):
        raise ValueError(f"a layer's weight is quantized in {len(weight)} stages; expected one")
    grouping = weight.get("qscheme", "per_group")
    kind = f"{weight['dtype']} {grouping} {weight.get('group_size', 32) if grouping == 'per_group' else ''}".strip()
    return (_choose("a layer's kind of weight", kind, _QUARK_WEIGHTS),)


_METHODS: dict[str, Callable[[Any], Settings]] = {
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "fp8": _deepseek,
    "mxfp4": lambda _: Settings((MXFP4,)),
    "mxfp8": lambda _: Settings((MXFP8,)),
    "quark": _quark,
}
