"""PyTorch modules with quantized weights, for inference on one device or several."""

from blockscale.nn._convert import quantize_model
from blockscale.nn._experts import Experts
from blockscale.nn._linear import Linear
from blockscale.nn._parallel import ColumnParallelLinear, ParallelExperts, RowParallelLinear
from blockscale.nn._pretrained import from_pretrained
from blockscale.nn._weight import Weight

__all__ = [
    "ColumnParallelLinear",
    "Experts",
    "Linear",
    "ParallelExperts",
    "RowParallelLinear",
    "Weight",
    "from_pretrained",
    "quantize_model",
]
