"""The products and quantizers as PyTorch operators. `torch.compile` imports this module when it meets one of them.

Each function has two in `torch.ops.blockscale`:

    gemm(Tensor[] tensors, str arguments) -> Tensor[]
    gemm_out(Tensor[] tensors, str arguments, Tensor(a!)[] out, str form) -> ()

The strings are Python literals that hold the function's arguments, and `out`, with `...` for each tensor in turn.
"""

import ast
import inspect
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from blockscale import _experts, _operands, _products, _quantize
from blockscale._arrays import Array, float_type_name
from blockscale._prepare import Prepared
from blockscale._qtensor import QTensor
from blockscale._quant import InverseRope, Quant
from blockscale._tracing import faking

__all__ = ["flatten"]

_FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "gemm": (_products.gemm, _operands.new_result),
    "grouped_gemm": (_products.grouped_gemm, _products.new_results),
    "moe_gemm": (_experts.moe_gemm, _operands.new_result),
    "moe": (_experts.moe, _experts.new_tokens),
    "quantize": (_quantize.quantize, _quantize.new_quantized),
    "dequantize": (_quantize.dequantize, _quantize.new_dequantized),
    "convert": (_quantize.convert, _quantize.new_converted),
}
"""Each function, and what makes its unfilled result from the same keywords."""

_PARAMETERS = {name: tuple(inspect.signature(function).parameters) for name, (function, _) in _FUNCTIONS.items()}
_RECORDS = (QTensor, Prepared, Quant, InverseRope)
_MAKERS: dict[str, Callable[..., Any]] = {
    **{record.__name__: record for record in _RECORDS},
    "float": float,
    "e8m0": lambda scales: scales.view(torch.float8_e8m0fnu),
}
_LIBRARY = torch.library.Library("blockscale", "DEF")  # type: ignore[no-untyped-call]


def flatten(**arguments: Any) -> tuple[list[torch.Tensor], str]:
    """The tensors among a function's arguments, and the text that goes with them."""
    tensors: list[torch.Tensor] = []
    items = [f"('{name}', {_write(name, value, tensors)}), " for name, value in arguments.items()]
    return tensors, "[" + "".join(items) + "]"


def call(name: str, values: tuple[Any, ...]) -> Any:
    """What a traced function does in place of its work."""
    function, new_result = _FUNCTIONS[name]
    others = dict(zip(_PARAMETERS[name], values, strict=True))
    out = others.pop("out")
    (tensors, arguments), (outputs, form) = flatten(**others), flatten(out=out)
    if any(isinstance(array, np.ndarray) for array in tensors + outputs):  # no operator takes one: break the graph
        return torch.compiler.disable(function)(**others, out=out)  # type: ignore[no-untyped-call]
    if out is not None:
        getattr(torch.ops.blockscale, name + "_out")(tensors, arguments, outputs, form)
        return out
    results = getattr(torch.ops.blockscale, name)(tensors, arguments)
    return _with_tensors(new_result(**others), iter(results))  # only its form is used, so no memory is taken


def _write(argument: str, value: Any, tensors: list[Array]) -> str:
    if isinstance(value, torch.Tensor) and value.dtype == torch.float8_e8m0fnu:
        tensors.append(value.view(torch.uint8))  # Inductor cannot pass that type to an operator that writes
        return "{'e8m0': [...]}"
    if isinstance(value, (torch.Tensor, np.ndarray)):
        tensors.append(value)
        return "..."
    if isinstance(value, _RECORDS):
        fields = [getattr(value, field) for field in type(value).__match_args__]
        return "{'" + type(value).__name__ + "': " + _write(argument, fields, tensors) + "}"
    if isinstance(value, (list, tuple)):
        items = "".join([_write(argument, item, tensors) + ", " for item in value])
        return "[" + items + "]" if isinstance(value, list) else "(" + items + ")"
    if isinstance(value, float):
        return "{'float': ['" + repr(guard_scalar(value)) + "']}"  # infinity and NaN have no literal
    if isinstance(value, int):
        return repr(guard_scalar(value))
    return repr(value if value is None or isinstance(value, str) else float_type_name(argument, value))


def _read(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if value is ...:
        return next(tensors)
    if isinstance(value, dict):
        ((maker, fields),) = value.items()
        return _MAKERS[maker](*_read(fields, tensors))
    return type(value)([_read(item, tensors) for item in value]) if isinstance(value, (list, tuple)) else value


@lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """The arguments that hold no tensor, which need to be read only once, and the literals of the others."""
    constants, others = {}, []
    for name, value in ast.literal_eval(text):
        if "Ellipsis" in repr(value):
            others.append((name, value))
        else:
            constants[name] = _read(value, iter(()))
    return constants, others


def _unflatten(tensors: list[torch.Tensor], text: str) -> dict[str, Any]:
    (constants, others), rest = _parse(text), iter(tensors)
    return constants | {name: _read(value, rest) for name, value in others}


def _with_tensors(result: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if isinstance(result, QTensor):
        return QTensor(*[_with_tensors(getattr(result, field), tensors) for field in QTensor.__match_args__])
    if isinstance(result, list):
        return [_with_tensors(item, tensors) for item in result]
    return next(tensors, result) if isinstance(result, torch.Tensor) else result


def _new_tensors(result: Any, given: list[torch.Tensor]) -> list[torch.Tensor]:
    """An operator may not return an argument, so the global scale that `convert` shares, which is last, is left out."""
    if not isinstance(result, QTensor):
        return result if isinstance(result, list) else [result]
    parts = result.data, result.scales, result.global_scale
    return [part for part in parts if isinstance(part, torch.Tensor) and all(part is not other for other in given)]


def _run(function: Callable[..., Any], tensors: list[torch.Tensor], arguments: str) -> list[torch.Tensor]:
    return _new_tensors(function(**_unflatten(tensors, arguments)), tensors)


def _run_out(
    function: Callable[..., Any], tensors: list[torch.Tensor], arguments: str, out: list[torch.Tensor], form: str
) -> None:
    function(**_unflatten(tensors, arguments), **_unflatten(out, form))


def _fake(
    function: Callable[..., Any], new_result: Callable[..., Any], tensors: list[torch.Tensor], arguments: str
) -> list[torch.Tensor]:
    faking.active = True
    try:
        bound = inspect.signature(function).bind(**_unflatten(tensors, arguments))
        bound.apply_defaults()
        del bound.arguments["out"]
        return _new_tensors(new_result(**bound.arguments), tensors)
    finally:
        faking.active = False


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = schema.partition("(")[0]
    torch.library.define(f"blockscale::{name}", schema[len(name) :], lib=_LIBRARY, tags=torch.Tag.needs_exact_strides)
    torch.library.impl(f"blockscale::{name}", "CompositeExplicitAutograd", run, lib=_LIBRARY)
    torch.library.impl(f"blockscale::{name}", "Autograd", torch.library.fallthrough_kernel, lib=_LIBRARY)
    torch.library.register_fake(f"blockscale::{name}", fake, lib=_LIBRARY)


for _name, (_function, _new_result) in _FUNCTIONS.items():
    _define(
        f"{_name}(Tensor[] tensors, str arguments) -> Tensor[]",
        partial(_run, _function),
        partial(_fake, _function, _new_result),
    )
    _define(
        f"{_name}_out(Tensor[] tensors, str arguments, Tensor(a!)[] out, str form) -> ()",
        partial(_run_out, _function),
        lambda *_: None,
    )
