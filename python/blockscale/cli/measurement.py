"""Times one case, and checks what the timed calls wrote."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

import blockscale as bs
from blockscale._arrays import Array, empty, is_array, namespace
from blockscale._reference import decode, error_ratio, is_for_fp8_cores, widen
from blockscale.cli.buffers import all_same, cold_copies, own_copy, poison, stored_bytes
from blockscale.cli.cases import Case
from blockscale.cli.peers import Call, Peer
from blockscale.cli.places import Random
from blockscale.cli.suites import Suite
from blockscale.cli.timing import time_host, time_in_turns, time_on_gpu

H100_BYTES_PER_US = 3.05e6
H100_OPERATIONS_PER_US = 800e6
H100_FP8_OPERATIONS_PER_US = 1400e6
FLOOR = "an H100's: the bytes at 3.05 TB/s or the operations at 800 TFLOP/s (1400 for FP8), whichever is longer"
PEER_TOLERANCE = 0.01
"""Of the norm. Peers round to BF16, some of them more than once."""
PEER_COLUMNS = 512
"""How many of a peer's columns are checked."""
TILE_TOKENS = (16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
BEST_TILE = "the quickest of the planner's own choice and up to ten bounds on a tile's tokens"


@dataclass
class Result:
    case: Case
    microseconds: dict[str, float] = field(default_factory=dict)
    host_microseconds: float | None = None
    error: float = 0.0
    """The worst element's distance from FP64, as a share of the promised bound."""
    peer_failures: dict[str, str] = field(default_factory=dict)
    plan: str = ""


class Measurement:
    """One case's operands, and the contenders' turns at them."""

    def __init__(self, suite: Suite, case: Case, device: bs.Device, layout: str) -> None:
        self.suite, self.case, self.result = suite, case, Result(case)
        self.on_gpu = device.name != "cpu"
        random = Random(device)
        self.a = [random.activations(suite.a, m, case.k, layout) for m in case.ms]
        self.b = [random.operand(suite.b, case.n, case.k, layout) for _ in case.ms]
        self.copies = cold_copies(self.b) if self.on_gpu else 1

    def run(self, backend: str | None, peers: dict[str, Peer], tiles: bool = False) -> Result:
        result = self.result
        outputs = [[self._output(m, self._dtype()) for m in self.case.ms] for _ in range(self.copies)]
        calls = [self._our_call(out, backend) for out in outputs]
        spoil = partial(poison, [c for out in outputs for c in out])
        if self.on_gpu:
            result.microseconds["blockscale"] = time_on_gpu(calls, spoil)
        else:
            self._alternate_on_cpu(calls, spoil, peers)
        same = all(map(all_same, zip(*outputs, strict=True)))
        result.error = max(map(error_ratio, outputs[0], self.a, self.b)) if same else math.inf
        result.plan = bs.explain_grouped_gemm(self.a, self._weights(), backend=backend)
        if self.on_gpu:
            result.host_microseconds = time_host(calls[0])
            if tiles:
                result.microseconds["best tile"] = min(result.microseconds["blockscale"], *self._time_tiles(calls))
            for name, peer in peers.items():
                with self._failure_noted(name):
                    result.microseconds[name] = min(map(time_on_gpu, self._peer_variants(peer)))
            result.microseconds["floor"] = self._h100_floor(outputs[0])
        return result

    def _dtype(self) -> str:
        if not self.on_gpu:
            return "float32"
        return "float16" if self.suite.a in ("nvfp4", "float16") else "bfloat16"

    def _output(self, rows: int, dtype: str) -> Array:
        return empty(self.b[0].data, (rows, self.case.n), dtype)

    def _weights(self) -> list[Any]:
        return [own_copy(q, self.suite.prepared) for q in self.b]

    def _our_call(self, out: Sequence[Array], backend: str | None) -> Call:
        # A keyword makes `partial` copy a dictionary, which would count as the host's time.
        forced: dict[str, Any] = {} if backend is None else {"backend": backend}
        if len(out) == 1:
            return partial(bs.gemm, self.a[0], self._weights()[0], out[0], **forced)
        return partial(bs.grouped_gemm, self.a, self._weights(), out, **forced)

    def _time_tiles(self, calls: Sequence[Call]) -> Iterator[float]:
        """From the widest down, until they are hopeless. For FP8 by FP8 the hint may bound rows of b."""
        is_fp8_pair = self.suite.a.startswith("fp8") and self.suite.b.startswith("fp8")
        rows = max(*self.case.ms, self.case.n if is_fp8_pair else 0)
        bounds = [bound for bound, below in pairwise((*TILE_TOKENS[::-1], 0)) if below < rows]
        best = math.inf
        for bound in bounds:
            yield (time := time_on_gpu([partial(call, tile=(0, bound)) for call in calls]))  # type: ignore[call-arg]
            if time > 1.5 * (best := min(best, time)):
                return

    def _alternate_on_cpu(self, ours: Sequence[Call], spoil: Call, peers: dict[str, Peer]) -> None:
        contenders = {"blockscale": ours}
        for name, peer in peers.items():
            with self._failure_noted(name):
                (contenders[name],) = self._peer_variants(peer)
        self.result.microseconds |= zip(contenders, time_in_turns([*contenders.values()], spoil), strict=True)

    @contextmanager
    def _failure_noted(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a peer may refuse a shape in any way, and the other figures still stand
            self.result.peer_failures[name] = f"{type(error).__name__}: {error}"

    def _peer_variants(self, peer: Peer) -> list[Sequence[Call]]:
        """For each of its variants, checked, a call on each copy of the weights."""
        outputs = [
            self._output(sum(self.case.ms), "bfloat16" if self.on_gpu else "float32") for _ in range(self.copies)
        ]
        variants: list[Sequence[Call]] = [*zip(*map(peer.enter(self.case, self.a, self.b), outputs), strict=True)]
        for calls in variants:
            self._check_peer(calls[0], outputs[0])
        return variants

    @cached_property
    def _sample(self) -> tuple[list[int], Array]:
        """Some columns from across the output, and their exact values."""
        columns = np.linspace(0, self.case.n - 1, min(self.case.n, PEER_COLUMNS), dtype=int).tolist()
        exact = [decode(x) @ decode(w, columns).T for x, w in zip(self.a, self.b, strict=True)]
        return columns, namespace(exact[0]).concat(exact)

    def _check_peer(self, call: Call, out: Array) -> None:
        poison([out])
        returned: Any = call()
        columns, exact = self._sample
        got = widen((returned if is_array(returned) else out)[:, columns], out)
        norm = namespace(out).linalg.norm
        if not (error := float(norm(got - exact) / norm(exact))) <= PEER_TOLERANCE:
            raise RuntimeError(f"its result is wrong, by {error:.2g} of the norm")

    def _h100_floor(self, out: Sequence[Array]) -> float:
        fp8 = is_for_fp8_cores(self.suite.a, self.suite.b)
        operations = self.case.operations / (H100_FP8_OPERATIONS_PER_US if fp8 else H100_OPERATIONS_PER_US)
        return max(stored_bytes([*self.a, *self.b, *out]) / H100_BYTES_PER_US, operations)
