"""Exact, fast products of block-scaled low-precision matrices, on NumPy arrays and PyTorch tensors."""

from blockscale._devices import Device, built_backends, devices, init
from blockscale._experts import moe, moe_gemm
from blockscale._library import library as _library
from blockscale._load import load
from blockscale._prepare import Prepared, prepare
from blockscale._products import explain_gemm, explain_grouped_gemm, gemm, grouped_gemm
from blockscale._qtensor import QTensor
from blockscale._quant import InverseRope, Quant
from blockscale._quantize import convert, dequantize, quantize
from blockscale._shards import concatenate, split, stack

__all__ = [
    "Device",
    "InverseRope",
    "Prepared",
    "QTensor",
    "Quant",
    "built_backends",
    "concatenate",
    "convert",
    "dequantize",
    "devices",
    "explain_gemm",
    "explain_grouped_gemm",
    "gemm",
    "grouped_gemm",
    "init",
    "load",
    "moe",
    "moe_gemm",
    "prepare",
    "quantize",
    "split",
    "stack",
]
__version__: str = str(_library.version())
