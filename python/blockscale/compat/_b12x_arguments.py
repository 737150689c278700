"""Checks b12x's arguments, and puts them as the library takes them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

import blockscale as bs
from blockscale._arrays import float_type_name

_MODES = {
    ("float4_e2m1fn", "float8_e4m3fn", 16): "nvfp4",
    ("float4_e2m1fn", "float8_e8m0fnu", 32): "mxfp4",
    ("float6_e2m3fn", "float8_e8m0fnu", 32): "mxfp6_e2m3",
    ("float6_e3m2fn", "float8_e8m0fnu", 32): "mxfp6_e3m2",
    ("float8_e4m3fn", "float8_e8m0fnu", 32): "mxfp8",
}
_BLOCK_FP8_MODE = ("float8_e4m3fn", "float32", 128)
_FP6_MODE_FORMATS = {"e2m3": "mxfp6_e2m3", "e3m2": "mxfp6_e3m2", "e4m3": "mxfp8"}


def format_of(mode: tuple[str, str, int], plain_fp8: bool, block_fp8: bool) -> str:
    modes, case = _MODES, ""
    if block_fp8:
        modes, case = {_BLOCK_FP8_MODE: "fp8_block"}, " with block_fp8"
    elif plain_fp8:
        modes, case = {key: "fp8" for key, format in _MODES.items() if format == "mxfp8"}, " with plain_fp8"
    if mode not in modes:
        raise ValueError(f"(ab_dtype, sf_dtype, sf_vec_size) is {mode}; expected {' or '.join(map(str, modes))}{case}")
    return modes[mode]


def own_format(argument: str, element: str | None, default: str) -> str:
    if element is not None and element not in _FP6_MODE_FORMATS:
        raise ValueError(f"{argument} is {element!r}; expected one of {', '.join(_FP6_MODE_FORMATS)}")
    return default if element is None else _FP6_MODE_FORMATS[element]


def read_operand(
    argument: str, codes: Tensor, scales: Any, format: str, batches: int, expanded: bool = False, block_rows: int = 128
) -> bs.QTensor:
    """A view with the batches first."""
    expect_shape(argument, codes, "rows", "row bytes", batches)
    codes = codes.permute(2, 0, 1)
    if format == "fp8":
        return checked_qtensor(argument, codes, None, format)
    if format == "fp8_block":
        scales = scales.permute(2, 0, 1) if getattr(scales, "ndim", None) == 3 else scales
        return checked_qtensor(argument, codes, scales, format, block=(block_rows, 128))
    is_fp6 = format.startswith("mxfp6")
    if is_fp6 and codes.dtype == torch.float8_e4m3fn:  # how b12x labels them, since PyTorch has no FP6 type
        codes = codes.view(torch.uint8)
    return checked_qtensor(
        argument, codes, scales, format, scale_layout="interleaved", packed=not (is_fp6 and expanded)
    )


def checked_qtensor(argument: str, codes: Tensor, scales: Tensor | None, format: str, **options: Any) -> bs.QTensor:
    try:
        return bs.QTensor(codes, scales, format, **options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{argument}: {error}") from None


def output(out: Tensor | None, m: int, w: bs.QTensor, dtype: str) -> Tensor:
    batches, n, _ = w.shape
    if out is None:
        return torch.empty((batches, m, n), dtype=getattr(torch, dtype), device=w.data.device).permute(1, 2, 0)
    expect_shape("out", out, m, n, batches)
    if out.dtype != getattr(torch, dtype):
        raise TypeError(f"out has dtype {out.dtype}; expected {dtype}")
    return out


def read_alpha(alpha: Any, alpha_dtype: str | None, batches: int) -> Any:
    """As `gemm` takes it. It stays on the device."""
    if not isinstance(alpha, Tensor):
        return alpha
    dtype = alpha.dtype if alpha_dtype is None else getattr(torch, float_type_name("alpha_dtype", alpha_dtype))
    values = alpha.reshape(-1)
    if dtype != alpha.dtype:
        if alpha.numel() * alpha.itemsize % dtype.itemsize != 0:
            raise ValueError(f"alpha has {alpha.nbytes} bytes; expected a multiple of {dtype.itemsize} for {dtype}")
        values = values.contiguous().view(dtype)[: alpha.numel()]
    if len(values) not in (1, batches):
        raise ValueError(f"alpha has {len(values)} elements; expected one, or one for each of {batches} batches")
    return values.float()[:, None]


def usable_hints(expected_m: Any) -> dict[str, Any]:
    """b12x's other hints describe its own kernel. One that cannot be used is no reason to fail."""
    return {"expected_m": expected_m} if type(expected_m) is int and 0 < expected_m < 2**31 else {}


def on_stream(stream: Any, device: torch.device) -> AbstractContextManager[None]:
    if stream is None:
        return nullcontext()
    if device.type != "cuda":
        raise ValueError(f"stream is {stream!r}; expected None, since the tensors are on {device}")
    if not isinstance(stream, torch.cuda.Stream):
        handle = int(getattr(stream, "cuda_stream", stream))
        stream = torch.cuda.get_stream_from_external(handle, device) if handle else torch.cuda.default_stream(device)
    if stream.device != device:
        raise ValueError(f"stream is on {stream.device}; expected {device}, where the tensors are")
    return torch.cuda.stream(stream)


def unpack(argument: str, items: Any, count: int) -> Sequence[Any]:
    if not isinstance(items, (tuple, list)) or len(items) != count:
        came = f"has {len(items)} items" if isinstance(items, (tuple, list)) else f"is of type {type(items).__name__}"
        raise TypeError(f"{argument} {came}; expected a tuple of {count} tensors")
    return items


def expect_shape(argument: str, tensor: Any, *sizes: int | str) -> Sequence[int]:
    """A size that is given by name may be anything."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{argument} is of type {type(tensor).__name__}; expected a PyTorch tensor")
    shape = tuple(tensor.shape)
    if len(shape) != len(sizes) or any(
        not isinstance(s, str) and s != got for s, got in zip(sizes, shape, strict=True)
    ):
        raise ValueError(f"{argument} has shape {shape}; expected ({', '.join(map(str, sizes))})")
    return shape


def expect_together(**pair: object) -> None:
    given = [name for name, value in pair.items() if value is not None]
    if len(given) == 1:
        raise ValueError(f"{given[0]} is given alone; expected both of {' and '.join(pair)}, or neither")


def refuse_outside_fp6(ab_dtype: str, **keywords: object) -> None:
    for name, value in keywords.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} is given with ab_dtype {ab_dtype!r}; expected float6_e2m3fn or float6_e3m2fn")
