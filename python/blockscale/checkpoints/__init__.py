"""Reads and writes quantized checkpoints, in the layouts that other tools use."""

try:
    from blockscale.checkpoints._files import locate
except ModuleNotFoundError as error:
    # NumPy will not do: safetensors gives FP8 only as PyTorch tensors.
    raise ModuleNotFoundError(
        f"checkpoints need the package {error.name}: install blockscale with its extra, as blockscale[checkpoints]",
        name=error.name,
    ) from error
from blockscale.checkpoints._read import read
from blockscale.checkpoints._write import Outcome, quantize

__all__ = ["Outcome", "locate", "quantize", "read"]
