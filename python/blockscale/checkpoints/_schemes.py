"""How each format's codes and scales are stored, whoever stored them."""

from dataclasses import dataclass
from math import ceil

from blockscale._shards import k_multiple

FLOATS = ("F32", "F16", "BF16")
_E8M0 = ("U8", "F8_E8M0")
_E4M3 = ("F8_E4M3",)


@dataclass(frozen=True)
class Scheme:
    format: str
    bits: int
    code_types: tuple[str, ...]
    scale_types: tuple[str, ...]
    block: tuple[int, int] | None
    """The rows and columns that share a scale. None stands for a whole matrix, or a whole row."""

    @property
    def k_multiple(self) -> int:
        return k_multiple(self.format)

    def scale_shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Those that a weight with this many elements may come with."""
        *experts, n, k = shape
        if self.block is None:
            return [*per_matrix_shapes(shape), (*experts, n), (*experts, n, 1)]
        down, across = ceil(n / self.block[0]), ceil(k / self.block[1])
        return [(*experts, down, across), (*experts, down, 1, across, 1)]  # the second is Model Optimizer's


def per_matrix_shapes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shapes in which files hold one value for a weight, or one for each of its experts."""
    experts = shape[:-2]
    return list(dict.fromkeys([(), (1,), (1, 1), experts, (*experts, 1), (*experts, 1, 1)]))


NVFP4 = Scheme("nvfp4", 4, ("U8", "F4"), _E4M3, (1, 16))
MXFP4 = Scheme("mxfp4", 4, ("U8", "F4", "I8"), _E8M0, (1, 32))  # DeepSeek keeps its bytes as I8
MXFP6_E2M3 = Scheme("mxfp6_e2m3", 6, ("U8",), _E8M0, (1, 32))
MXFP6_E3M2 = Scheme("mxfp6_e3m2", 6, ("U8",), _E8M0, (1, 32))
MXFP8 = Scheme("mxfp8", 8, _E4M3, _E8M0, (1, 32))
FP8 = Scheme("fp8", 8, _E4M3, FLOATS, None)
FP8_BLOCK = Scheme("fp8_block", 8, _E4M3, (*FLOATS, *_E8M0), (128, 128))
FP8_ROW_BLOCK = Scheme("fp8_block", 8, _E4M3, (*FLOATS, *_E8M0), (1, 128))

BY_FORMAT = {scheme.format: scheme for scheme in (NVFP4, MXFP4, MXFP6_E2M3, MXFP6_E3M2, MXFP8, FP8, FP8_BLOCK)}

SELF_EVIDENT = (NVFP4, MXFP4, MXFP8, FP8_BLOCK, FP8)
"""Those that types and shapes tell apart, for a file that comes with no settings. The two MXFP6 formats look alike."""
