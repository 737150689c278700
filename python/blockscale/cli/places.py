"""The devices that the commands can make arrays on: the CPU through NumPy, and GPUs through PyTorch."""

from math import ceil
from typing import Any

import numpy as np

import blockscale as bs
from blockscale._arrays import FLOAT_TYPES, Array, namespace
from blockscale._reference import ELEMENTS


def obstacle(device: bs.Device) -> str | None:
    """Why the commands cannot use a device, if they cannot."""
    if not device.backends:
        return "no back end runs on it"
    if device.name == "cpu":
        return None
    try:
        import torch
    except ImportError:
        return "GPU arrays need PyTorch, which is not installed"
    return None if torch.cuda.is_available() else "the installed PyTorch cannot use CUDA"


def choose_device(name: str | None) -> bs.Device:
    """The named device, or else the first GPU that can be used, or else the CPU."""
    cpu, *gpus = devices = bs.devices()
    if name is None:
        return next((gpu for gpu in gpus if obstacle(gpu) is None), cpu)
    for device in devices:
        if name in (device.name, device.name.partition(":")[0]):
            if reason := obstacle(device):
                raise ValueError(f"cannot use {device.name}: {reason}")
            return device
    raise ValueError(f"device is {name!r}; expected one of {', '.join(device.name for device in devices)}")


class Random:
    """Seeded arrays on one device."""

    def __init__(self, device: bs.Device) -> None:
        self._device = device.name
        self._generator: Any
        if device.name == "cpu":
            self._generator = np.random.default_rng(0)
        else:
            import torch

            torch.cuda.set_device(device.name)
            self._generator = torch.Generator(device.name).manual_seed(0)

    def normal(self, *shape: int, dtype: str = "float32") -> Array:
        if self._device == "cpu":
            return self._generator.standard_normal(shape, dtype=np.float32).astype(dtype, copy=False)
        import torch

        return torch.randn(shape, generator=self._generator, device=self._device, dtype=getattr(torch, dtype))

    def bytes(self, low: int, high: int, *shape: int) -> Array:
        """From `low` up to, but not including, `high`."""
        if self._device == "cpu":
            return self._generator.integers(low, high, shape, dtype=np.uint8)
        import torch

        return torch.randint(low, high, shape, generator=self._generator, device=self._device, dtype=torch.uint8)

    def operand(
        self, kind: str, rows: int, k: int, layout: str = "plain", block_rows: int = 128, batches: tuple[int, ...] = ()
    ) -> bs.QTensor | Array:
        """Normal values of a float type. Or random codes of a format, with scales that keep FP16 results finite.

        The FP8 formats ignore `layout`, and all but fp8_block ignore `block_rows`.
        """
        if kind in FLOAT_TYPES:
            return self.normal(*batches, rows, k, dtype=kind)
        codes = self.bytes(0, 256, *batches, rows, k * code_bits(kind) // 8)
        if code_bits(kind) == 8:
            codes &= 0xBF  # below 2, and never NaN
        if kind == "fp8":
            return bs.QTensor(codes, None, kind, abs(self.normal(1)) / 4 + 0.5)
        if kind == "fp8_block":
            scales = abs(self.normal(*batches, ceil(rows / block_rows), ceil(k / 128))) / 4 + 0.25
            return bs.QTensor(codes, scales, kind, block=(block_rows, 128))
        blocks, (low, high) = (k // 16, (24, 56)) if kind == "nvfp4" else (k // 32, (123, 128))  # from 1/16 to 1
        shape = (rows, blocks) if layout == "plain" else (ceil(rows / 128) * ceil(blocks / 4) * 512,)
        return bs.QTensor(codes, self.bytes(low, high, *batches, *shape), kind, None, layout)

    def activations(self, kind: str, rows: int, k: int, layout: str = "plain") -> bs.QTensor | Array:
        """The same with scales that no two rows share."""
        return self.operand(kind, rows, k, layout, block_rows=1)


def beside(like: Array, values: Any, dtype: str) -> Array:
    """Values from the host, on the device of `like`."""
    module = namespace(like)
    return module.asarray(values, dtype=getattr(module, dtype), device=like.device)


def code_bits(format: str) -> int:
    return len(ELEMENTS[format]).bit_length() - 1
