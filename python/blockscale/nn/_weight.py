"""A quantized weight as a module, which PyTorch can move, copy and save."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from blockscale._library import library
from blockscale._prepare import Prepared, prepare
from blockscale._qtensor import QTensor, refuse_operand, tag_of
from blockscale._shards import as_plain


class Weight(torch.nn.Module):
    """Holds one copy of `q`, prepared for its device. A cast to another dtype leaves it alone.

    Its state is that of a QTensor with plain scales and packed codes: `scales`, `global_scale`, and the codes under
    the name of the format, so that they cannot be loaded as another.

    Attributes:
        prepared: The `b` of a product. On the meta device it is None.
    """

    prepared: Prepared | None
    _bytes: torch.Tensor

    def __init__(self, q: QTensor) -> None:
        super().__init__()
        q = as_plain(checked_weight("q", q), packed=True)
        self.format, self.shape, self.block = q.format, q.shape, q.block
        parts = {q.format: q.data, "scales": q.scales, "global_scale": q.global_scale}
        if q.global_scale is not None:
            parts["global_scale"] = torch.as_tensor(q.global_scale, dtype=torch.float32)
        present = {name: part for name, part in parts.items() if part is not None}
        self._shapes_and_types = {name: (part.shape, part.dtype) for name, part in present.items()}
        self._hold(present, q.data.device)

    @property
    def device(self) -> torch.device:
        return self._bytes.device

    def qtensor(self) -> QTensor:
        """Returns a copy that any device and release can read."""
        return self._qtensor_of(self._parts())

    def extra_repr(self) -> str:
        return f"{self.format}, shape={self.shape}"

    def _qtensor_of(self, parts: Mapping[str, torch.Tensor]) -> QTensor:
        data, scales, global_scale = parts[self.format], parts.get("scales"), parts.get("global_scale")
        return QTensor(data, scales, self.format, global_scale, block=self.block)

    def _hold(self, parts: Mapping[str, torch.Tensor], device: torch.device, out: Prepared | None = None) -> None:
        if device.type == "meta":
            self.prepared, self._global_scale, held = None, None, torch.empty(0, dtype=torch.uint8, device=device)
        else:
            moved = {name: part.to(device, copy=name == "global_scale").contiguous() for name, part in parts.items()}
            self.prepared = prepare(self._qtensor_of(moved), out)
            self._global_scale = moved.get("global_scale")
            held = self.prepared._buffer.detach()  # an alias, since the buffer itself must never be given other memory
        self.register_buffer("_bytes", held, persistent=False)  # for tools that add up a model's memory

    def _parts(self) -> dict[str, torch.Tensor]:
        parts = {
            name: torch.empty(shape, dtype=dtype, device=self.device)
            for name, (shape, dtype) in self._shapes_and_types.items()
        }
        if self.prepared is not None:
            tag = tag_of(self.format, "plain", self.block)
            library.convert(self.prepared._view, parts[self.format], parts.get("scales"), None, tag)
        if self._global_scale is not None:
            parts["global_scale"].copy_(self._global_scale)
        return parts

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Weight":
        device = fn(self._bytes.new_empty(0)).device
        if device != self.device:
            parts = self._parts()  # `fn` must not move them: with non_blocking, they would be read before they arrive
            if self.device.type == "meta":  # `to_empty` gives them memory, and `to` refuses
                parts = {name: move_exactly(fn, part) for name, part in parts.items()}
            self._hold(parts, device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "prepared": self._parts(), "_global_scale": None, "_buffers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold(state["prepared"], state["prepared"][self.format].device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: part for name, part in self._parts().items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        expected = self._shapes_and_types
        missing_keys += [prefix + name for name in expected if name not in given]
        unexpected_keys += [prefix + name for name in given if name not in expected]
        if not given:
            return
        found = {name: (part.shape, part.dtype) for name, part in given.items()}
        if found != expected:  # even where the load is not strict: codes mean nothing with another weight's scales
            error_msgs.append(f"{prefix}* is {_describe(found)}; expected {_describe(expected)}")
        elif local_metadata.get("assign_to_params_buffers", False):
            self._hold(given, given[self.format].device)
        else:
            self._hold(given, self.device, self.prepared)  # in place, so that a captured graph sees it


def _describe(parts: Mapping[str, tuple[torch.Size, torch.dtype]]) -> str:
    return ", ".join(f"{name} {tuple(shape)} of {dtype}" for name, (shape, dtype) in parts.items())


def checked_weight(argument: str, q: Any) -> QTensor:
    if not isinstance(q, QTensor):
        raise refuse_operand(argument, q)
    if not isinstance(q.data, torch.Tensor):
        raise TypeError(f"{argument} holds NumPy arrays; expected PyTorch tensors")
    return q


def move_exactly(fn: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """What `Module._apply` would make of `tensor`, without any change of its type."""
    moved = fn(tensor)
    return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)


def bias_for(weight: Weight, argument: str, bias: Any) -> torch.nn.Parameter | None:
    """A copy of `bias` as a parameter on the device of `weight`, which it must fit."""
    if bias is None:
        return None
    if not isinstance(bias, torch.Tensor):
        raise TypeError(f"{argument} is of type {type(bias).__name__}; expected a PyTorch tensor")
    if bias.shape != weight.shape[:-1]:
        raise ValueError(f"{argument} has shape {tuple(bias.shape)}; expected {weight.shape[:-1]}")
    return torch.nn.Parameter(bias.detach().to(weight.device, copy=True).contiguous(), requires_grad=False)
