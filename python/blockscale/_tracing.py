"""Tells a call that `torch.compile` is tracing from one that is to run, without importing PyTorch."""

import sys
import threading
from collections.abc import Callable
from typing import Any


class _Faking(threading.local):
    active = False


faking = _Faking()
"""Active while an operator finds its results' shapes from tensors that have no memory."""


def _asks_pytorch_if_loaded() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


_compiler = getattr(sys.modules.get("torch"), "compiler", None)
is_compiling: Callable[[], bool] = getattr(_compiler, "is_dynamo_compiling", _asks_pytorch_if_loaded)
"""True only in code that `torch.compile` is tracing. PyTorch's own function is the quicker."""


def is_traced() -> bool:
    """Whether tensors have only shapes, so that the library must not see them."""
    return is_compiling() or faking.active


def call_operator(name: str, *arguments: Any) -> Any:
    """Records a call of the public function `name`, given all its arguments in order."""
    from blockscale import ops  # the first import registers the operators, also while tracing

    return ops.call(name, arguments)
