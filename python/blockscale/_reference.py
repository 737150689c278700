"""Products in FP64, for checking the library. It shares no code with the library, and runs on the operands' device."""

import math
from typing import Any

import numpy as np

from blockscale._arrays import Array, namespace
from blockscale._qtensor import QTensor


def _minifloat(exponent_bits: int, mantissa_bits: int) -> Array:
    """The value of each code, in a type that has neither NaN nor infinity."""
    exponent, mantissa = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    magnitudes = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes])


E2M1, E2M3, E3M2 = _minifloat(2, 1), _minifloat(2, 3), _minifloat(3, 2)
E4M3 = np.where(np.arange(256) % 128 == 127, math.nan, _minifloat(4, 3))
E8M0 = np.append(2.0 ** np.arange(-127, 128), math.nan)
_E2M1_PAIRS = np.stack([np.tile(E2M1, 16), np.repeat(E2M1, 16)], axis=-1)

ELEMENTS = {
    "nvfp4": E2M1,
    "mxfp4": E2M1,
    "mxfp6_e2m3": E2M3,
    "mxfp6_e3m2": E3M2,
    "mxfp8": E4M3,
    "fp8": E4M3,
    "fp8_block": E4M3,
}
"""The value of each code, for every format."""

_FP32 = 2.0**-24
_ROUNDING = {"float32": (_FP32, 2.0**-150), "float16": (2.0**-11, 2.0**-25), "bfloat16": (2.0**-8, 2.0**-134)}
"""The most that rounding to each type changes a value: relatively, and among subnormals."""


def widen(values: Any, like: Array) -> Array:
    """`values` in FP64, on the device of `like`."""
    module = namespace(like)
    return module.asarray(values, dtype=module.float64, device=like.device)


def _integers(values: Any, like: Array) -> Array:
    module = namespace(like)
    return module.asarray(values, dtype=module.int32, device=like.device)


def _look_up(table: Array, codes: Array) -> Array:
    return widen(table, codes)[_integers(codes, codes)]


def _block(q: QTensor) -> int:
    return 16 if q.format == "nvfp4" else 32


def plain_scales(q: QTensor) -> Array:
    """The scale bytes of an NVFP4 or MX matrix, row-major and without padding."""
    *batches, rows, k = q.shape
    module = namespace(q.data)
    stored: Array = q.scales
    scales = stored.view(module.uint8)
    if q.scale_layout == "plain":
        return scales
    if scales.ndim == 6:
        scales = module.moveaxis(scales, (5, 2, 4, 0, 1, 3), (0, 1, 2, 3, 4, 5))
    blocks = k // _block(q)
    down, across = math.ceil(rows / 128), math.ceil(blocks / 4)
    atoms = scales.reshape(*batches, down, across, 32, 4, 4)
    return atoms.swapaxes(-4, -2).reshape(*batches, down * 128, across * 4)[..., :rows, :blocks]


def _elements(q: QTensor, rows: Array) -> Array:
    data = q.data.view(namespace(q.data).uint8)[..., rows, :]
    leading, k = data.shape[:-1], q.shape[-1]
    table = ELEMENTS[q.format]
    if table is E2M1:
        table = _E2M1_PAIRS
    elif data.shape[-1] != k:
        triples = _integers(data, data).reshape(*leading, k // 4, 3)
        words = triples[..., 0:1] | triples[..., 1:2] << 8 | triples[..., 2:3] << 16
        data = words >> _integers([0, 6, 12, 18], data) & 63
    elif table is not E4M3:
        data = data & 63
    return _look_up(table, data).reshape(*leading, k)


def _apply_scales(values: Array, q: QTensor, rows: Array) -> Array:
    *leading, k = values.shape
    if q.scales is None:
        return values
    if q.format == "fp8_block":
        scales = widen(q.scales[..., rows // (q.block or (128, 128))[0], :], values)
        return values * scales[..., namespace(rows).arange(k, device=rows.device) // 128]
    scales = _look_up(E4M3 if q.format == "nvfp4" else E8M0, plain_scales(q)[..., rows, :])
    return (values.reshape(*leading, k // _block(q), _block(q)) * scales[..., None]).reshape(*leading, k)


def decode(q: QTensor | Array, rows: Any = None) -> Array:
    """The exact values of `q`, or of the rows with the given numbers."""
    if not isinstance(q, QTensor):
        return widen(q, q)
    rows = _integers(np.arange(q.shape[-2]) if rows is None else rows, q.data)
    values = _apply_scales(_elements(q, rows), q, rows)
    if q.global_scale is None:
        return values
    scale = widen(q.global_scale, values)
    return values * (scale[..., rows] if scale.ndim > 0 and scale.shape[-1] > 1 else scale)[..., None]


def is_for_fp8_cores(a: str, b: str) -> bool:
    """Whether a GPU may multiply a pair of formats there."""
    return a.startswith("fp8") and b.startswith(("fp8", "mxfp4"))


def _sum_factor(a: QTensor | Array, b: QTensor) -> float:
    """What a sum may be wrong by, as a share of its terms' magnitudes. That of FP8 tensor cores is for random data."""
    formats = (getattr(q, "format", "") for q in (a, b))
    on_fp8_cores = getattr(b.data, "is_cuda", False) and is_for_fp8_cores(*formats)
    return max(2.0**-9 if on_fp8_cores else 2.0**-14, b.shape[-1] * 2.0**-23)


def error_ratio(
    c: Array,
    a: QTensor | Array,
    b: QTensor,
    alpha: Array | float = 1.0,
    bias: Array | None = None,
    row_scale: Array | None = None,
    columns: Any = None,
) -> float:
    """The worst error of an element of `c`, as a share of what the library promises. Above 1 is a fault.

    `columns` has the numbers of the columns to check, by default all.
    """
    if math.prod(c.shape) == 0:
        return 0.0
    module = namespace(c)
    relative, least = _ROUNDING[str(c.dtype).removeprefix("torch.")]
    columns = _integers(np.arange(b.shape[-2]) if columns is None else columns, c)
    with np.errstate(invalid="ignore"):
        x = decode(a) * widen(alpha, c)[..., None]
        magnitudes = abs(x) * _sum_factor(a, b)

        def worst_of(part: Array) -> float:
            w = decode(b, part).swapaxes(-1, -2)
            exact, allowed = x @ w, magnitudes @ abs(w)
            allowed += 4 * _FP32 * (abs(exact) + allowed)  # alpha as FP32, and three multiplications
            if bias is not None:
                addend = widen(bias, c)[..., part]
                exact += addend[:, None] if addend.ndim == 2 else addend
                allowed += _FP32 * (abs(exact) + allowed)
            allowed += relative * (abs(exact) + allowed) + least
            if row_scale is not None:
                factor = widen(row_scale, c)[..., None]
                exact, allowed = exact * factor, allowed * abs(factor)
                allowed += (_FP32 + relative) * (abs(exact) + allowed) + least
            got = widen(c[..., part], c)
            same = (got == exact) | (module.isnan(exact) & module.isnan(got))
            ratio = module.where(same, 0.0, abs(got - exact) / allowed)
            return float(module.nan_to_num(ratio, nan=math.inf, posinf=math.inf).max())

        # A few columns at a time, since the weights take 16 times their memory in FP64.
        column_size = math.prod(c.shape[:-1]) + math.prod(b.shape) // b.shape[-2]
        step = max((2**25 if getattr(c, "is_cuda", False) else 2**22) // column_size, 1)
        return max(worst_of(columns[first : first + step]) for first in range(0, len(columns), step))
