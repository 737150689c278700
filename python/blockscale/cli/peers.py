"""Other ways to compute a benchmark's products. Each is given the same values, in the form that suits it best."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import blockscale as bs
from blockscale._arrays import Array
from blockscale._reference import plain_scales
from blockscale.cli.cases import Case

Call = Callable[[], object]
Peer = Callable[[Case, Sequence[bs.QTensor], Sequence[bs.QTensor], Array], list[Call]]
"""From a case, its operands and an output of all groups' rows: the peer's variants, of which the fastest counts."""


def _numpy(case: Case, a: Sequence[bs.QTensor], b: Sequence[bs.QTensor], out: Array) -> list[Call]:
    import numpy as np

    def multiply() -> None:
        for x, w, c in zip(a, b, np.split(out, list(accumulate(case.ms))[:-1]), strict=True):
            np.matmul(bs.dequantize(x), bs.dequantize(w).T, out=c)

    return [multiply]


def _bf16(operands: Sequence[bs.QTensor]) -> Array:
    import torch

    return torch.cat([bs.dequantize(q, "bfloat16") for q in operands])


def _torch(case: Case, a: Sequence[bs.QTensor], b: Sequence[bs.QTensor], out: Array) -> list[Call]:
    import torch

    x, w = _bf16(a), _bf16(b).view(len(b), case.n, case.k).transpose(1, 2)
    groups = list(zip(x.split(case.ms), w, out.split(case.ms), strict=True))
    variants: list[Call] = [lambda: [torch.mm(rows, weights, out=c) for rows, weights, c in groups]]
    if len(b) > 1 and case.n % 8 == 0:
        ends = torch.tensor(list(accumulate(case.ms)), dtype=torch.int32, device=x.device)
        variants.append(partial(torch._grouped_mm, x, w, ends))
    return variants


def _humming(case: Case, a: Sequence[bs.QTensor], b: Sequence[bs.QTensor], out: Array) -> list[Call]:
    import torch
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    grouped = len(b) > 1
    config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    layer = HummingLayer(case.n, case.k, config, num_experts=len(b) if grouped else None, torch_dtype=torch.bfloat16)
    layer = layer.to(out.device)
    layer.weight.copy_(torch.stack([q.data for q in b]).view_as(layer.weight))
    layer.weight_scale.view(torch.uint8).copy_(torch.stack([plain_scales(q) for q in b]).view_as(layer.weight_scale))
    layer.weight_scale_2.fill_(1)
    layer.transform()
    kind = "grouped_contiguous" if grouped else "dense"
    # What its heuristics choose for this M. Left alone, it would first compile a kernel for every other M too.
    tuning = get_heuristics_config(layer.humming_config, sum(case.ms), gemm_type=kind)
    options: dict[str, Any] = {"compute_config": {"gemm_type": kind}, "tuning_config": tuning}
    if grouped:
        options["expert_layout"] = torch.tensor([0, *accumulate(case.ms)], device=out.device)
    return [partial(layer, _bf16(a), out, **options)]


def installed_peers(device: bs.Device) -> dict[str, tuple[Peer, str]]:
    """Each peer that can run on a device, and what it is."""
    if device.name == "cpu":
        return {"numpy": (_numpy, f"dequantize, then the FP32 product of NumPy {metadata.version('numpy')}")}
    peers: dict[str, tuple[Peer, str]] = {
        "bf16": (_torch, f"PyTorch {metadata.version('torch')} on weights expanded beforehand; mm or _grouped_mm")
    }
    if find_spec("humming") is not None:
        version = metadata.version("humming-kernels")
        peers["humming"] = _humming, f"humming-kernels {version}, its defaults; BF16 activations, repacked weights"
    return peers
