"""Exact, fast products of block-scaled low-precision matrices, on NumPy arrays and PyTorch tensors."""

from blockscale._devices import Device, built_backends, devices, init
from blockscale._library import library as _library
from blockscale._products import explain_gemm, explain_grouped_gemm, gemm, grouped_gemm
from blockscale._qtensor import QTensor
from blockscale._quantize import dequantize, quantize

__all__ = [
    "Device",
    "QTensor",
    "built_backends",
    "dequantize",
    "devices",
    "explain_gemm",
    "explain_grouped_gemm",
    "gemm",
    "grouped_gemm",
    "init",
    "quantize",
]
__version__: str = str(_library.version())
