"""`load`, apart from `blockscale.checkpoints` so that importing the package does not need PyTorch."""

import os
from typing import Any

from blockscale._arrays import Array
from blockscale._qtensor import QTensor


def load(path: str | os.PathLike[str], device: Any = "cpu") -> dict[str, QTensor | Array]:
    """Reads a safetensors checkpoint into PyTorch tensors. Quantized weights keep their codes and scales.

    Args:
        path: A folder, one `.safetensors` file, or a model's name on the Hugging Face Hub, as `"owner/name"`.
        device: Where the tensors go.

    Returns:
        Each quantized weight as a `QTensor` under its module's name, its calibrated input scale, if any, as the
        multiplier `"<module>.input_scale"`, and every other tensor under its own name.
    """
    from blockscale.checkpoints import read

    return dict(read(path, device))
