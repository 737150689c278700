"""What a benchmark does with its operands and outputs, each of which is an array or a QTensor."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import blockscale as bs
from blockscale._arrays import Array, is_array, namespace

COLD_BYTES = 200_000_000
"""Copies of the weights that a GPU's calls rotate over, so that none is in L2 when its turn comes."""
MOST_COPIES = 256


def _parts(q: bs.QTensor) -> tuple[Any, ...]:
    return q.data, q.scales, q.global_scale


def _arrays(x: Any) -> list[Array]:
    return [*filter(is_array, _parts(x))] if isinstance(x, bs.QTensor) else [x]


def stored_bytes(operands: Sequence[Any]) -> int:
    return sum(array.nbytes for x in operands for array in _arrays(x))


def cold_copies(weights: Sequence[bs.QTensor]) -> int:
    return min(max(math.ceil(COLD_BYTES / stored_bytes(weights)), 2), MOST_COPIES)


def own_copy(q: bs.QTensor, prepared: bool) -> Any:
    """The same weights in buffers of their own."""
    if prepared:
        return bs.prepare(q)
    copy = namespace(q.data).asarray
    return replace(q, data=copy(q.data, copy=True), scales=None if q.scales is None else copy(q.scales, copy=True))


def batch_of(q: bs.QTensor, index: int) -> bs.QTensor:
    """A view. A global scale must have one value for each batch."""
    data, scales, scale = (None if part is None else part[index] for part in _parts(q))
    return replace(q, data=data, scales=scales, global_scale=scale)


def poison(outputs: Sequence[Any]) -> None:
    """Fills them with NaN, which as a scale byte is 0xFF."""
    for array in (array for out in outputs for array in _arrays(out)):
        array[...] = 0xFF if array.itemsize == 1 else math.nan


def all_same(outputs: Sequence[Any]) -> bool:
    """Copies of the weights hold the same values, so their results must be equal."""
    pairs = (pair for out in outputs for pair in zip(_arrays(out), _arrays(outputs[0]), strict=True))
    return all(bool((array == first).all()) for array, first in pairs)
