"""A linear layer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from blockscale._products import gemm
from blockscale._qtensor import QTensor
from blockscale._quant import Quant, as_quant, export_quant
from blockscale._shards import k_multiple
from blockscale.nn._weight import Weight, bias_for, checked_weight, move_exactly


class Linear(torch.nn.Module):
    """`x @ weight.T + bias`, in the type of `x`: bfloat16 or float16, and on the CPU or with `quantize_a` also float32.

    Args:
        weight: `[N, K]`, in any format. It is copied, and may then be freed.
        bias: `[N]`.
        quantize_a: As for `gemm`. By default activations are used as they are.
        input_scale: A calibrated global scale for `quantize_a`, as a multiplier. Without it each row gets its own.
    """

    input_scale: torch.Tensor | None

    def __init__(
        self,
        weight: QTensor,
        bias: torch.Tensor | None = None,
        quantize_a: str | Quant | None = None,
        input_scale: torch.Tensor | float | None = None,
    ) -> None:
        super().__init__()
        self.weight = Weight(checked_weight("weight", weight))
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {weight.shape}; expected (N, K)")
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", bias_for(self.weight, "bias", bias))
        self.quantize_a = None if quantize_a is None else _checked_quant(quantize_a, self.in_features)
        if input_scale is not None:
            if not takes_input_scale(self.quantize_a):
                raise ValueError(
                    f"quantize_a is {quantize_a!r}; expected nvfp4 or fp8 with no global scale, to use input_scale"
                )
            input_scale = _checked_scale("input_scale", input_scale).to(self.weight.device)
        self.register_buffer("input_scale", input_scale)
        self._bind_input_scale()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._product(x, None)

    def extra_repr(self) -> str:
        activations = "" if self.quantize_a is None else f", quantize_a={self.quantize_a.format}"
        return f"bias={self.bias is not None}{activations}"

    def _product(self, x: torch.Tensor, out_dtype: torch.dtype | None) -> torch.Tensor:
        # Module.__getattr__ would cost a microsecond for each of the two.
        weight, bias = self._modules["weight"], self._parameters["bias"]
        y: torch.Tensor = gemm(
            x.contiguous(),
            weight.prepared,  # type: ignore[union-attr]
            out_dtype=out_dtype,
            bias=bias,
            quantize_a=self.quantize_a,
        )
        return y

    def _bind_input_scale(self) -> None:
        if self.quantize_a is not None and self.input_scale is not None:
            self.quantize_a = replace(self.quantize_a, global_scale=self.input_scale)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Linear":
        def sparing_the_scale(part: torch.Tensor) -> torch.Tensor:
            return move_exactly(fn, part) if id(part) == id(self.input_scale) else fn(part)

        super()._apply(sparing_the_scale, recurse)  # type: ignore[no-untyped-call]
        self._bind_input_scale()
        return self

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *others: Any) -> None:
        key = prefix + "input_scale"
        if self.input_scale is not None and key in state_dict:
            state_dict = {**state_dict, key: _checked_scale(key, state_dict[key])}
        super()._load_from_state_dict(state_dict, prefix, *others)
        self._bind_input_scale()


def takes_input_scale(quantize_a: Quant | None) -> bool:
    return (
        quantize_a is not None
        and quantize_a.format in ("nvfp4", "fp8")
        and quantize_a.global_scale is None
        and quantize_a.inverse_global_scale is None
    )


def _checked_quant(quantize_a: str | Quant, k: int) -> Quant:
    """Checked now, since by the first product a whole model may have been converted."""
    quant = as_quant("quantize_a", quantize_a)
    export_quant(quant)
    if k % (multiple := k_multiple(quant.format)):
        raise ValueError(f"weight has K = {k}; expected a multiple of {multiple}, as quantize_a is {quant.format}")
    return quant


def _checked_scale(name: str, scale: torch.Tensor | float) -> torch.Tensor:
    """A copy in FP32. Layers that calibration never reached have scales that would make every result 0 or NaN."""
    copy = torch.as_tensor(scale).detach().to(torch.float32, copy=True)
    if copy.numel() != 1:
        raise ValueError(f"{name} has shape {tuple(copy.shape)}; expected one value")
    limits = torch.finfo(torch.float32)
    if not limits.tiny <= copy.item() <= limits.max:
        raise ValueError(f"{name} is {copy.item():g}; expected a positive, normal, finite number")
    return copy.reshape(())
