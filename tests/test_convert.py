"""Conversions between scale layouts, between FP6 packings, and from block FP8 to MXFP8."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blockscale as bs
from blockscale._reference import decode
from quantizing import FORMS, assert_same_qtensor, poisoned_allocations, random_qtensor, spread_values
from support import LAYOUTS, assert_same_bits, host, interleave

pytestmark = pytest.mark.usefixtures(poisoned_allocations.__name__)


def with_scales(place, plain, scales, layout):
    """An NVFP4 matrix that has a block for each of `plain`."""
    data = np.zeros((*plain.shape[:-1], 8 * plain.shape[-1]), np.uint8)
    return bs.QTensor(place.put(data), scales, "nvfp4", scale_layout=layout)


@pytest.mark.parametrize("case", range(4))
def test_golden_interleaving(place, golden, case):
    plain, flat = (golden("layouts")[f"interleave{case}.{name}"] for name in ("plain", "bytes"))
    q = with_scales(place, plain, place.put(plain), "plain")
    assert_same_bits(bs.convert(q, scale_layout="interleaved").scales, flat)
    q = with_scales(place, plain, place.put(flat), "interleaved")
    assert_same_bits(bs.convert(q, scale_layout="plain").scales, plain)


def test_golden_six_dimensional_view(place, golden):
    plain, flat, logical, strides = (golden("layouts")[f"view.{n}"] for n in ("plain", "bytes", "logical", "strides"))
    view = place.put(flat).as_strided(logical.shape, strides.tolist())
    assert_same_bits(view, logical)
    q = with_scales(place, plain, view, "interleaved")
    assert_same_bits(bs.convert(q, scale_layout="plain").scales, plain)
    assert_same_bits(bs.convert(q).scales, interleave(plain, 0))


def test_golden_packing(place, golden):
    files = golden("layouts")
    unit = place.put(np.full((5, 2), 127, np.uint8))
    loose = bs.QTensor(place.put(files["fp6.codes"]), unit, "mxfp6_e3m2", packed=False)
    packed = bs.QTensor(place.put(files["fp6.packed"]), unit, "mxfp6_e3m2")
    assert_same_qtensor(bs.convert(loose, packed=True), packed)
    assert_same_qtensor(bs.convert(packed, packed=False), loose)
    values = bs.dequantize(bs.QTensor(place.put(files["fp4.packed"]), unit, "mxfp4"))
    assert_same_bits(values, golden("elements")["e2m1.table"][files["fp4.codes"]])


def test_golden_block_fp8_to_mxfp8(place, golden):
    files = golden("quant_fp8")
    q = bs.convert(
        bs.QTensor(place.put(files["tomx.in_data"]), place.put(files["tomx.in_scales"]), "fp8_block"), "mxfp8"
    )
    assert_same_bits(q.data, files["tomx.data"])
    assert_same_bits(q.scales, files["tomx.scales"])


@given(
    shape=st.tuples(st.integers(0, 2), st.integers(0, 140), st.integers(0, 9).map(lambda j: 32 * j)),
    form=st.sampled_from([form for form in FORMS if not form.startswith("fp8")]),
    layout=st.sampled_from(LAYOUTS),
    packed=st.booleans(),
)
def test_converting_gives_what_quantizing_to_that_form_does(place, shape, form, layout, packed):
    change = {"scale_layout": layout, "packed": packed or "6" not in form}
    x = place.put(spread_values(np.random.default_rng(shape), *shape))
    q = bs.quantize(x, **FORMS[form], global_scale="row")
    assert_same_qtensor(bs.convert(q, **change), bs.quantize(x, **FORMS[form] | change, global_scale="row"))


@pytest.mark.parametrize("form", FORMS)
def test_with_nothing_to_change_it_copies_strided_codes(place, form):
    q = random_qtensor(place, form, 2, 131, 160)
    wider = torch.nn.functional.pad(q.data, (1, 2))
    copy = bs.convert(replace(q, data=wider[..., 1:-2]))
    assert (copy.format, copy.scale_layout, copy.block, copy.packed) == (q.format, q.scale_layout, q.block, q.packed)
    assert_same_qtensor(copy, q)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", ["fp8_block", "fp8_block-1x128"])
def test_only_a_batch_with_a_scale_that_is_no_power_of_two_is_quantized_again(place, form, layout):
    q = replace(random_qtensor(place, form, 2, 131, 288, rule="pow2"), global_scale=0.5)
    q.data[..., :128] &= 0xBF  # so that quantizing again would choose another scale
    q.scales[0, 0, 0], q.scales[1, -1, -1] = 2.0**-127, 0.75
    mx = bs.convert(q, "mxfp8", layout)
    assert (mx.format, mx.block, mx.global_scale) == ("mxfp8", None, 0.5)
    assert_same_bits(mx.data[0], q.data[0])
    assert_same_bits(decode(mx)[0], decode(q)[0])

    values, rows = host(bs.dequantize(replace(q, global_scale=None)))[1], (q.block or (128, 128))[0]
    expected = np.empty_like(values)
    for block in np.ndindex(*q.scales.shape[1:]):
        part = np.s_[block[0] * rows : (block[0] + 1) * rows, block[1] * 128 : (block[1] + 1) * 128]
        scale = 2.0 ** math.ceil(math.log2(np.abs(values[part]).max() / 448 or 1))
        expected[part] = (torch.tensor(values[part]) / scale).to(torch.float8_e4m3fn).float() * scale
    assert_same_bits(bs.dequantize(mx)[1], expected * 0.5)


@pytest.mark.parametrize("scale", [0.0, -2.0, math.inf, math.nan])
def test_odd_block_scales_and_nan_codes_keep_their_meaning(place, scale):
    q = bs.quantize(torch.full((2, 256), 448.0, device=place.device), "fp8_block")
    q.scales[0, 1], q.data[1, 3] = scale, 0x7F
    expected = host(decode(q))
    np.testing.assert_array_equal(host(decode(bs.convert(q, "mxfp8"))), np.where(np.isinf(expected), np.nan, expected))


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        ("nvfp4", {"format": "mxfp4"}, "format is 'mxfp4'; expected 'nvfp4', as in q"),
        ("fp8_block", {"format": "fp8"}, "format is 'fp8'; expected 'fp8_block', as in q, or 'mxfp8'"),
        ("fp8_block", {"format": "mxfp8"}, "q has K = 48; expected a multiple of 32 for mxfp8"),
        ("fp8", {"scale_layout": "interleaved"}, "is 'interleaved'; expected 'plain' for fp8"),
        ("nvfp4", {"packed": False}, "packed is False; expected True"),
    ],
)
def test_refusals(place, form, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        bs.convert(random_qtensor(place, form, 2, 48), **options)
