"""What the tests of quantizers, conversions and prepared weights share."""

import numpy as np
import pytest

import blockscale as bs
from blockscale import _prepare, _quant, _quantize
from support import assert_same_bits

MX = {"e2m1": "mxfp4", "e2m3": "mxfp6_e2m3", "e3m2": "mxfp6_e3m2", "e4m3": "mxfp8"}
"""The format of each element type."""

FORMS = {
    **{format: {"format": format} for format in ("nvfp4", *MX.values(), "fp8", "fp8_block")},
    **{
        f"{format}-interleaved": {"format": format, "scale_layout": "interleaved"} for format in ("nvfp4", *MX.values())
    },
    **{f"{format}-bytes": {"format": format, "packed": False} for format in ("mxfp6_e2m3", "mxfp6_e3m2")},
    "fp8_block-1x128": {"format": "fp8_block", "block": (1, 128)},
}
"""The arguments of `quantize` for each way to store a matrix."""


@pytest.fixture(scope="module")
def poisoned_allocations():
    """Fills what the calls allocate with a byte that is NaN as an NVFP4 scale, so that a missed write shows."""
    allocate = _quantize.empty

    def poisoned(like, shape, dtype):
        array = allocate(like, shape, dtype)
        array[...] = 0x7F if dtype == "uint8" else np.nan
        return array

    with pytest.MonkeyPatch.context() as patch:
        for module in (_prepare, _quant, _quantize):
            patch.setattr(module, "empty", poisoned)
        yield


def spread_values(rng, *shape):
    """Blocks of very different sizes, some of them zero."""
    *rows, k = shape
    sizes = 2.0 ** rng.integers(-18, 4, (*rows, k // 16, 1)) * (rng.random((*rows, k // 16, 1)) > 0.1)
    return (rng.standard_normal((*rows, k // 16, 16)) * sizes).reshape(shape).astype(np.float32)


def random_qtensor(place, form, *shape, seed=0, **options):
    x = spread_values(np.random.default_rng(seed), *shape)
    return bs.quantize(place.put(x), **FORMS[form], **options)


def assert_same_qtensor(got, expected):
    for name in ("data", "scales", "global_scale"):
        if getattr(expected, name) is None:
            assert getattr(got, name) is None
        else:
            assert_same_bits(getattr(got, name), getattr(expected, name))


def fused(target, x, b, format, options, **reading):
    leading = x.shape[: -2 if reading.get("spans") else -1]
    out = target.poisoned(*leading, b.shape[-2])
    return bs.gemm(x, b, out, quantize_a=bs.Quant(format, **options), backend=target.backend, **reading)


def in_spans(x, count):
    """The same values, with each row in that many spans that lie apart."""
    return x.unflatten(-1, (count, -1)).movedim(-2, 0).contiguous().movedim(0, -2)


def rotated(target, x, rope):
    """In FP32 with no fused multiplication, by the definition."""
    cache, positions = rope.cos_sin_cache.float().cpu(), rope.positions.cpu()
    cos, sin = cache[positions][:, None].chunk(2, -1)
    heads = x.float().cpu().unflatten(-1, (-1, rope.head_dim)).clone()
    even, odd = (heads[..., rope.head_dim - cache.shape[1] + i :: 2] for i in (0, 1))
    even[:], odd[:] = even * cos + odd * sin, odd * cos - even * sin
    return heads.flatten(-2).to(target.device)


def random_rope(target, rng, m, rope_dim, head_dim, dtype="bfloat16", index=np.int32):
    """With 50 positions in its cache."""
    angles = rng.uniform(0, 2 * np.pi, (50, rope_dim // 2))
    cache = target.floats(np.concatenate([np.cos(angles), np.sin(angles)], axis=1), dtype)
    return bs.InverseRope(target.put(rng.integers(0, 50, m).astype(index)), cache, head_dim)
