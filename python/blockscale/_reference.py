"""Products in FP64, for checking the library. It shares no code with the library, and runs on the operands' device."""

import math
from typing import Any

from blockscale._arrays import Array, namespace
from blockscale._qtensor import QTensor

_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
CODE_VALUES = [sign * magnitude for sign in (1.0, -1.0) for magnitude in _MAGNITUDES]
_SCALES = [m / 512 for m in range(8)] + [(8 + m) * 2.0 ** (e - 10) for e in range(1, 16) for m in range(8)][:-1]
SCALE_VALUES = [sign * magnitude for sign in (1.0, -1.0) for magnitude in [*_SCALES, math.nan]]

_ROUNDING = {"float32": (2.0**-24, 2.0**-150), "float16": (2.0**-11, 2.0**-25), "bfloat16": (2.0**-8, 2.0**-134)}
"""The most that rounding to each type changes a value: relatively, and among subnormals."""


def widen(values: Any, like: Array) -> Array:
    """`values` in FP64, on the device of `like`."""
    module = namespace(like)
    return module.asarray(values, dtype=module.float64, device=like.device)


def _look_up(table: Any, codes: Array) -> Array:
    module = namespace(codes)
    return widen(table, codes)[module.asarray(codes.view(module.uint8), dtype=module.int32)]


def plain_scales(q: QTensor) -> Array:
    """The scale bytes of `q`, row-major and without padding."""
    *batches, rows, k = q.shape
    module = namespace(q.scales)
    scales = q.scales.view(module.uint8)
    if q.scale_layout == "plain":
        return scales
    if scales.ndim == 6:
        scales = module.moveaxis(scales, (5, 2, 4, 0, 1, 3), (0, 1, 2, 3, 4, 5))
    down, across = math.ceil(rows / 128), math.ceil(k / 64)
    atoms = scales.reshape(*batches, down, across, 32, 4, 4)
    return atoms.swapaxes(-4, -2).reshape(*batches, down * 128, across * 4)[..., :rows, : k // 16]


def decode(q: QTensor) -> Array:
    """The exact values of `q`."""
    *batches, rows, k = q.shape
    scales = _look_up(SCALE_VALUES, plain_scales(q))
    values = _look_up([[low, high] for high in CODE_VALUES for low in CODE_VALUES], q.data)
    values = (values.reshape(*batches, rows, k // 16, 16) * scales[..., None]).reshape(q.shape)
    return values if q.global_scale is None else values * widen(q.global_scale, values)[..., None]


def error_ratio(c: Array, a: QTensor, b: QTensor, alpha: float = 1.0) -> float:
    """The worst error of an element of `c`, as a share of what the library promises. Above 1 is a fault."""
    if math.prod(c.shape) == 0:
        return 0.0
    module = namespace(c)
    x, w = decode(a) * alpha, decode(b).swapaxes(-1, -2)
    exact = x @ w
    relative, least = _ROUNDING[str(c.dtype).removeprefix("torch.")]
    sum_error = max(2.0**-14, a.shape[-1] * 2.0**-23) * (abs(x) @ abs(w))
    epilogue = relative + 4 * 2.0**-24  # alpha as FP32, and three multiplications
    allowed = sum_error + epilogue * (abs(exact) + sum_error) + least
    got = widen(c, c)
    both_nan = module.isnan(exact) & module.isnan(got)
    ratio = module.where(both_nan, 0.0, abs(got - exact) / allowed)
    return float(module.nan_to_num(ratio, nan=math.inf, posinf=math.inf).max())
