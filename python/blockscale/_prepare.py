"""Weights in the order that a device's products read fastest."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from blockscale._arrays import Array, empty, export
from blockscale._library import library
from blockscale._qtensor import QTensor, refuse_operand, tag_of, views_of
from blockscale._tracing import is_traced


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Prepared:
    """What `prepare` returns: a weight for the `b` of a product, or for `dequantize`.

    Attributes:
        format: That of the QTensor that it was made from, like `shape` and `block`.
    """

    format: str
    shape: tuple[int, ...]
    block: tuple[int, int] | None
    _buffer: Array
    _scale_axes: tuple[bool, bool]
    """Whether the global scale varies by row, and by batch."""
    _view: Any = field(init=False)

    def __post_init__(self) -> None:
        view = None
        if not is_traced():
            tag, shape = tag_of(self.format, "plain", self.block), (1, *self.shape)[-3:]
            view = library.view_prepared(export("out", self._buffer), tag, *shape, *self._scale_axes)
        object.__setattr__(self, "_view", view)

    @property
    def nbytes(self) -> int:
        """The size of its one buffer, which holds the codes and all scales."""
        return int(self._buffer.nbytes)

    @property
    def device(self) -> Any:
        return self._buffer.device

    def __reduce__(self) -> NoReturn:
        raise TypeError("prepared weights cannot be pickled or copied; store the QTensor, and prepare it after loading")

    def __repr__(self) -> str:
        return f"Prepared({self.format}, shape={self.shape}, {self.nbytes} bytes, on {self.device})"


def prepare(q: QTensor, out: Prepared | None = None) -> Prepared:
    """Copies a weight, without loss, into the order that its device's products read fastest. `q` may then be freed.

    Args:
        q: In any format.
        out: Earlier prepared weights to refill in place, so that a captured graph sees the new values. They must have
            the format, shape, block and device of `q`, and a global scale that varies along the same axes.
    """
    if not isinstance(q, QTensor):
        raise refuse_operand("q", q)
    (view,) = views_of([q])
    if out is None:
        size, by_row, by_batch = library.prepared_size(view)
        out = Prepared(q.format, q.shape, q.block, empty(q.data, (size,), "uint8"), (by_row, by_batch))
    if not isinstance(out, Prepared):
        raise TypeError(f"out is of type {type(out).__name__}; expected what prepare returned earlier")
    if q.shape != out.shape:
        raise ValueError(f"q has shape {q.shape}; expected {out.shape}, as in out")
    library.prepare(view, export("out", out._buffer), *views_of([out]))
    return out
