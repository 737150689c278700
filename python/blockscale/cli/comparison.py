"""Times several ways to one result, and checks what the timed calls of each wrote."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import blockscale as bs
from blockscale.cli.buffers import all_same, cold_copies, own_copy, poison
from blockscale.cli.cases import Case
from blockscale.cli.timing import Calls, count_launches, time_in_turns, time_on_gpu

GPU_DIVISOR = 1
CPU_DIVISOR = 16
"""These suites are meant for a GPU. On the CPU their sizes shrink by this much."""


@dataclass(frozen=True)
class Setting:
    """What the command line chose."""

    device: bs.Device
    layout: str
    backend: str | None
    prepare: bool | None
    with_bf16: bool

    @property
    def on_gpu(self) -> bool:
        return self.device.name != "cpu"

    def shrink(self, size: int, multiple: int = 1) -> int:
        """Only what is above 16 shrinks, so that sizes keep their order."""
        divisor = GPU_DIVISOR if self.on_gpu else CPU_DIVISOR
        return math.ceil(min(size, 16 + (size - 16) / divisor) / multiple) * multiple

    def shrink_case(self, case: Case) -> Case:
        return Case(case.name, tuple(map(self.shrink, case.ms)), self.shrink(case.n, 128), self.shrink(case.k, 512))

    def copies(self, weights: Sequence[bs.QTensor]) -> int:
        return cold_copies(weights) if self.on_gpu else 1

    def weights(self, q: bs.QTensor, prepared_by_default: bool = True) -> Any:
        return own_copy(q, prepared_by_default if self.prepare is None else self.prepare)


@dataclass(frozen=True)
class Entrant:
    calls: Calls
    outputs: Sequence[Any]
    error: Callable[[], float]
    """Of what is in the outputs now, as a share of what is allowed."""

    @staticmethod
    def on_copies(
        call: Callable[[Any, Any], object],
        weights: Sequence[Any],
        outputs: Sequence[Any],
        error: Callable[[Any], float],
    ) -> "Entrant":
        """`call(weights[i], outputs[i])` for each copy of the weights. `error` judges one output."""
        calls = [partial(call, w, out) for w, out in zip(weights, outputs, strict=True)]
        return Entrant(calls, outputs, lambda: error(outputs[0]) if all_same(outputs) else math.inf)


@dataclass(frozen=True)
class Comparison:
    """The first entrant is the one that the others are compared with."""

    name: str
    microseconds: dict[str, float]
    launches: dict[str, int]
    errors: dict[str, float]

    @property
    def ratios(self) -> dict[str, float]:
        (_, first), *others = self.microseconds.items()
        return {name: first / time for name, time in others}

    @property
    def wrong(self) -> list[str]:
        return [name for name, error in self.errors.items() if not error <= 1]


Tables = Iterator[tuple[str, list[Comparison]]]
"""A suite's results: titles, each with its rows."""


def compare(name: str, entrants: dict[str, Entrant], setting: Setting) -> Comparison:
    if setting.on_gpu:
        times = [time_on_gpu(e.calls, partial(poison, e.outputs)) for e in entrants.values()]
    else:
        outputs = [out for e in entrants.values() for out in e.outputs]
        times = time_in_turns([e.calls for e in entrants.values()], partial(poison, outputs))
    errors = {key: e.error() for key, e in entrants.items()}
    launches = {key: count_launches(e.calls[0]) for key, e in entrants.items()} if setting.on_gpu else {}
    return Comparison(name, dict(zip(entrants, times, strict=True)), launches, errors)
