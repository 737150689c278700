"""Products whose result is quantized as it is written."""

import math

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import error_ratio, plain_scales
from kinds import KINDS, MAIN_PAIRS, MX_KINDS, PAIRS, ROUTES
from quantizing import assert_same_qtensor, random_rope, rotated
from support import assert_same_bits, each, exact_product, host, interleave

JUNK = 0x5A
FORMATS = {"mxfp8": {}, "mxfp4": {}, "nvfp4": {"global_scale": 0.7}}
RECIPES = {
    **{f"{f}-{rule}": (f, {"rule": rule}) for f in ("mxfp8", "mxfp4") for rule in ("floor", "rows", "moe", "global")},
    **{
        f"nvfp4-{rule}-{name}": ("nvfp4", {"rule": rule, name: 3.3})
        for rule in ("b12x", "torchao", "modelopt")
        for name in ("global_scale", "inverse_global_scale")
    },
}


def small_integers(target, rng, kind, *shape):
    """Sums of these are exact even on FP8 tensor cores, so the order of a sum cannot show."""
    return target.holding(kind, rng.integers(-1, 2, shape))


def spoiled(q):
    """A QTensor like `q`, full of junk."""
    parts = [torch.full_like(part, JUNK) for part in (q.data, q.scales)]
    stored = None if q.global_scale is None else torch.full_like(q.global_scale, math.nan)
    return bs.QTensor(*parts, q.format, stored, q.scale_layout)


def check(target, a, b, format, options, side_by_side=False, **terms):
    """Compares with a BF16 product that is then quantized, and returns that product."""
    c = target.product(a, b, "bfloat16", **terms)
    expected = bs.quantize(c.transpose(0, 1).flatten(1).contiguous() if side_by_side else c, format, **options)
    out = spoiled(expected)
    keywords = {"out_format": bs.Quant(format, **options), "side_by_side": side_by_side, "backend": target.backend}
    assert bs.gemm(a, b, out, **keywords, **terms) is out
    if expected.scale_layout == "interleaved":
        assert_same_qtensor(bs.gemm(a, b, **keywords, **terms), expected)  # a new one's padding is zeros
        expected.scales.copy_(target.put(interleave(host(plain_scales(expected)), JUNK)))
    assert_same_qtensor(out, expected)
    return c


def varied_terms(target, rng, m, n):
    """They give each row and block a scale of its own."""
    sizes = np.repeat(2.0 ** rng.integers(-3, 9, n // 16), 16)
    return {
        "alpha": 0.37,
        "bias": target.floats(rng.standard_normal(n) * sizes),
        "row_scale": target.floats(rng.standard_normal(m) * 2.0 ** rng.integers(-6, 3, m), "bfloat16"),
    }


@pytest.mark.parametrize("route", ROUTES)
@each("kinds", PAIRS)
def test_every_pair_and_route(place, kinds, route):
    rng, (m, _, k), n = np.random.default_rng(0), ROUTES[route], 160 if route == "cut" else 224
    a, b = small_integers(place, rng, kinds[0], m, k), small_integers(place, rng, kinds[1], n, k)
    terms = varied_terms(place, rng, m, n)
    for format, options in FORMATS.items():
        c = check(place, a, b, format, options, **terms)
    assert error_ratio(c, a, b, **terms) <= 1


@pytest.mark.parametrize("m", [3, 70])
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_rule(target, recipe, m):
    rng = np.random.default_rng(0)
    a, b = target.whole_numbers(rng, "bfloat16", m, 64), target.whole_numbers(rng, "nvfp4", 96, 64)
    a[1], b.data[32:64] = 0, 0
    check(target, a, b, *RECIPES[recipe], alpha=2.0**-7)
    terms = varied_terms(target, rng, m, 96)
    a[2, 0], terms["bias"][17], terms["bias"][70] = math.nan, math.inf, math.nan
    check(target, a, b, *RECIPES[recipe], **terms)


@pytest.mark.parametrize("rule", ["ceil", "floor", "rows", "moe", "global"])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_every_mantissa_at_every_scale(target, format, rule):
    """The sums are 0, so a result is its bias times its row's power of two. Each block starts with its greatest."""
    rng, powers = np.random.default_rng(0), 2.0 ** np.arange(-136, 126)
    magnitudes = np.outer(2.0 ** np.arange(-11, -4), np.arange(128, 256)).ravel()
    blocks = []
    for greatest in (4, 6, 7, 255 / 32):
        rest = np.resize(np.outer(magnitudes[magnitudes <= greatest], [1, -1]), (58, 31))
        blocks.append(np.insert(rest, 0, greatest, axis=1))
    bias = np.concatenate(blocks).ravel()
    a, b = target.floats(np.zeros((len(powers), 32)), "bfloat16"), small_integers(target, rng, "nvfp4", len(bias), 32)
    check(target, a, b, format, {"rule": rule}, bias=target.floats(bias), row_scale=target.floats(powers))


@pytest.mark.parametrize("layout", ["plain", "interleaved"])
@pytest.mark.parametrize("m", [1, 16, 128, 150])
@each("kinds", MAIN_PAIRS)
def test_batches_above_or_beside_each_other(place, kinds, m, layout):
    rng, (batches, n, k) = np.random.default_rng(m), (3, 96, 128)
    a, terms = small_integers(place, rng, kinds[0], batches, m, k), varied_terms(place, rng, m, n)
    for b in (small_integers(place, rng, kinds[1], batches, n, k), small_integers(place, rng, kinds[1], n, k)):
        for format, options in FORMATS.items():
            options = {**options, "scale_layout": layout}
            check(place, a, b, format, options, bias=terms["bias"])
            check(place, a, b, format, options, side_by_side=True, **terms)


@pytest.mark.parametrize("m", [5, 70])
def test_nvfp4_with_a_scale_for_each_row_and_batch(target, m):
    rng = np.random.default_rng(0)
    a, b = target.whole_numbers(rng, "nvfp4", 2, m, 64), target.whole_numbers(rng, "nvfp4", 48, 64)
    for shape in [(), (m,), (2, 1), (2, m)]:
        for name in ("global_scale", "inverse_global_scale"):
            options = {name: target.floats(rng.uniform(0.5, 4, shape))}
            check(target, a, b, "nvfp4", options)
            if len(shape) < 2:
                check(target, a, b, "nvfp4", options, side_by_side=True)


@pytest.mark.parametrize("m", [4, 70])
@pytest.mark.parametrize("b_kind", MX_KINDS)
def test_extreme_scales_that_cancel(target, b_kind, m):
    """Neither operand fits BF16 or FP32 alone, so these sums take each back end's slow path."""
    rng, (n, k) = np.random.default_rng(0), (96, 128)
    for up in (127, -127):
        a = target.holding("mxfp8", rng.integers(-4, 5, (m, k)) * (1 if up > 0 else 2.0**-9), 2.0**up)
        b = target.holding(b_kind, rng.integers(-4, 5, (n, k)), 2.0**-up)
        for format, options in FORMATS.items():
            c = check(target, a, b, format, options)
        assert_same_bits(c + 0, exact_product(a, b).float().bfloat16() + 0)


@pytest.mark.parametrize("m", [5, 70])
def test_nothing_is_written_around_unaligned_rows(target, m):
    rng = np.random.default_rng(0)
    a, b = target.whole_numbers(rng, "bfloat16", m, 64), target.whole_numbers(rng, "mxfp8", 96, 64)
    for format, options in FORMATS.items():
        quant = bs.Quant(format, **options)
        expected = bs.gemm(a, b, out_format=quant, backend=target.backend)
        parts = expected.data, expected.scales
        frames = [part.new_full((m + 2, part.shape[1] + 3), JUNK) for part in parts]
        out = bs.QTensor(*(frame[1:-1, 1:-2] for frame in frames), format, spoiled(expected).global_scale)
        bs.gemm(a, b, out, out_format=quant, backend=target.backend)
        for frame, part in zip(frames, parts, strict=True):
            assert_same_bits(frame, torch.nn.functional.pad(part, (1, 2, 1, 1), value=JUNK))


def test_empty_sizes(target):
    rng = np.random.default_rng(0)
    for m, n, k in [(0, 32, 32), (3, 0, 32), (3, 32, 0)]:
        a, b = target.operand(rng, "bfloat16", m, k), target.operand(rng, "nvfp4", n, k)
        for format, options in {**FORMATS, "nvfp4": {"inverse_global_scale": 4.0}}.items():
            check(target, a, b, format, options, bias=target.floats(np.arange(n)))


def test_golden_quantized_result(target, golden):
    files = golden("fused")
    c, identity = target.put(files["quantc.c"]), target.holding("mxfp8", np.eye(64))
    options = {"side_by_side": True, "backend": target.backend}
    plain = bs.gemm(c, identity, out_format=bs.Quant("mxfp8", rule="rows"), **options)
    is_zero = (files["quantc.values"] & 0x7F) == 0  # a sum loses the sign of a zero
    assert_same_bits(np.where(is_zero, 0x80, 0) | host(plain.data), np.where(is_zero, 0x80, 0) | files["quantc.values"])
    assert_same_bits(plain.scales, files["quantc.scale_rows"])
    out = bs.QTensor(plain.data, plain.data.new_full((1024,), 127), "mxfp8", scale_layout="interleaved")
    bs.gemm(c, identity, out, out_format=bs.Quant("mxfp8", rule="rows", scale_layout="interleaved"), **options)
    assert_same_bits(out.scales, files["quantc.scale_mma"][0])


@pytest.fixture(scope="module")
def attention_weights(place):
    """Small whole numbers, so that the first product's sums are exact."""
    rng, codes = np.random.default_rng(0), KINDS["mxfp8"].codes_of(np.arange(-3, 4))

    def weight(*shape):
        scales = rng.integers(126, 129, (*shape[:-1], shape[-1] // 32), np.uint8)
        return place.qtensor(codes[rng.integers(0, 7, shape, np.uint8)], scales, kind="mxfp8")

    return weight(4, 1024, 4096), weight(4096, 4096)


@pytest.mark.parametrize("m", [1, 8, 16, 300])
def test_the_output_projection_of_attention(place, attention_weights, m):
    rng, (first, second), rows = np.random.default_rng(m), attention_weights, bs.Quant("mxfp8", rule="rows")
    x = place.floats(rng.integers(-9, 10, (m, 4, 4096)), "bfloat16").transpose(0, 1)
    rope = random_rope(place, rng, m, 64, 512)
    rope.cos_sin_cache.mul_(4).round_().div_(4)
    hidden = bs.gemm(x, first, quantize_a=rows, inverse_rope=rope, out_format=rows, side_by_side=True)
    y = bs.gemm(hidden, second)

    a = bs.quantize(rotated(place, x, rope), "mxfp8", rule="rows")
    c = exact_product(a, first).bfloat16()
    assert_same_qtensor(hidden, bs.quantize(c.transpose(0, 1).flatten(1).contiguous(), "mxfp8", rule="rows"))
    assert error_ratio(y, hidden, second, columns=np.arange(0, 4096, 13)) <= 1
