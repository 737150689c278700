"""`blockscale bench`"""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import blockscale as bs
from blockscale._arrays import Array, empty, is_array, namespace
from blockscale._reference import decode, error_ratio, widen
from blockscale.cli.cases import GPUMODE, Case, parse_case
from blockscale.cli.output import console, print_table, with_progress
from blockscale.cli.peers import Call, Peer, installed_peers
from blockscale.cli.places import Random, choose_device
from blockscale.cli.timing import time_host, time_on_cpu, time_on_gpu

COLD_BYTES = 200_000_000
"""Distinct weights that a GPU's calls rotate over, so that none is in L2 when its turn comes."""
MOST_COPIES = 256
H100_BYTES_PER_US = 3.05e6
H100_OPERATIONS_PER_US = 800e6
PEER_TOLERANCE = 0.01
"""Of the norm. Peers round to BF16, some of them more than once."""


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

    def __init__(self, case: Case, device: bs.Device, layout: str) -> None:
        self.case = case
        self.on_gpu = device.name != "cpu"
        self.time = time_on_gpu if self.on_gpu else time_on_cpu
        wanted = math.ceil(COLD_BYTES / (case.weights * 9 / 16))
        copies = min(max(wanted, 2), MOST_COPIES) if self.on_gpu else 1
        operand = partial(Random(device).operand, "nvfp4", k=case.k, layout=layout)
        self.a = [operand(m) for m in case.ms]
        self.weights = [[operand(case.n) for _ in case.ms] for _ in range(copies)]

    def ours(self, backend: str | None) -> Result:
        case, a = self.case, self.a
        dtype = "float16" if self.on_gpu else "float32"
        outputs = [[empty(a[0].data, (m, case.n), dtype) for m in case.ms] for _ in self.weights]
        pairs = list(zip(self.weights, outputs, strict=True))
        calls = [partial(bs.grouped_gemm, a, b, c, backend=backend) for b, c in pairs]
        time = self.time(calls, partial(_poison, [c for copy in outputs for c in copy]))
        error = max(max(map(error_ratio, c, a, b)) for b, c in pairs)
        host = time_host(calls[0]) if self.on_gpu else None
        return Result(
            case, {"blockscale": time}, host, error, plan=bs.explain_grouped_gemm(a, pairs[0][0], backend=backend)
        )

    def peer(self, make: Peer) -> float:
        case = self.case
        shape, dtype = (sum(case.ms), case.n), "bfloat16" if self.on_gpu else "float32"
        outputs = [empty(self.a[0].data, shape, dtype) for _ in self.weights]
        copies = [make(case, self.a, b, c) for b, c in zip(self.weights, outputs, strict=True)]
        times = []
        for calls in zip(*copies, strict=True):
            times.append(self.time(calls))
            self._check_peer(calls[0], outputs[0])
        return min(times)

    def _check_peer(self, call: Call, out: Array) -> None:
        _poison([out])
        returned = call()
        module = namespace(out)
        exact = module.concat([decode(x) @ decode(w).T for x, w in zip(self.a, self.weights[0], strict=True)])
        error = module.linalg.norm(widen(returned if is_array(returned) else out, out) - exact) / module.linalg.norm(
            exact
        )
        if not error <= PEER_TOLERANCE:
            raise RuntimeError(f"its result is wrong, by {float(error):.2g} of the norm")


def _poison(arrays: Sequence[Array]) -> None:
    for array in arrays:
        array[...] = math.nan


def _h100_floor(case: Case) -> float:
    traffic = (case.weights + sum(case.ms) * case.k) * 9 / 16 + 2 * sum(case.ms) * case.n
    return max(traffic / H100_BYTES_PER_US, case.operations / H100_OPERATIONS_PER_US)


def _geometric_means(results: Sequence[Result], columns: Sequence[str]) -> dict[str, float]:
    complete = [name for name in columns if all(name in result.microseconds for result in results)]
    return {name: statistics.geometric_mean(result.microseconds[name] for result in results) for name in complete}


def _print_results(results: Sequence[Result], columns: Sequence[str]) -> None:
    def cells(times: dict[str, float]) -> list[str]:
        return [f"{times[name]:,.1f}" if name in times else "-" for name in columns]

    def host(result: Result) -> str:
        return "-" if result.host_microseconds is None else f"{result.host_microseconds:.1f}"

    rows = [(r.case.name, *cells(r.microseconds), host(r), "ok" if r.error <= 1 else "WRONG") for r in results]
    rows.append(("geometric mean", *cells(_geometric_means(results, columns)), "", ""))
    print_table(("µs a call", *columns, "host", "check"), rows)
    for result in results:
        for name, reason in result.peer_failures.items():
            console.print(f"{name} has no time for {result.case.name}: {reason}")


def bench(
    shapes: Annotated[
        list[str] | None, typer.Argument(help="G1 to G5, MxNxK, or M1,M2,...xNxK for groups. By default, G1 to G4.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda:N. By default, the best.")] = None,
    backend: Annotated[str | None, typer.Option(help="By default, the device's fastest.")] = None,
    scale_layout: Annotated[Literal["interleaved", "plain"], typer.Option()] = "interleaved",
    peers: Annotated[bool, typer.Option(help="Also time the peers that are installed.")] = True,
    explain: Annotated[bool, typer.Option(help="Print the plan of each shape.")] = False,
    json_path: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also write JSON here.")] = None,
) -> None:
    """Time grouped NVFP4 products beside their peers, and check the results of the timed calls."""
    cases = [parse_case(text) for text in shapes] if shapes else GPUMODE
    if json_path is not None and not json_path.parent.is_dir():
        raise ValueError(f"--json is {str(json_path)!r}; expected a path in a folder that exists")
    chosen = choose_device(device or ("cpu" if backend in bs.devices()[0].backends else None))
    others = installed_peers(chosen) if peers else {}
    legend = {name: description for name, (_, description) in others.items()}
    if chosen.name != "cpu":
        legend["floor"] = "an H100's: the bytes at 3.05 TB/s or the operations at 800 TFLOP/s, whichever is longer"

    results = []
    for case in with_progress("Timing", cases):
        measurement = Measurement(case, chosen, scale_layout)
        results.append(result := measurement.ours(backend))
        for name, (make, _) in others.items():
            try:
                result.microseconds[name] = measurement.peer(make)
            except Exception as error:  # a peer may refuse a shape in any way, and the other figures still stand
                result.peer_failures[name] = f"{type(error).__name__}: {error}"
        if "floor" in legend:
            result.microseconds["floor"] = _h100_floor(case)

    columns = ["blockscale", *legend]
    console.print(f"blockscale {bs.__version__} on {chosen.name} ({chosen.product}), {scale_layout} scales")
    _print_results(results, columns)
    for name, description in legend.items():
        console.print(f"{name}: {description}")
    for result in results if explain else ():
        console.print(f"\n{result.case.name}: {result.plan}", end="")
    if json_path is not None:
        report: dict[str, Any] = {"version": bs.__version__, "device": asdict(chosen), "scale_layout": scale_layout}
        report |= {"columns": legend, "results": [asdict(result) for result in results]}
        report["geometric_mean_microseconds"] = _geometric_means(results, columns)
        json_path.write_text(json.dumps(report, indent=2) + "\n")
    if any(result.error > 1 for result in results):
        raise typer.Exit(1)
