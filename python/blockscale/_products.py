"""Products of quantized matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockscale._arrays import Array, empty, export, export_factor, float_type_name, is_array
from blockscale._library import library
from blockscale._qtensor import QTensor, refuse_operand, views_of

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
        tile: A GPU tuning hint, (weight rows, most tokens), with 0 for either left open.
    """
    return _call(False, a, b, out, out_dtype, alpha, backend, tile)[0]


def explain_grouped_gemm(
    a: Sequence[QTensor], b: Sequence[QTensor], *, backend: str | None = None, tile: tuple[int, int] | None = None
) -> str:
    """Returns the back end, tiles and schedule that `grouped_gemm` would use, as text for a person."""
    return str(_call(True, a, b, None, None, None, backend, tile)[1])


def _call(
    explain: bool, a: Any, b: Any, out: Any, out_dtype: Any, alpha: Any, backend: Any, tile: Any
) -> tuple[list[Array], Any]:
    """Returns the outputs, made if need be, and what the library returned. Every microsecond here delays the GPU."""
    count = _length("a", a, None)
    _length("b", b, count)
    try:
        views = views_of([*a, *b])
    except AttributeError:
        _check_operands("a", a)
        _check_operands("b", b)
        raise
    dtype = None if out_dtype is None else float_type_name("out_dtype", out_dtype)
    if tile is not None and not (
        isinstance(tile, tuple) and [type(n) is int and abs(n) < 2**31 for n in tile] == [True] * 2
    ):
        raise TypeError(f"tile is {tile!r}; expected a tuple of two 32-bit integers")
    alphas = () if alpha is None else _alphas(alpha, count)

    if out is None:
        out = [_new_output(x, w, dtype) for x, w in zip(a, b, strict=True)]
    _length("out", out, count)
    settings = explain, backend, *(tile or (0, 0)), dtype, count
    # Tensors need no exporting, and looking at each one is a cost worth saving.
    as_they_are = count > 0 and getattr(out[0], "is_cuda", False)
    try:
        return list(out), _grouped_gemm(*settings, *views, *(out if as_they_are else _export_outputs(out)), *alphas)
    except (BufferError, RuntimeError, TypeError):
        _export_outputs(out)  # if an output is at fault, this names it
        raise


def _export_outputs(out: Sequence[Array]) -> list[Any]:
    return [export(f"out[{i}]", c, written=True) for i, c in enumerate(out)]


def _new_output(a: QTensor, b: QTensor, dtype: str | None) -> Array:
    default = "float32" if isinstance(a.data, np.ndarray) else "bfloat16"
    return empty(a.data, (*a.shape[:-1], b.shape[-2]), dtype or default)


def _check_operands(argument: str, operands: Sequence[object]) -> None:
    for i, operand in enumerate(operands):
        if not isinstance(operand, QTensor):
            raise refuse_operand(f"{argument}[{i}]", operand) from None


def _length(argument: str, items: Any, expected: int | None) -> int:
    if not isinstance(items, (list, tuple)):
        raise TypeError(f"{argument} is of type {type(items).__name__}; expected a list with an item for each group")
    if expected is not None and len(items) != expected:
        raise ValueError(f"{argument} has {len(items)} items; expected {expected}, one for each group of a")
    return len(items)


def _alphas(alpha: Any, count: int) -> list[Any]:
    if is_array(alpha) and alpha.ndim == 1 and len(alpha) != 1:
        alpha = [alpha[i : i + 1] for i in range(len(alpha))]
    if not isinstance(alpha, (list, tuple)):
        return [export_factor("alpha", alpha)] * count
    _length("alpha", alpha, count)
    return [export_factor(f"alpha[{i}]", factor) for i, factor in enumerate(alpha)]
