"""The devices that the commands can make arrays on: the CPU through NumPy, and GPUs through PyTorch."""

from typing import Any

import numpy as np

import blockscale as bs
from blockscale._arrays import Array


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

    def normal(self, *shape: int) -> Array:
        if self._device == "cpu":
            return self._generator.standard_normal(shape, dtype=np.float32)
        import torch

        return torch.randn(shape, generator=self._generator, device=self._device)

    def bytes(self, low: int, high: int, *shape: int) -> Array:
        """From `low` up to, but not including, `high`."""
        if self._device == "cpu":
            return self._generator.integers(low, high, shape, dtype=np.uint8)
        import torch

        return torch.randint(low, high, shape, generator=self._generator, device=self._device, dtype=torch.uint8)

    def nvfp4(self, rows: int, k: int, layout: str, scale_bytes: tuple[int, int]) -> bs.QTensor:
        """Every code is equally likely, and so is every scale byte in a range."""
        shape = (rows, k // 16) if layout == "plain" else (-(-rows // 128) * -(-k // 64) * 512,)
        return bs.QTensor(self.bytes(0, 256, rows, k // 2), self.bytes(*scale_bytes, *shape), "nvfp4", None, layout)
