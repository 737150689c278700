"""What this build and this machine can run."""

import re
from dataclasses import dataclass

from blockscale._library import library


@dataclass(frozen=True)
class Device:
    """A processor, with the back ends of this build that run on it, fastest first."""

    name: str
    """`"cpu"`, `"cuda:0"` and so on."""
    product: str
    compute_capability: int
    """90 for Hopper; 0 for the CPU."""
    processors: int
    """A GPU's multiprocessors, or the CPU's threads."""
    backends: tuple[str, ...]
    doubt: str = ""
    """Empty, unless its Blackwell back end has failed the check that `init` makes. `sm80` then runs in its place."""


def devices() -> list[Device]:
    """Returns the CPU, then each GPU that this build can see."""
    return [
        Device(str(name), str(product), capability, processors, tuple(map(str, backends)), str(doubt))
        for name, product, capability, processors, backends, doubt in library.devices()
    ]


def built_backends() -> list[str]:
    """Returns the back ends compiled into this build."""
    return [str(backend) for backend in library.built_backends()]


def init(device: object) -> None:
    """Does the one-time set-up that a device's first call otherwise does. Unlike other calls, it may synchronize.

    On a Blackwell GPU it also checks the native back end against `sm80`, which a call in a graph capture cannot.

    Args:
        device: A CUDA device's number, a name such as `"cuda:1"`, `"cuda"` (PyTorch's current one) or `"cpu"`, or a
            `torch.device`.
    """
    name = str(device)
    if name == "cpu":
        library.init(-1)
    elif name == "cuda":
        import torch

        library.init(torch.cuda.current_device())
    elif match := re.fullmatch(r"(?:cuda:)?([0-9]{1,4})", name):
        library.init(int(match[1]))
    else:
        raise ValueError(f"device is {device!r}; expected 'cpu', 'cuda', 'cuda:N' or a number")
