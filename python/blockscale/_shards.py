"""Cuts QTensors apart and joins them, without changing any element's value."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any

from blockscale._arrays import Array, is_array, namespace
from blockscale._qtensor import QTensor, refuse_operand
from blockscale._quantize import convert


def k_multiple(format: str) -> int:
    return 32 if format.startswith("mx") else 16


def block_of(q: QTensor) -> tuple[int, int]:
    """The rows and columns that no cut may separate. fp8 has no blocks, but its K is a multiple of 16."""
    if q.format == "fp8_block":
        return (q.block[0] if q.block else 128), 128
    return 1, k_multiple(q.format)


def even_sizes(length: int, block: int, count: int) -> list[int]:
    """The sizes of `count` parts made of whole blocks, as equal as can be, with the larger first."""
    each, extra = divmod(math.ceil(length / block), count)
    edges = (min((i * each + min(i, extra)) * block, length) for i in range(count + 1))
    return [end - start for start, end in pairwise(edges)]


def split(q: QTensor, parts: int | Sequence[int], dim: int = -2) -> list[QTensor]:
    """Cuts `q` on the edges of its blocks. The parts are views, unless its scales are interleaved.

    Args:
        q: In any format.
        parts: How many to make, as equal as whole blocks allow; or the size of each, in elements.
        dim: -1 for K, -2 for N, or -3 for the batches. It may also count from 0.
    """
    if not isinstance(q, QTensor):
        raise refuse_operand("q", q)
    rank = len(q.shape)
    if not isinstance(dim, Integral) or not -rank <= dim < rank:
        raise ValueError(f"dim is {dim!r}; expected an integer from {-rank} to {rank - 1}, since q has shape {q.shape}")
    axis = dim % rank - rank
    edges = _edges(q, parts, axis)
    plain = as_plain(q, q.packed)
    return [_in_layout(_slice(plain, axis, *span), q.scale_layout) for span in pairwise(edges)]


def concatenate(parts: Sequence[QTensor]) -> QTensor:
    """Copies `parts` into one QTensor along N, such as q, k and v, or gate and up. Each row keeps its global scale.

    The result has the layout and packing of the first. Blocks of 128x128 become 1x128 if a part would start inside one.
    """
    _check_alike(parts, any_rows=True)
    on_edges = all(q.shape[-2] % 128 == 0 for q in parts[:-1])
    plain = _same_blocks(parts, may_share_rows=on_edges)
    scales = _global_scales(plain, [q.shape[:-1] for q in plain])
    joined = _join("concatenate", plain, -2, scales, -1)
    return _in_layout(joined, parts[0].scale_layout)


def stack(parts: Sequence[QTensor]) -> QTensor:
    """Copies matrices of one shape into the batches of one QTensor, such as experts. Each keeps its global scales.

    The result has the layout and packing of the first.
    """
    _check_alike(parts, any_rows=False)
    if len(parts[0].shape) != 2:
        raise ValueError(f"parts[0] has shape {parts[0].shape}; expected (rows, K)")
    plain = _same_blocks(parts, may_share_rows=True)
    by_row = any(math.prod(getattr(q.global_scale, "shape", ())) != 1 for q in plain)
    scales = _global_scales(plain, [q.shape[:-1] if by_row else (1,) for q in plain])
    return _in_layout(_join("stack", plain, 0, scales, 0), parts[0].scale_layout)


def _edges(q: QTensor, parts: Any, axis: int) -> list[int]:
    length, block = q.shape[axis], (1, *block_of(q))[axis]
    name = ("the batches", "N", "K")[axis]
    if isinstance(parts, Integral):
        if parts < 1:
            raise ValueError(f"parts is {parts}; expected at least 1")
        parts = even_sizes(length, block, int(parts))
    if not isinstance(parts, Sequence) or not all(isinstance(size, Integral) for size in parts):
        raise TypeError(f"parts is {parts!r}; expected an integer or a list of integers")
    if sum(parts) != length or min(parts, default=0) < 0:
        raise ValueError(f"parts is {parts!r}; expected sizes that add up to {length}, the size of {name}")
    edges = [0, *accumulate(int(size) for size in parts)]
    for edge in edges:
        if edge % block != 0 and edge != length:
            raise ValueError(
                f"parts is {parts!r}, which cuts {name} at {edge}, inside a block of {q.format}; "
                f"expected cuts at multiples of {block}, such as {even_sizes(length, block, len(parts))}"
            )
    return edges


def _in_layout(q: QTensor, scale_layout: str) -> QTensor:
    return q if q.scale_layout == scale_layout else convert(q, scale_layout=scale_layout)


def as_plain(q: QTensor, packed: bool) -> QTensor:
    """`q` in bytes, with row-major scales, and with no array that has a dimension which `q` lacks."""
    if q.scale_layout != "plain" or q.packed != packed:
        q = convert(q, scale_layout="plain", packed=packed)
    uint8, scales = namespace(q.data).uint8, q.scales
    if scales is not None:
        scales = scales.reshape(*q.shape[:-2], *scales.shape[-2:])
        scales = scales if q.format == "fp8_block" else scales.view(uint8)
    global_scale: Any = q.global_scale
    if is_array(global_scale) and global_scale.ndim == len(q.shape):
        global_scale = global_scale[0]
    return replace(q, data=q.data.view(uint8), scales=scales, global_scale=global_scale)


def _slice(q: QTensor, axis: int, start: int, end: int) -> QTensor:
    def cut(array: Array, axis: int, first: int, last: int) -> Array:
        return array[(..., slice(first, last), *[slice(None)] * (-1 - axis))]

    block = (1, *block_of(q))[axis]
    stored, length = q.data.shape[axis], max(q.shape[axis], 1)
    data = cut(q.data, axis, start * stored // length, end * stored // length)
    scales = None if q.scales is None else cut(q.scales, axis, math.ceil(start / block), math.ceil(end / block))
    global_scale: Any = q.global_scale
    # It has no dimension for K, and may lack the others, or have one value for all of a dimension.
    if axis != -1 and getattr(global_scale, "ndim", 0) >= -1 - axis and global_scale.shape[axis + 1] != 1:
        global_scale = cut(global_scale, axis + 1, start, end)
    return replace(q, data=data, scales=scales, global_scale=global_scale)


def _check_alike(parts: Any, any_rows: bool) -> None:
    if not isinstance(parts, (list, tuple)):
        raise TypeError(f"parts is of type {type(parts).__name__}; expected a list of QTensors")
    if not parts:
        raise ValueError("parts is empty; expected at least one QTensor")
    first = parts[0]
    for i, q in enumerate(parts):
        if not isinstance(q, QTensor):
            raise refuse_operand(f"parts[{i}]", q)
        if q.format != first.format:
            raise ValueError(f"parts[{i}] is {q.format}; expected {first.format}, like parts[0]")
        expected = (*first.shape[:-2], (q if any_rows else first).shape[-2], first.shape[-1])
        if q.shape != expected:
            raise ValueError(f"parts[{i}] has shape {q.shape}; expected {expected}, to go with parts[0]")
        if _place(q) != _place(first):
            raise ValueError(f"parts[{i}] is held by {_place(q)}; expected {_place(first)}, like parts[0]")


def _place(q: QTensor) -> str:
    return f"{namespace(q.data).__name__} on {q.data.device}"


def _same_blocks(parts: Sequence[QTensor], may_share_rows: bool) -> list[QTensor]:
    plain = [as_plain(q, parts[0].packed) for q in parts]
    if may_share_rows and len({block_of(q) for q in plain}) == 1:
        return plain
    return [_with_scales_by_row(q) for q in plain]


def _with_scales_by_row(q: QTensor) -> QTensor:
    if block_of(q)[0] == 1:
        return q
    scales: Array = q.scales
    rows = namespace(scales).arange(q.shape[-2], device=scales.device)
    return replace(q, scales=scales[..., rows // 128, :], block=(1, 128))


def _global_scales(parts: Sequence[QTensor], shapes: Sequence[tuple[int, ...]]) -> list[Array] | None:
    """Each part's global scale as an array of the given shape, or None if no part has one."""
    if all(q.global_scale is None for q in parts):
        return None
    module, device = namespace(parts[0].data), parts[0].data.device
    values = (1.0 if q.global_scale is None else q.global_scale for q in parts)
    arrays = (module.asarray(value, dtype=module.float32, device=device) for value in values)
    return [module.broadcast_to(array, shape) for array, shape in zip(arrays, shapes, strict=True)]


def _join(how: str, parts: Sequence[QTensor], axis: int, global_scales: list[Array] | None, scale_axis: int) -> QTensor:
    first = parts[0]
    join = getattr(namespace(first.data), how)
    return replace(
        first,
        data=join([q.data for q in parts], axis),
        scales=None if first.scales is None else join([q.scales for q in parts], axis),
        global_scale=None if global_scales is None else join(global_scales, scale_axis),
    )
