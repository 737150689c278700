"""Quantizes a model's files, a tensor at a time."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from blockscale import _quantize
from blockscale._ignore import HEAD
from blockscale._qtensor import QTensor
from blockscale.checkpoints import _layouts
from blockscale.checkpoints._files import CONFIG, Checkpoint, Entry, open_checkpoint, refuse
from blockscale.checkpoints._layers import Layer, find_layers, has_gpt_oss_experts, split_experts
from blockscale.checkpoints._output import Shards, copy_companions, refuse_existing, staged, write_json
from blockscale.checkpoints._schemes import BY_FORMAT, NVFP4, Scheme
from blockscale.checkpoints._settings import find_settings
from blockscale.checkpoints._weights import find_weights

_FUSED_BY_SERVERS = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
"""Servers join these layers and keep one NVFP4 global scale for all, which is right only if they share it."""


@dataclass(frozen=True)
class Outcome:
    """What became of a layer."""

    module: str
    shape: tuple[int, ...]
    error: float | None
    """The norm of the change to its weights, as a share of their norm. None if it was kept."""
    kept: str | None = None
    """Why it was not quantized."""


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: str,
    *,
    ignore: Sequence[str] = (),
    shard_bytes: int = 2 * 10**9,
    progress: Callable[[Sequence[str]], Iterable[str]] = iter,
) -> list[Outcome]:
    """Writes a copy of a model with its linear layers and experts quantized, and returns what became of each layer.

    Args:
        model: An unquantized checkpoint, given as to `blockscale.load`.
        out: A folder that does not exist yet. It appears only once it is complete.
        format: Any of `blockscale.quantize`'s. MXFP6 is written in Quark's layout, gpt-oss's experts in their own, and
            all else in that of compressed-tensors.
        ignore: Names or shell patterns of more modules to keep as they are, with all that is inside them.
        shard_bytes: The most that a file holds, unless one layer is larger. That much is also held in memory.
        progress: Wraps the list of the tensors' names, as `tqdm` does.
    """
    if format not in BY_FORMAT:
        raise ValueError(f"format is {format!r}; expected one of {', '.join(BY_FORMAT)}")
    if shard_bytes <= 0:
        raise ValueError(f"shard_bytes is {shard_bytes}; expected a positive number")
    scheme, out = BY_FORMAT[format], Path(out).expanduser()
    refuse_existing(out)
    with open_checkpoint(model) as checkpoint:
        _refuse_quantized(checkpoint)
        quantizer = _Quantizer(checkpoint, scheme, find_layers(checkpoint, scheme, ignore))
        with staged(out) as folder:
            shards = Shards(folder, shard_bytes)
            for name in progress(list(checkpoint.entries)):
                shards.add(quantizer.convert(checkpoint.entries[name]))
            shards.finish()
            copy_companions(checkpoint, folder)
            write_json(folder / CONFIG, checkpoint.config | {"quantization_config": quantizer.settings()})
    return quantizer.outcomes


def _refuse_quantized(checkpoint: Checkpoint) -> None:
    advice = "is already quantized; expected the original model, as quantizing twice adds up the errors"
    if found := find_settings(checkpoint):
        raise refuse(found[0], f"says that the model {advice}")
    if weights := find_weights(checkpoint):
        raise weights[0].codes.refuse(advice)


class _Quantizer:
    """Gives the tensors that replace each of a model's, and keeps the record."""

    def __init__(self, checkpoint: Checkpoint, scheme: Scheme, layers: dict[str, Layer]) -> None:
        self._scheme = scheme
        self._layers = layers
        self._gpt_oss = has_gpt_oss_experts(checkpoint, layers)
        self._largest: dict[str, float] = {}
        self.outcomes: list[Outcome] = []

    def convert(self, entry: Entry) -> dict[str, torch.Tensor]:
        layer = self._layers.get(entry.name)
        if layer is None or layer.kept:
            if layer is not None:
                self.outcomes.append(Outcome(layer.module, entry.shape, None, layer.kept))
            return {entry.name: entry.read()}
        weights = entry.read()
        self._largest[entry.name] = _largest_of(weights, entry)
        if not layer.fused:
            return self._linear(layer.module, weights, self._shared_largest(layer))
        if self._gpt_oss:
            experts = [self._matrix(f"{layer.module}.{e}", w.T.contiguous()) for e, w in enumerate(weights)]
            return _layouts.gpt_oss_tensors(layer.module, experts)
        tensors: dict[str, torch.Tensor] = {}
        for modules in split_experts(layer, weights):
            largest = max(_largest_of(matrix, entry) for matrix in modules.values())
            for module, matrix in modules.items():
                tensors |= self._linear(module, matrix, largest)
        return tensors

    def settings(self) -> dict[str, Any]:
        # A tied head has no tensor, but readers must still be told to leave it.
        kept = sorted({HEAD, *(layer.owner for layer in self._layers.values() if layer.kept)})
        return _layouts.gpt_oss_settings(kept) if self._gpt_oss else _layouts.linear_settings(self._scheme, kept)

    def _shared_largest(self, layer: Layer) -> float:
        """The largest magnitude of the layers that share this one's global scale."""
        parent, dot, leaf = layer.module.rpartition(".")
        family = next((names for names in _FUSED_BY_SERVERS if leaf in names and self._scheme is NVFP4), (leaf,))
        siblings = filter(None, (self._layers.get(f"{parent}{dot}{name}.weight") for name in family))
        entries = [sibling.entry for sibling in siblings if not sibling.kept]
        for entry in entries:
            if entry.name not in self._largest:
                self._largest[entry.name] = _largest_of(entry.read(), entry)
        return max(self._largest[entry.name] for entry in entries)

    def _linear(self, module: str, weights: torch.Tensor, largest: float) -> dict[str, torch.Tensor]:
        divisor = None
        if self._scheme is NVFP4:  # the file holds the divisor, so that is what the codes must be made with
            divisor = torch.tensor([6 * 448 / max(largest, 2**-107) if largest else 1], dtype=torch.float32)
        return _layouts.linear_tensors(module, self._matrix(module, weights, divisor), divisor)

    def _matrix(self, module: str, weights: torch.Tensor, divisor: torch.Tensor | None = None) -> QTensor:
        inverse = None if divisor is None else divisor.item()
        q = _quantize.quantize(weights, self._scheme.format, inverse_global_scale=inverse)
        change = _norm(_quantize.dequantize(q).sub_(weights))
        self.outcomes.append(Outcome(module, q.shape, change and change / _norm(weights)))
        return q


def _largest_of(weights: torch.Tensor, entry: Entry) -> float:
    least, most = (bound.item() for bound in torch.aminmax(weights))
    if not (math.isfinite(least) and math.isfinite(most)):
        raise entry.refuse("has NaN or infinity; expected finite weights")
    return max(-least, most)


def _norm(matrix: torch.Tensor) -> float:
    """In FP64, which cannot overflow, and a few rows at a time, to save memory."""
    return math.hypot(
        *(torch.linalg.vector_norm(rows, dtype=torch.float64).item() for rows in torch.split(matrix, 256))
    )
