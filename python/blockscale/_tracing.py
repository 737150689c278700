"""Tells a call that `torch.compile` is tracing from one that is to run, without importing PyTorch."""

import sys
import threading
from typing import Any


class _Faking(threading.local):
    active = False


faking = _Faking()
"""Active while an operator finds its results' shapes from tensors that have no memory."""


def is_traced() -> bool:
    """Whether tensors have only shapes, so that the library must not see them."""
    torch = sys.modules.get("torch")
    return torch is not None and (torch.compiler.is_dynamo_compiling() or faking.active)


def call_operator(name: str, *arguments: Any) -> Any:
    """Records a call of the public function `name`, given all its arguments in order."""
    from blockscale import ops  # the first import registers the operators, also while tracing

    return ops.call(name, arguments)
