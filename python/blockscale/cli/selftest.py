"""`blockscale selftest`"""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import typer

import blockscale as bs
from blockscale._arrays import FLOAT_TYPES, Array, empty
from blockscale._reference import ELEMENTS, decode, error_ratio, widen
from blockscale._shards import k_multiple
from blockscale.cli.output import console, print_table, with_progress
from blockscale.cli.places import Random, obstacle

_FEW_ROWS = ((1, 1, 32), (5, 131, 96), (0, 64, 64), (3, 0, 32), (2, 2, 0), (16, 40, 1056))
_MANY_ROWS = ((130, 140, 2880), (300, 258, 160), (9, 7, 80))
_LAYOUTS = ("plain", "interleaved")


def _products(device: bs.Device, backend: str, format: str) -> bool:
    random = Random(device)
    for i, (kind, shapes) in enumerate(product((format, "bfloat16", "float16"), (_FEW_ROWS, _MANY_ROWS))):
        layout, legal = _LAYOUTS[i // 2 % 2], [shape for shape in shapes if shape[2] % k_multiple(format) == 0]
        a = [random.activations(kind, m, k, layout) for m, _, k in legal]
        b = [random.operand(format, n, k, layout) for _, n, k in legal]
        c = [empty(b[0].data, (m, n), FLOAT_TYPES[i % 3]) for m, n, _ in legal]
        for poisoned in c:
            poisoned[...] = float("nan")
        bs.grouped_gemm(a, b, c, backend=backend)
        if max(map(error_ratio, c, a, b)) > 1:
            return False
    return True


def _on_cpu(array: Array) -> Array:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def _quantizers(device: bs.Device, format: str) -> bool:
    x = Random(device).normal(130, 224)
    rules = ("b12x", "torchao", "modelopt") if format == "nvfp4" else (None,)
    for rule, layout in product(rules, ("plain",) if format.startswith("fp8") else _LAYOUTS):
        q, on_cpu = (bs.quantize(values, format, rule=rule, scale_layout=layout) for values in (x, _on_cpu(x)))
        exact = decode(q)
        same_bits = np.array_equal(_on_cpu(exact), decode(on_cpu))
        decodes = (abs(widen(bs.dequantize(q), x) - exact) <= abs(exact) * 2.0**-24).all()
        near = abs(exact - x).max() <= abs(x).max() / 4  # half of the widest step, from 4 to 6, at 4 or more
        if not (same_bits and decodes and near):
            return False
    return True


def _verdict(check: Callable[[str], bool]) -> str:
    failures = [format for format in ELEMENTS if not check(format)]
    return f"FAILED for {', '.join(failures)}" if failures else "ok"


def _guards(name: str) -> list[tuple[str, str, str, str]]:
    """What `init` found. If a Blackwell back end failed there, its products above were really those of `sm80`."""
    (device,) = (device for device in bs.devices() if device.name == name)
    what = f"against sm80, at compute capability {device.compute_capability / 10} with {device.processors} processors"
    result = f"FAILED: {device.doubt}" if device.doubt else "ok"
    return [(name, device.product, f"{b} {what}", result) for b in device.backends if b in ("sm100", "sm120")]


def selftest() -> None:
    """Check every format, on every back end that this machine can run, against FP64.

    The Blackwell back ends have not run on a Blackwell GPU. If you have one, please send us the output.
    """
    checks: list[tuple[bs.Device, str, Callable[[str], bool]]] = []
    for device in bs.devices():
        if reason := obstacle(device):
            console.print(f"Skipped {device.name} ({device.product}): {reason}.")
            continue
        bs.init(device.name)
        checks += [(device, f"{name} products", partial(_products, device, name)) for name in device.backends]
        checks.append((device, "quantizers", partial(_quantizers, device)))
    results = [(d.name, d.product, what, _verdict(check)) for d, what, check in with_progress("Checking", checks)]
    for name in dict.fromkeys(device.name for device, *_ in checks):
        results += _guards(name)
    console.print(f"blockscale {bs.__version__}; formats: {', '.join(ELEMENTS)}")
    print_table(("device", "product", "check", "result"), results, labels=4)
    if any(result != "ok" for *_, result in results):
        raise typer.Exit(1)
