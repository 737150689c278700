"""Loads the compiled library. python/binding defines its functions."""

from collections.abc import Callable
from ctypes import PYFUNCTYPE, PyDLL, py_object
from pathlib import Path
from typing import Any

import tvm_ffi

_PATH = Path(__file__).with_name("libblockscale_python.so")

library: Any = tvm_ffi.load_module(_PATH)
_bind_directly = PYFUNCTYPE(py_object, py_object)(("blockscale_bind_directly", PyDLL(str(_PATH))))


def direct(function: Any) -> Callable[..., bool]:
    """A function of the library, made to take PyTorch tensors and views that nothing has checked or exported.

    It returns False, with nothing written, for any other array, a stale view, or arguments that the library refuses.
    The caller then exports them for `function` itself, which mends what it can and names the cause of the rest.
    """
    bound: Callable[..., bool] = _bind_directly((function.__chandle__(), tvm_ffi.Object, function))
    return bound
