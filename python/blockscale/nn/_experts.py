"""The experts of a mixture-of-experts layer."""

import torch

from blockscale._experts import moe
from blockscale._qtensor import QTensor
from blockscale.nn._weight import Weight, bias_for, checked_weight


class Experts(torch.nn.Module):
    """`moe` with its weights. The arguments are those of that function; the weights are copied, and may be freed."""

    def __init__(
        self,
        gate_up: QTensor,
        down: QTensor,
        activation: str = "swiglu",
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        limit: float | None = None,
    ) -> None:
        super().__init__()
        self.gate_up, self.down = Weight(checked_weight("gate_up", gate_up)), Weight(checked_weight("down", down))
        if len(down.shape) != 3:
            raise ValueError(f"down has shape {down.shape}; expected (experts, hidden size, intermediate size)")
        self.num_experts, hidden, intermediate = down.shape
        if gate_up.shape != (expected := (self.num_experts, 2 * intermediate, hidden)):
            raise ValueError(f"gate_up has shape {gate_up.shape}; expected {expected}, to go with down")
        self.gate_up_bias = bias_for(self.gate_up, "gate_up_bias", gate_up_bias)
        self.down_bias = bias_for(self.down, "down_bias", down_bias)
        self.activation, self.limit = activation, limit

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """`x` is `[..., hidden size]`, and the others are `[..., k]`."""
        return self._layer(x, topk_ids, topk_weights, None)

    def extra_repr(self) -> str:
        return self.activation + ("" if self.limit is None else f", limit={self.limit}")

    def _layer(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, out_dtype: torch.dtype | None
    ) -> torch.Tensor:
        y: torch.Tensor = moe(
            x.contiguous(),
            self.gate_up.prepared,
            self.down.prepared,
            topk_ids.contiguous(),
            topk_weights.contiguous(),
            self.activation,
            self.gate_up_bias,
            self.down_bias,
            self.limit,
            out_dtype=out_dtype,
        )
        return y
