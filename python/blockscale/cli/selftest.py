"""`blockscale selftest`"""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import typer

import blockscale as bs
from blockscale._arrays import FLOAT_TYPES, Array, empty
from blockscale._reference import decode, error_ratio, widen
from blockscale.cli.output import console, print_table, with_progress
from blockscale.cli.places import Random, obstacle

_SHAPES = ((1, 1, 16), (5, 131, 80), (0, 64, 64), (3, 0, 32), (2, 2, 0), (130, 384, 2880), (300, 258, 512))
_FINITE_SCALES = (0, 0x7F)


def _products(device: bs.Device, backend: str) -> bool:
    random = Random(device)
    for layout, dtype, tile in product(("plain", "interleaved"), FLOAT_TYPES, ((128, 256), (256, 128))):
        a = [random.nvfp4(m, k, layout, _FINITE_SCALES) for m, _, k in _SHAPES]
        b = [random.nvfp4(n, k, layout, _FINITE_SCALES) for _, n, k in _SHAPES]
        c = [empty(a[0].data, (m, n), dtype) for m, n, _ in _SHAPES]
        for poisoned in c:
            poisoned[...] = float("nan")
        alpha = 2.0**-16  # keeps FP16 finite
        bs.grouped_gemm(a, b, c, alpha=alpha, backend=backend, tile=tile)
        if max(map(partial(error_ratio, alpha=alpha), c, a, b)) > 1:
            return False
    return True


def _on_cpu(array: Array) -> Array:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def _quantizers(device: bs.Device) -> bool:
    x = Random(device).normal(130, 208)
    for rule, layout in product(("b12x", "torchao", "modelopt"), ("plain", "interleaved")):
        q, on_cpu = (bs.quantize(values, "nvfp4", rule=rule, scale_layout=layout) for values in (x, _on_cpu(x)))
        exact = decode(q)
        same_bits = np.array_equal(_on_cpu(q.data), on_cpu.data) and np.array_equal(_on_cpu(q.scales), on_cpu.scales)
        decodes = (abs(widen(bs.dequantize(q), x) - exact) <= abs(exact) * 2.0**-24).all()
        near = abs(exact - x).max() <= abs(x).max() / 5  # half of the widest step, from 4 to 6, and a rounded scale
        if not (same_bits and decodes and near):
            return False
    return True


def selftest() -> None:
    """Check every back end that this machine can run against FP64."""
    checks: list[tuple[bs.Device, str, Callable[[], bool]]] = []
    for device in bs.devices():
        if reason := obstacle(device):
            console.print(f"Skipped {device.name} ({device.product}): {reason}.")
            continue
        checks += [(device, f"{name} products", partial(_products, device, name)) for name in device.backends]
        checks.append((device, "quantizers", partial(_quantizers, device)))
    results = [
        (d.name, d.product, what, "ok" if check() else "FAILED") for d, what, check in with_progress("Checking", checks)
    ]
    console.print(f"blockscale {bs.__version__}")
    print_table(("device", "product", "check", "result"), results, labels=4)
    if any(result != "ok" for *_, result in results):
        raise typer.Exit(1)
