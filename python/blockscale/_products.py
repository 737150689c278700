"""Products of quantized matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockscale._arrays import Array, empty, export, export_factor, float_type_name, is_array
from blockscale._library import library
from blockscale._qtensor import QTensor, refuse_operand

_grouped_gemm = library.grouped_gemm


def grouped_gemm(
    a: Sequence[QTensor],
    b: Sequence[QTensor],
    out: Sequence[Array] | None = None,
    out_dtype: Any = None,
    alpha: Array | float | Sequence[Array | float] | None = None,
    *,
    backend: str | None = None,
    tile: tuple[int, int] | None = None,
) -> list[Array]:
    """Returns `alpha * a[i] @ b[i].T` for each group, summed in FP32.

    On a GPU the call uses PyTorch's current stream, never synchronizes, and can be captured in a CUDA graph.

    Args:
        a: `[M, K]` for each group, or `[L, M, K]`. Every group has its own sizes, and any of them may be 0.
        b: `[N, K]` for each group, or `[L, N, K]`.
        out: `[M, N]` for each group, or `[L, M, N]`; rows may be strided. None may overlap another, or an operand.
        out_dtype: float32, float16 or bfloat16. By default that of `out`, else bfloat16 (float32 for NumPy).
        alpha: A number or a float32 array of one element, read when the product runs; or one for each group.
        backend: `"sm90"`, `"cpu"` or `"reference"`. By default the fastest for the operands' device.
        tile: A GPU tuning hint, (weight rows, most tokens), with 0 for either left open. It never changes a result.
    """
    out, arguments = _flatten(a, b, out, out_dtype, alpha, tile)
    _grouped_gemm(False, backend, *arguments)
    return out


def explain_grouped_gemm(
    a: Sequence[QTensor], b: Sequence[QTensor], *, backend: str | None = None, tile: tuple[int, int] | None = None
) -> str:
    """Returns the back end, tiles and schedule that `grouped_gemm` would use, as text for a person."""
    _, arguments = _flatten(a, b, None, None, None, tile)
    return str(_grouped_gemm(True, backend, *arguments))


def _flatten(a: Any, b: Any, out: Any, out_dtype: Any, alpha: Any, tile: Any) -> tuple[list[Array], list[Any]]:
    """Returns the outputs, made if need be, and the library's arguments."""
    count = _length("a", a, None)
    _length("b", b, count)
    dtype = None if out_dtype is None else float_type_name("out_dtype", out_dtype)
    if out is not None:
        _length("out", out, count)
    if tile is not None and not (isinstance(tile, tuple) and [type(size) for size in tile] == [int, int]):
        raise TypeError(f"tile is {tile!r}; expected a tuple of two integers")

    outputs: list[Array] = []
    arguments = [*(tile or (0, 0)), dtype]
    for i, factor in enumerate(_alphas(alpha, count)):
        x, w = a[i], b[i]
        if not isinstance(x, QTensor):
            raise refuse_operand(f"a[{i}]", x)
        if not isinstance(w, QTensor):
            raise refuse_operand(f"b[{i}]", w)
        if out is None:
            default = "float32" if isinstance(x.data, np.ndarray) else "bfloat16"
            c = empty(x.data, (*x.shape[:-1], w.shape[-2]), dtype or default)
        else:
            c = out[i]
        outputs.append(c)
        arguments += x._arguments
        arguments += w._arguments
        arguments += c if getattr(c, "is_cuda", False) else export(f"out[{i}]", c, written=True), factor
    return outputs, arguments


def _length(argument: str, items: Any, expected: int | None) -> int:
    if not isinstance(items, (list, tuple)):
        raise TypeError(f"{argument} is of type {type(items).__name__}; expected a list with an item for each group")
    if expected is not None and len(items) != expected:
        raise ValueError(f"{argument} has {len(items)} items; expected {expected}, one for each group of a")
    return len(items)


def _alphas(alpha: Any, count: int) -> list[Any]:
    if alpha is None:
        return [None] * count
    if is_array(alpha) and alpha.ndim == 1 and len(alpha) != 1:
        alpha = [alpha[i : i + 1] for i in range(len(alpha))]
    if not isinstance(alpha, (list, tuple)):
        return [export_factor("alpha", alpha)] * count
    _length("alpha", alpha, count)
    return [export_factor(f"alpha[{i}]", factor) for i, factor in enumerate(alpha)]
