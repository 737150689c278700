"""Other ways to compute a benchmark's products. Each is given the same values, in the form that suits it best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import numpy as np

import blockscale as bs
from blockscale._arrays import Array
from blockscale._reference import plain_scales
from blockscale.cli.cases import Case

Call = Callable[[], object]
Operands = Sequence[Any]
Contender = Callable[[Array], list[Call]]
"""From an output of all groups' rows: the variants, of which the fastest counts, on a new copy of the weights."""


@dataclass(frozen=True)
class Peer:
    enter: Callable[[Case, Operands, Operands], Contender]
    description: str
    takes: Callable[[str, str], bool] = lambda a, b: True
    """Whether it multiplies a kind of activations by a format of weights."""


def _expand(x: Any, dtype: str = "float32") -> Array:
    if isinstance(x, bs.QTensor):
        return bs.dequantize(x, dtype)
    return x.astype(dtype, copy=False) if isinstance(x, np.ndarray) else x.bfloat16()


def _numpy(case: Case, a: Operands, b: Operands) -> Contender:
    def multiply(out: Array) -> None:
        for x, w, c in zip(a, b, np.split(out, list(accumulate(case.ms))[:-1]), strict=True):
            np.matmul(_expand(x), _expand(w).T, out=c)

    return lambda out: [partial(multiply, out)]


def _numpy_expanded(case: Case, a: Operands, b: Operands) -> Contender:
    return _numpy(case, [_expand(x) for x in a], [_expand(w) for w in b])


def _bf16(operands: Operands) -> Array:
    import torch

    return torch.cat([_expand(x, "bfloat16") for x in operands])


def _torch(case: Case, a: Operands, b: Operands) -> Contender:
    import torch

    x = _bf16(a)

    def variants(out: Array) -> list[Call]:
        w = _bf16(b).view(len(b), case.n, case.k).transpose(1, 2)
        groups = list(zip(x.split(case.ms), w, out.split(case.ms), strict=True))
        calls: list[Call] = [lambda: [torch.mm(rows, weights, out=c) for rows, weights, c in groups]]
        if len(b) > 1 and case.n % 8 == 0:
            ends = torch.tensor(list(accumulate(case.ms)), dtype=torch.int32, device=x.device)
            calls.append(partial(torch._grouped_mm, x, w, ends))
        return calls

    return variants


def _scaled_mm(case: Case, a: Operands, b: Operands) -> Contender:
    import torch

    def product(x: bs.QTensor, w: bs.QTensor, c: Array) -> Call:
        codes = x.data.view(torch.float8_e4m3fn), w.data.clone().view(torch.float8_e4m3fn).T
        scales: tuple[Any, Any] = x.global_scale, w.global_scale
        if x.scales is not None and w.scales is not None:
            scales = x.scales.T.contiguous().T, w.scales.T  # it wants both column-major
        return partial(torch._scaled_mm, *codes, *scales, out_dtype=c.dtype, out=c)

    def variants(out: Array) -> list[Call]:
        products = list(map(product, a, b, out.split(case.ms)))
        return [lambda: [call() for call in products]]

    return variants


def _humming(case: Case, a: Operands, b: Operands) -> Contender:
    import torch
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    nvfp4 = b[0].format == "nvfp4"
    scaling: dict[str, Any] = {}
    if getattr(a[0], "format", None) == "fp8":
        x = torch.cat([q.data for q in a]).view(torch.float8_e4m3fn)
        scaling["input_scale"] = torch.cat([q.global_scale.expand(q.shape[0], 1) for q in a])
    else:
        x = _bf16(a)
    experts, kind = (len(b), "grouped_contiguous") if len(b) > 1 else (None, "dense")

    def variants(out: Array) -> list[Call]:
        config = {"quant_method": "modelopt", "quant_algo": "nvfp4"} if nvfp4 else {"quant_method": "mxfp4"}
        inputs = {"dtype": "float8e4m3"} if scaling else None
        layer = HummingLayer(
            case.n,
            case.k,
            config,
            input_config=inputs,
            pad_n_to_multiple=128,
            num_experts=experts,
            torch_dtype=torch.bfloat16,
        )
        layer.to(out.device)
        layer.weight.copy_(torch.stack([q.data for q in b]).view_as(layer.weight))
        scales = layer.weight_scale.view(torch.uint8)
        scales.copy_(torch.stack([plain_scales(q) for q in b]).view_as(scales))
        if nvfp4:
            layer.weight_scale_2.fill_(1)
        layer.transform()
        # What its heuristics choose for this M. Left alone, it would first compile a kernel for every other M too.
        tuning = get_heuristics_config(layer.humming_config, sum(case.ms), gemm_type=kind)
        options: dict[str, Any] = {"compute_config": {"gemm_type": kind}, "tuning_config": tuning}
        if experts:
            options["expert_layout"] = torch.tensor([0, *accumulate(case.ms)], device=out.device)
        return [partial(layer, x, out, **scaling, **options)]

    return variants


REFERENCES = ("bf16", "fp32")
"""These read weights that were expanded beforehand, so they do less than the others."""


def installed_peers(device: bs.Device) -> dict[str, Peer]:
    """Each peer that can run on a device."""
    if device.name == "cpu":
        product = f"the FP32 product of NumPy {metadata.version('numpy')}"
        return {
            "numpy": Peer(_numpy, f"dequantize, then {product}"),
            "fp32": Peer(_numpy_expanded, f"{product}, on weights expanded beforehand"),
        }
    pytorch = f"PyTorch {metadata.version('torch')}"
    peers = {
        "bf16": Peer(_torch, f"{pytorch} on weights expanded beforehand; mm or _grouped_mm"),
        "scaled_mm": Peer(
            _scaled_mm, f"{pytorch}, _scaled_mm for each group", lambda a, b: a == b and b.startswith("fp8")
        ),
    }
    if find_spec("humming") is not None:
        version = metadata.version("humming-kernels")
        what = f"humming-kernels {version}, its defaults; BF16 or FP8 activations, repacked weights"
        peers["humming"] = Peer(_humming, what, lambda a, b: b in ("nvfp4", "mxfp4"))
    return peers
