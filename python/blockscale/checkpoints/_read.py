"""Turns a checkpoint's tensors into QTensors, and checks the values of their scales."""

import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from blockscale._qtensor import QTensor
from blockscale.checkpoints._files import Checkpoint, Entry, open_checkpoint
from blockscale.checkpoints._schemes import FLOATS, FP8, NVFP4, Scheme
from blockscale.checkpoints._settings import Settings, read_settings
from blockscale.checkpoints._weights import Weight, choose_scheme, find_weights


def read(path: str | os.PathLike[str], device: Any = "cpu") -> Iterator[tuple[str, QTensor | torch.Tensor]]:
    """Yields the entries of `blockscale.load(path, device)` one at a time, and holds on to none.

    Settings, types and shapes are all checked before the first entry, and the values of scales as they are read.
    A weight's input scale comes right after it.
    """
    device = torch.device(device)
    with open_checkpoint(path) as checkpoint:
        weights = find_weights(checkpoint)
        settings = _settings_for(checkpoint, weights)
        model_type = checkpoint.config.get("model_type")
        schemes = {w.module: choose_scheme(w, settings.schemes_of(w.module), model_type) for w in weights}
        owners = {entry.name: weight for weight in weights for entry in weight.entries}
        for name, entry in checkpoint.entries.items():
            if (weight := owners.get(name)) is None:
                yield name, entry.read().to(device)
            elif entry is weight.codes:
                yield weight.module, _qtensor(weight, schemes[weight.module], settings, device)
                if weight.input_scale and (scale := _input_scale(weight.input_scale, settings)) is not None:
                    yield f"{weight.module}.input_scale", scale.to(device)


def _settings_for(checkpoint: Checkpoint, weights: list[Weight]) -> Settings:
    try:
        return read_settings(checkpoint)
    except ValueError as error:
        if not weights:
            raise
        raise weights[0].codes.refuse(f"cannot be used, because of {error}") from None


def _qtensor(weight: Weight, scheme: Scheme, settings: Settings, device: torch.device) -> QTensor:
    codes = _with_k_last(weight.codes.read().view(torch.uint8), weight).reshape(weight.byte_shape)
    if weight.zero_point and weight.zero_point.read().float().any():
        raise weight.zero_point.refuse("is not zero; expected symmetric quantization")
    scales = _with_k_last(_scales(weight.scales, scheme), weight)
    if scheme is FP8:
        return QTensor(codes.to(device), None, "fp8", _as_global_scale(scales, codes).to(device))
    if scales.ndim > codes.ndim:
        scales = scales.squeeze((-3, -1))
    if settings.b12x:
        codes.view(*scales.shape, 24)[scales == 0] = 0
    global_scale = None
    if weight.global_scale:
        global_scale = _as_global_scale(_global_scale(weight.global_scale, settings, codes), codes).to(device)
    block = scheme.block if scheme.format == "fp8_block" else None
    return QTensor(codes.to(device), scales.to(device), scheme.format, global_scale, block=block)


def _with_k_last(tensor: torch.Tensor, weight: Weight) -> torch.Tensor:
    if weight.transposed and tensor.ndim == 3:
        return tensor.mT.clone(memory_format=torch.contiguous_format)
    return tensor


def _as_global_scale(values: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """As `()`, `[N]`, `[E, 1]` or `[E, N]`."""
    if values.numel() == 1:
        return values.reshape(())
    return values.flatten() if codes.ndim == 2 else values.unsqueeze(-1).flatten(1)


def _scales(entry: Entry, scheme: Scheme) -> torch.Tensor:
    """As bytes, or for the FP8 formats in FP32."""
    if entry.dtype in FLOATS:
        values = entry.read().float()
        _require(values.isfinite() & (values >= 0), entry, values)
        return values
    stored = entry.read().view(torch.uint8)
    typed = stored.view(torch.float8_e4m3fn if scheme is NVFP4 else torch.float8_e8m0fnu)
    _require(stored < (0x7F if scheme is NVFP4 else 0xFF), entry, typed)
    return typed.float() if scheme.format == "fp8_block" else stored


def _multiplier(stored: torch.Tensor, entry: Entry, settings: Settings) -> torch.Tensor:
    return 1 / stored if settings.b12x or entry.name.endswith("_global_scale") else stored


def _global_scale(entry: Entry, settings: Settings, codes: torch.Tensor) -> torch.Tensor:
    stored = entry.read().float()
    scale = _multiplier(stored, entry, settings)
    _require(stored.isfinite() & scale.isfinite() & (stored >= 0), entry, stored)
    if not scale.all() and codes.reshape(scale.numel(), -1)[scale.flatten() == 0].any():
        raise entry.refuse("is 0, though its codes are not; expected a positive scale")
    return scale


def _input_scale(entry: Entry, settings: Settings) -> torch.Tensor | None:
    """None if calibration never reached the layer, as happens to rare experts. Its weights are good all the same."""
    stored = entry.read().float()
    _require(stored >= 0, entry, stored)
    scale = _multiplier(stored, entry, settings)
    least = torch.finfo(torch.float32).tiny
    if ((scale >= least) & (scale <= 1 / least)).all():
        return scale.reshape(() if scale.numel() == 1 else (-1, 1))
    warnings.warn(str(entry.refuse("is zero, subnormal or infinite, so it is left out")), stacklevel=3)
    return None


def _require(good: torch.Tensor, entry: Entry, values: torch.Tensor) -> None:
    if not good.all():
        where = (~good).nonzero()[0].tolist()
        place = f" at {where}" if values.numel() > 1 else ""
        raise entry.refuse(f"is {values[tuple(where)].item()}{place}; expected a finite, positive scale")
