"""Keeps transformers from saving a model that it could not open again."""

from typing import Any, NoReturn

from blockscale.nn._weight import Weight


def guard_saving(model: Any) -> None:
    """Its loader would find none of the quantized weights in the files, and go on with random ones."""
    if hasattr(model, "save_pretrained") and any(isinstance(module, Weight) for module in model.modules()):
        model.save_pretrained = _refuse


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "save_pretrained has no layout for quantized modules; save the state_dict(), or use `blockscale quantize`"
    )
