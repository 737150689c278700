"""Builds checkpoints by hand, as each producer would store them, along with the values that they stand for."""

import json

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import save_file

from kinds import KINDS

E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
INDEX = "model.safetensors.index.json"
_CODE_TYPES = {
    "nvfp4": ml_dtypes.float4_e2m1fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxfp6_e2m3": ml_dtypes.float6_e2m3fn,
    "mxfp6_e3m2": ml_dtypes.float6_e3m2fn,
}


def random_weight(kind, *shape, seed=0, scales=None):
    """Codes, scales and FP64 values. ml_dtypes does the decoding."""
    stored = KINDS[kind]
    codes, random_scales = stored.random(np.random.default_rng(seed), *shape)
    scales = random_scales if scales is None else scales
    factors = scales.view(ml_dtypes.float8_e4m3fn) if kind == "nvfp4" else scales
    factors = 2.0 ** (factors - 127.0) if scales.dtype == np.uint8 and kind != "nvfp4" else factors.astype(float)
    factors = factors.repeat(stored.block_rows, -2).repeat(stored.block, -1)[..., : shape[-2], : shape[-1]]
    values = codes.view(_CODE_TYPES.get(kind, ml_dtypes.float8_e4m3fn)).astype(float) * (
        1 if kind == "fp8" else factors
    )
    codes, scales = torch.tensor(stored.pack(codes)), torch.tensor(scales)
    return codes.view(E4M3) if stored.bits == 8 else codes, scales.view(E4M3) if kind == "nvfp4" else scales, values


def nvfp4_ones(n, k):
    return torch.full((n, k // 2), 0x22, dtype=torch.uint8), torch.ones(n, k // 16).to(E4M3)


def module(name, **tensors):
    return {f"{name}.{part}": torch.as_tensor(tensor) for part, tensor in tensors.items() if tensor is not None}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def compressed(bits, strategy, type="float", **more):
    weights = {"num_bits": bits, "type": type, "strategy": strategy, **more}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def quark(dtype, **more):
    weight = {"dtype": dtype, "qscheme": "per_group", "group_size": 32}
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}, **more}


def deepseek(block=(128, 128)):
    return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}


def store(folder, tensors, settings=None, *, shards=1, **config):
    """Deals the tensors out in turn, so that a weight and its scale are in different shards."""
    folder.mkdir(exist_ok=True)
    files = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    homes = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        held = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        save_file({name: held[name] for name in held if homes[name] == file}, folder / file)
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    if settings or config:
        (folder / "config.json").write_text(
            json.dumps(config | ({"quantization_config": settings} if settings else {}))
        )
    return folder
