"""The entry point of GPU MODE's grouped NVFP4 GEMM task."""

from collections.abc import Iterator, Sequence
from typing import Any

from blockscale._arrays import Array, export
from blockscale._library import direct, library

_direct_gpumode = direct(library.gpumode)


def custom_kernel(data: Sequence[Sequence[Any]]) -> list[Array]:
    """Overwrites each group's `c` with `a @ b.T`, and returns those same tensors.

    Args:
        data: Four lists with an entry for each group: `(a, b, c)`, shaped `(M, K/2, L)`, `(N, K/2, L)` and
            `(M, N, L)`; plain scales, which are not read; `(sfa, sfb)` as 6-D interleaved views; and `(M, N, K, L)`.
    """
    if len(data) != 4:
        raise ValueError(f"data has {len(data)} items; expected 4: tensors, plain scales, interleaved scales, sizes")
    tensors, _, scales, sizes = data
    if not len(tensors) == len(scales) == len(sizes):
        raise ValueError(
            f"data has {len(tensors)} groups of tensors, {len(scales)} of scales and {len(sizes)} of sizes; "
            "expected as many of each"
        )
    arguments: list[Any] = []
    for i, entries in enumerate(zip(tensors, scales, sizes, strict=True)):
        if (lengths := [*map(len, entries)]) != [3, 2, 4]:
            raise ValueError(f"data has {lengths} tensors, scales and sizes for group {i}; expected [3, 2, 4]")
        arguments += *entries[0], *entries[1], *entries[2]
    if not _direct_gpumode(*arguments):
        library.gpumode(*_exported(tensors, scales, sizes))
    return [c for _, _, c in tensors]


def _exported(tensors: Sequence[Any], scales: Sequence[Any], sizes: Sequence[Any]) -> Iterator[Any]:
    for i, ((a, b, c), (sfa, sfb), size) in enumerate(zip(tensors, scales, sizes, strict=True)):
        yield from (export(f"a[{i}]", a), export(f"b[{i}]", b), export(f"c[{i}]", c, written=True))
        yield from (export(f"sfa[{i}]", sfa), export(f"sfb[{i}]", sfb), *map(int, size))
