"""Layers whose weights are spread over the ranks of a process group. Each takes the whole weight and keeps its part."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from blockscale._qtensor import QTensor
from blockscale._quant import Quant
from blockscale._shards import block_of, even_sizes, split
from blockscale.nn._experts import Experts
from blockscale.nn._linear import Linear
from blockscale.nn._weight import checked_weight


class _Share:
    """What this rank keeps of one dimension of a weight."""

    def __init__(self, argument: str, q: QTensor, dim: int, sizes: Sequence[int] | None, group: Any) -> None:
        checked_weight(argument, q)
        self.rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group lacks this process; expected a group that it belongs to")
        if sizes is None:
            # N is cut as K would be, so that one layer's outputs are on the rank that the next layer needs them on.
            sizes = even_sizes(q.shape[dim], 1 if dim == 0 else block_of(q)[1], ranks)
        if len(sizes) != ranks:
            raise ValueError(f"sizes has {len(sizes)} items; expected {ranks}, one for each rank")
        self.dim, self.sizes = dim, list(sizes)
        self.start = sum(self.sizes[: self.rank])

    def of_weight(self, q: QTensor) -> QTensor:
        return split(q, self.sizes, self.dim)[self.rank]

    def of_bias(self, argument: str, bias: torch.Tensor | None) -> torch.Tensor | None:
        if bias is None:
            return None
        if bias.shape[:1] != (sum(self.sizes),):
            raise ValueError(f"{argument} has shape {tuple(bias.shape)}; expected {sum(self.sizes)} rows in all")
        return bias.narrow(0, self.start, self.sizes[self.rank])


class ColumnParallelLinear(Linear):
    """A `Linear` of which each rank has some of the outputs: a cut along N.

    Args:
        group: By default that of all processes.
        sizes: How many outputs each rank has. By default they are cut as `RowParallelLinear` cuts inputs.
        gather_output: If False, each rank returns only its own outputs, and nothing is sent.
    """

    def __init__(
        self,
        weight: QTensor,
        bias: torch.Tensor | None = None,
        quantize_a: str | Quant | None = None,
        input_scale: torch.Tensor | float | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        sizes: Sequence[int] | None = None,
        gather_output: bool = True,
    ) -> None:
        share = _Share("weight", weight, -2, sizes, group)
        super().__init__(share.of_weight(weight), share.of_bias("bias", bias), quantize_a, input_scale)
        self.group, self.sizes, self.gather_output = group, share.sizes, gather_output

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self._product(x, None)
        if not self.gather_output:
            return y
        if self.out_features != max(self.sizes):  # a collective takes one size
            y = torch.nn.functional.pad(y, (0, max(self.sizes) - self.out_features))
        parts = [torch.empty_like(y) for _ in self.sizes]
        dist.all_gather(parts, y, self.group)
        return torch.cat([part[..., :size] for part, size in zip(parts, self.sizes, strict=True)], -1)


class RowParallelLinear(Linear):
    """A `Linear` of which each rank has some of the inputs: a cut along K. The ranks' sums are added in FP32.

    Args:
        bias: Only the first rank keeps it.
        group: By default that of all processes.
        sizes: How many inputs each rank has, in whole blocks. By default as equal as can be.
        split_input: If False, each rank is given only its own inputs.
    """

    def __init__(
        self,
        weight: QTensor,
        bias: torch.Tensor | None = None,
        quantize_a: str | Quant | None = None,
        input_scale: torch.Tensor | float | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        sizes: Sequence[int] | None = None,
        split_input: bool = True,
    ) -> None:
        share = _Share("weight", weight, -1, sizes, group)
        super().__init__(share.of_weight(weight), bias, quantize_a, input_scale)
        if share.rank != 0:
            self.register_parameter("bias", None)
        self.group, self.sizes, self.split_input, self._start = group, share.sizes, split_input, share.start

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.split_input:
            if x.shape[-1] != sum(self.sizes):
                raise ValueError(f"x has K = {x.shape[-1]}; expected {sum(self.sizes)}, since split_input is True")
            x = x.narrow(-1, self._start, self.in_features)
        y = self._product(x, torch.float32)
        dist.all_reduce(y, group=self.group)
        return y.to(x.dtype)


class ParallelExperts(Experts):
    """`Experts` of which each rank has some. All ranks are given the same tokens, and their sums are added in FP32.

    Args:
        group: By default that of all processes.
        sizes: How many experts each rank has. By default as equal as can be.
    """

    def __init__(
        self,
        gate_up: QTensor,
        down: QTensor,
        activation: str = "swiglu",
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        limit: float | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        sizes: Sequence[int] | None = None,
    ) -> None:
        share = _Share("gate_up", gate_up, 0, sizes, group)
        biases = share.of_bias("gate_up_bias", gate_up_bias), share.of_bias("down_bias", down_bias)
        super().__init__(share.of_weight(gate_up), share.of_weight(down), activation, *biases, limit)
        self.group, self.sizes, self._start = group, share.sizes, share.start

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        y = self._layer(x, topk_ids - self._start, topk_weights, torch.float32)  # other ranks' ids fall out of range
        dist.all_reduce(y, group=self.group)
        return y.to(x.dtype)
