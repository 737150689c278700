"""`blockscale bench quantize`"""

from functools import partial
from typing import Any

import blockscale as bs
from blockscale._arrays import empty
from blockscale.cli.buffers import stored_bytes
from blockscale.cli.output import console, print_table, with_progress
from blockscale.cli.places import Random
from blockscale.cli.timing import time_on_cpu, time_on_gpu

K = 8192
GPU_ROWS = 16384
"""256 MiB of BF16, which is far more than L2 holds."""
CPU_ROWS = 512

CASES: dict[str, dict[str, Any]] = {
    "nvfp4, given scale": {"format": "nvfp4", "global_scale": 0.002},
    "nvfp4, row scales": {"format": "nvfp4", "global_scale": "row"},
    "nvfp4, tensor scale": {"format": "nvfp4", "global_scale": "tensor"},
    **{format: {"format": format} for format in ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8")},
    "fp8, given scale": {"format": "fp8", "global_scale": 0.015},
    "fp8, row scales": {"format": "fp8", "global_scale": "row"},
    "fp8, tensor scale": {"format": "fp8", "global_scale": "tensor"},
    "fp8_block, 1x128": {"format": "fp8_block", "block": (1, 128)},
    "fp8_block, 128x128": {"format": "fp8_block", "block": (128, 128)},
}


def bench_quantize(device: bs.Device, scale_layout: str) -> list[dict[str, Any]]:
    """Prints how near each quantizer comes to the speed of a copy, and returns the figures."""
    on_gpu = device.name != "cpu"
    time = time_on_gpu if on_gpu else time_on_cpu
    values = Random(device).normal(GPU_ROWS if on_gpu else CPU_ROWS, K)
    x, copy = (empty(values, values.shape, "bfloat16") for _ in range(2))
    x[...] = values
    copy_microseconds = time([partial(copy.__setitem__, ..., x)])
    copy_rate = 2 * x.nbytes / copy_microseconds

    def result(name: str, microseconds: float, traffic: int) -> dict[str, Any]:
        rate = traffic / microseconds
        return {
            "name": name,
            "microseconds": microseconds,
            "terabytes_per_second": rate / 1e6,
            "share_of_copy": rate / copy_rate,
        }

    results = [result("copy", copy_microseconds, 2 * x.nbytes)]
    for name, options in with_progress("Timing", [*CASES.items()]):
        layout = "plain" if options["format"].startswith("fp8") else scale_layout
        call = partial(bs.quantize, x, scale_layout=layout, **options)
        reads = 2 if options.get("global_scale") == "tensor" else 1
        results.append(result(name, time([call]), reads * x.nbytes + stored_bytes([call()])))

    console.print(f"\nquantize: {x.shape[0]} x {K} BF16 values")
    print_table(
        ("quantizer", "µs", "TB/s", "of a copy"),
        [
            (r["name"], f"{r['microseconds']:,.1f}", f"{r['terabytes_per_second']:.3g}", f"{r['share_of_copy']:.0%}")
            for r in results
        ],
    )
    console.print("Rates count the bytes read and written. A tensor scale needs the input read twice, and both count.")
    return results
