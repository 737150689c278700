"""`blockscale demo`"""

from functools import partial
from typing import Annotated

import typer

import blockscale as bs
from blockscale._reference import error_ratio
from blockscale.cli.cases import GPUMODE
from blockscale.cli.output import console, print_table, with_progress
from blockscale.cli.places import Random, choose_device, obstacle
from blockscale.cli.timing import time_on_cpu, time_on_gpu


def demo(device: Annotated[str | None, typer.Option(help="cpu or cuda:N. By default, the best.")] = None) -> None:
    """Quantize random matrices to NVFP4, multiply the four GPU MODE shapes, and check them against FP64."""
    chosen = choose_device(device)
    for other in bs.devices():
        if reason := obstacle(other):
            console.print(f"Not using {other.name} ({other.product}): {reason}.")
    console.print(f"Grouped NVFP4 products on {chosen.name} ({chosen.product}), back end {chosen.backends[0]}")

    random = Random(chosen)
    rows, worst = [], 0.0
    for case in with_progress("Quantizing, multiplying and checking", GPUMODE):
        a = [bs.quantize(random.normal(m, case.k), "nvfp4", scale_layout="interleaved") for m in case.ms]
        b = [bs.quantize(random.normal(case.n, case.k), "nvfp4", scale_layout="interleaved") for _ in case.ms]
        c = bs.grouped_gemm(a, b, out_dtype="float16")
        time = (time_on_cpu if chosen.name == "cpu" else time_on_gpu)([partial(bs.grouped_gemm, a, b, c)])
        error = max(map(error_ratio, c, a, b))
        worst = max(worst, error)
        sizes = map(str, (len(case.ms), sum(case.ms), case.n, case.k))
        rate = f"{case.operations / time / 1e3:,.0f}"
        rows.append((case.name, *sizes, f"{time:,.1f}", rate, f"{error:.2f}", "ok" if error <= 1 else "WRONG"))

    print_table(("case", "groups", "total M", "N", "K", "time (µs)", "GFLOP/s", "error", "check"), rows)
    console.print("error: the worst element's distance from FP64, as a share of the promised bound.")
    console.print("These times reuse warm caches; `blockscale bench` measures with cold ones.")
    if worst > 1:
        raise typer.Exit(1)
