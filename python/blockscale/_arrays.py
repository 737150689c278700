"""What differs between NumPy arrays and PyTorch tensors. PyTorch is imported only by callers that use it."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import tvm_ffi

from blockscale._library import library

Array: TypeAlias = Any
"""A `numpy.ndarray` or a `torch.Tensor`."""

FLOAT_TYPES = ("float32", "float16", "bfloat16")

_TRAVEL_AS_BITS = frozenset(
    np.dtype(getattr(ml_dtypes, name))
    for name in ("bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn")
)
"""NumPy does not export the types of ml_dtypes."""


def is_array(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def namespace(array: Array) -> Any:
    """The module that made `array`."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def empty(like: Array, shape: Sequence[int], dtype: str | None) -> Array:
    """A new array of the same kind as `like`, on its device, and by default of its type."""
    if isinstance(like, np.ndarray):
        return np.empty(shape, ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype or like.dtype)
    if dtype is None:
        return like.new_empty(shape)
    return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))


def fill_with_zeros(array: Array) -> None:
    """`tensor[...] = 0` would copy from the host if the tensor has no dimensions, which a graph cannot capture."""
    if isinstance(array, np.ndarray):
        array.fill(0)
    else:
        array.zero_()


def float_type_name(argument: str, dtype: Any) -> str:
    """The name of a type given by name, or as NumPy's or PyTorch's."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in FLOAT_TYPES:
        raise TypeError(f"{argument} is {dtype!r}; expected float32, float16 or bfloat16")
    return name


def _check_tensor(argument: str, tensor: Array, torch: Any) -> None:
    if not hasattr(tensor, "__dlpack_c_exchange_api__"):  # which tells the library the current stream
        raise TypeError(f"{argument} is a tensor of PyTorch {torch.__version__}; expected version 2.10 or later")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{argument} is on {tensor.device}; expected the CPU or a CUDA device")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise TypeError(f"{argument} is sparse, nested or lazily negated; expected an ordinary strided tensor")
    if tensor.untyped_storage().nbytes() == 0 and tensor.numel() != 0:
        raise ValueError(f"{argument} has had its storage freed; expected a tensor that holds its values")


def export(argument: str, array: Array, *, written: bool = False) -> Any:
    """`array` as the library takes it, without a copy."""
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(type(array), torch.Tensor):  # a proxy would pass `isinstance`, and then crash
        _check_tensor(argument, array, torch)
        return array
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{argument} is of type {type(array).__name__}; expected a NumPy array or a PyTorch tensor")
    if written and not array.flags.writeable:
        raise ValueError(f"{argument} is read-only; expected a writable array")
    if array.dtype in _TRAVEL_AS_BITS:
        return library.retype(export(argument, array.view(f"u{array.itemsize}")), array.dtype.name)
    try:
        return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))
    except BufferError as error:
        raise TypeError(f"{argument} has dtype {array.dtype}; expected a type that can be shared ({error})") from None


def export_optional(argument: str, array: Array | None) -> Any:
    return None if array is None else export(argument, array)


def export_factor(argument: str, factor: Any) -> Any:
    """`export` for a multiplier, which may also be None or a number."""
    if factor is None:
        return None
    if isinstance(factor, (int, float, np.integer, np.floating)):
        return float(factor)
    if not is_array(factor):
        raise TypeError(f"{argument} is of type {type(factor).__name__}; expected a number or a float32 array")
    return export(argument, factor)
