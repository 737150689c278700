"""What the quantizers of every format promise, and that every device gives the same bits."""

import math
import re

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blockscale as bs
from blockscale._reference import ELEMENTS, decode
from quantizing import FORMS, MX, assert_same_qtensor, poisoned_allocations, random_qtensor, spread_values
from support import DTYPES, assert_same_bits, host, interleave

pytestmark = pytest.mark.usefixtures(poisoned_allocations.__name__)

SCALES = [{"global_scale": scale} for scale in ("tensor", "row", 0.003)]


def recipes(format):
    """Each rule of a format, with each source of a global scale that suits it."""
    if format == "nvfp4":
        return [{"rule": rule, **scale} for rule in ("b12x", "torchao", "modelopt") for scale in SCALES]
    if format == "fp8":
        return [*SCALES, {"rule": "pow2"}, {"rule": "pow2", "global_scale": "row"}]
    if format == "fp8_block":
        return [{}, {"rule": "pow2"}]
    return [*({"rule": rule} for rule in ("ceil", "floor", "rows", "moe", "global")), *SCALES]


def assert_the_cpus_bits(place, x, **options):
    assert_same_qtensor(bs.quantize(place.put(x), **options), bs.quantize(x, **options))


@pytest.mark.parametrize("form", FORMS)
@given(data=st.data(), shape=st.tuples(st.integers(0, 2), st.integers(0, 140), st.integers(0, 11)))
def test_a_batch_gets_the_bits_that_the_cpu_gives_its_valid_rows(place, form, data, shape):
    options = FORMS[form] | data.draw(st.sampled_from(recipes(FORMS[form]["format"])))
    batches, rows, k = *shape[:2], shape[2] * (32 if form.startswith("mx") else 16)
    counts = data.draw(st.none() | st.lists(st.integers(0, rows), min_size=batches, max_size=batches))
    x = spread_values(np.random.default_rng(shape), batches, rows, k).astype(data.draw(st.sampled_from(DTYPES)))
    valid = [rows] * batches if counts is None else counts
    x[np.arange(rows) >= np.array(valid, int)[:, None]] = 6e4
    q = bs.quantize(place.put(x), **options, counts=counts)
    assert q.shape == x.shape
    for batch, count in enumerate(valid):
        alone = bs.quantize(x[batch, :count].astype(np.float32), **options | {"scale_layout": "plain"})
        assert_same_bits(q.data[batch], np.pad(alone.data, ((0, rows - count), (0, 0))))
        if q.scales is not None:
            missing = (math.ceil(rows / 128) if form == "fp8_block" else rows) - len(alone.scales)
            scales = np.pad(alone.scales, ((0, missing), (0, 0)))
            assert_same_bits(q.scales[batch], scales if q.scale_layout == "plain" else interleave(scales, 0))
        if q.global_scale is not None:
            stored = host(q.global_scale[batch] if q.global_scale.ndim else q.global_scale).ravel()
            assert_same_bits(stored[: alone.global_scale.size], alone.global_scale.ravel())


@pytest.mark.parametrize("form", FORMS)
def test_each_element_is_the_nearest_that_its_scales_allow(place, form):
    x = spread_values(np.random.default_rng(0), 131, 288)
    table = ELEMENTS[FORMS[form]["format"]]
    magnitudes = np.unique(np.abs(table[~np.isnan(table)]))
    for recipe in recipes(FORMS[form]["format"]):
        q = bs.quantize(place.put(x), **FORMS[form], **recipe)
        one = np.flatnonzero(table == 1)[0]
        if "6" in form and q.packed:
            pattern = list((one * 0x41041).item().to_bytes(3, "little"))
        else:
            pattern = [one * 17 if "4" in form else one]
        ones = place.put(np.resize(np.array(pattern, np.uint8), q.data.shape))
        unit = host(decode(bs.QTensor(ones, q.scales, q.format, q.global_scale, q.scale_layout, q.block, q.packed)))
        least = np.abs(np.abs(x)[..., None] - unit[..., None] * magnitudes).min(axis=-1)
        assert (np.abs(host(decode(q)) - x) <= least + np.abs(x) * 2.0**-20).all(), recipe


def every_value(dtype):
    """Each 16-bit value among its neighbours, among strangers, and beside each type's largest, where it fits."""
    with np.errstate(invalid="ignore", over="ignore"):
        bits = np.arange(2**16, dtype=np.uint16)
        if dtype == "float32":  # one step to either side of every tie
            values = ((bits.astype(np.uint32) << 16)[:, None] + np.array([-1, 0, 1]).astype(np.uint32)).view(dtype)
        else:
            values = bits.view(getattr(ml_dtypes, dtype, dtype))
        values = values.reshape(-1, 8)
        parts = [values, np.random.default_rng(0).permutation(values.ravel())]
        for largest in (6, 7.5, 28, 448):
            fitting = np.where(np.abs(values.astype(float)) <= largest * 1.1, values, np.zeros_like(values))
            parts.append(np.concatenate([fitting, np.full_like(fitting, largest)], axis=1))
    return np.concatenate([part.reshape(-1, 512) for part in parts])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ELEMENTS)
def test_every_16_bit_value_gets_the_cpus_bits(gpu, format, dtype):
    x = every_value(dtype)
    for recipe in recipes(format):
        for scale in (1, 1e-38, 3e37) if recipe.get("global_scale") == 0.003 else ():
            assert_the_cpus_bits(gpu, x, format=format, **recipe | {"global_scale": scale})
        assert_the_cpus_bits(gpu, x, format=format, **recipe)


@pytest.mark.parametrize("shape", [(3, 40_032), (5, 2880), (2, 3, 8704), (66_000, 1, 32)], ids=str)
@pytest.mark.parametrize("form", [form for form in FORMS if "interleaved" not in form])
def test_long_rows_and_many_batches_get_the_cpus_bits(gpu, form, shape):
    x = spread_values(np.random.default_rng(0), *shape).astype(ml_dtypes.bfloat16)
    for recipe in [{}] if "block" in form else SCALES[:2]:
        assert_the_cpus_bits(gpu, x, **FORMS[form], **recipe)


@pytest.mark.parametrize("format", [format for format in ELEMENTS if format != "fp8_block"])
def test_a_scale_for_each_row_treats_rows_as_tensors(place, format):
    x = place.put(spread_values(np.random.default_rng(0), 5, 96))
    by_row, by_batch = bs.quantize(x, format, "row"), bs.quantize(x[:, None], format, "tensor")
    assert_same_bits(by_row.global_scale, by_batch.global_scale[:, 0])
    assert_same_bits(bs.dequantize(by_row), bs.dequantize(by_batch)[:, 0])


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("form", FORMS)
def test_rows_that_are_not_finite_leave_the_others_alone(place, form, junk):
    x = spread_values(np.random.default_rng(0), 8, 160)
    for recipe in recipes(FORMS[form]["format"]):
        x[5:] = 0
        expected = bs.dequantize(bs.quantize(x, **FORMS[form], **recipe))
        x[5:] = junk
        got = host(bs.dequantize(bs.quantize(place.put(x), **FORMS[form], **recipe)))
        assert_same_bits(got[:5], expected[:5])
        assert (np.isnan(got[5:]) == (np.isnan(junk) or form.startswith("mx"))).all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_dequantize_rounds_the_exact_value(place, form, dtype):
    rng = np.random.default_rng(0)
    q = random_qtensor(place, form, 2, 131, 160)
    data = place.put(rng.integers(0, 256 if q.packed else 64, q.data.shape, np.uint8))
    scales = place.put(rng.integers(0, 256, q.scales.shape, np.uint8)) if form.startswith("mx") else q.scales
    global_scale = place.put(np.float32(rng.uniform(1, 2, (2, 131)) * 2.0 ** rng.integers(-20, 20, (2, 131))))
    q = bs.QTensor(data, scales, q.format, global_scale, q.scale_layout, q.block, q.packed)
    with np.errstate(over="ignore"):
        expected = host(decode(q)).astype(np.float32).astype(getattr(ml_dtypes, dtype, dtype))
    got, numbers = host(bs.dequantize(q, dtype)), ~np.isnan(expected)
    assert_same_bits(got[numbers], expected[numbers])
    assert np.isnan(got[~numbers]).all()


def test_pitfall_1_quantizing_into_scales_full_of_nan_clears_their_padding(target):
    ones = [torch.ones(rows, 80, device=target.device) for rows in (1, 128)]
    a, b = (bs.quantize(x, "nvfp4", 1 / 6, scale_layout="interleaved") for x in ones)
    assert_same_bits(a.scales, interleave(np.full((1, 5), 0x38, np.uint8), 0))
    assert bs.gemm(a, b, backend=target.backend, out_dtype="float16").unique().tolist() == [80]


@pytest.mark.parametrize("start", [0, 1, 8])
@pytest.mark.parametrize("form", FORMS)
def test_pitfall_13_strides_are_honoured(place, form, start):
    whole = place.put(spread_values(np.random.default_rng(0), 4, 3, 256)).bfloat16()
    x = whole.transpose(0, 1)[:, :, start : start + 128]
    assert_same_qtensor(bs.quantize(x, **FORMS[form]), bs.quantize(x.contiguous(), **FORMS[form]))


@pytest.mark.parametrize("form", ["fp8", "fp8_block", "fp8_block-1x128"])
def test_pitfall_18_a_scale_is_rounded_before_the_codes_are_made(place, form):
    q = bs.quantize(torch.full((1, 128), 3.0, device=place.device), **FORMS[form], rule="pow2")
    assert (q.global_scale if form == "fp8" else q.scales).item() == 2**-7
    assert q.data.view(torch.float8_e4m3fn).float().unique().tolist() == [384]
    assert bs.dequantize(q).unique().tolist() == [3]


def test_pitfall_19_the_lowest_scale_byte_is_not_zero(place):
    q = bs.QTensor(place.put(np.full((1, 16), 0x11, np.uint8)), place.put(np.zeros((1, 1), np.uint8)), "mxfp4")
    assert_same_bits(bs.dequantize(q), np.full((1, 32), 2.0**-128, np.float32))


@pytest.mark.parametrize("format", ELEMENTS)
def test_pitfall_20_zeros_get_finite_scales_and_a_product_of_zero(target, format):
    for recipe in recipes(format):
        q = bs.quantize(torch.zeros(3, 128, device=target.device), format, **recipe)
        assert q.global_scale is None or (q.global_scale.isfinite() & (q.global_scale > 0)).all()
        assert decode(q).unique().tolist() == [0]
        assert bs.gemm(q, q, backend=target.backend).unique().tolist() == [0]


@pytest.mark.parametrize(("rule", "zero", "tiny"), [("ceil", 0, 0), ("floor", 0, 0), ("rows", 127, 0), ("moe", 0, 1)])
@pytest.mark.parametrize("format", MX.values())
def test_the_mx_rules_differ_at_the_bottom_of_the_range(place, format, rule, zero, tiny):
    x = np.repeat(np.array([[0], [2.0**-130]], np.float32), 32, axis=1)
    assert bs.quantize(place.put(x), format, rule=rule).scales.ravel().tolist() == [zero, tiny]


def test_the_ceil_rule_sees_a_maximum_just_above_a_power_of_two(place):
    x = np.repeat(np.array([[1], [1 + 2.0**-22]], np.float32) * np.float32(448 * 2.0**-20), 32, axis=1)
    assert bs.quantize(place.put(x), "mxfp8").scales.ravel().tolist() == [107, 108]


def test_a_graph_of_quantizers_and_conversions_replays_on_new_inputs(gpu):
    x = torch.randn(2, 130, 256, device=gpu.device)

    def calls():
        results = [bs.quantize(x, **options) for options in FORMS.values()]
        return [*results, bs.convert(bs.quantize(x, "fp8_block"), "mxfp8")]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = calls()
    for size in (100, 0.01):
        x.normal_(std=size)
        graph.replay()
        for got, expected in zip(captured, calls(), strict=True):
            assert_same_qtensor(got, expected)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("mxfp4", {"rule": "b12x"}, "expected one of 'auto', 'ceil', 'floor', 'rows', 'moe', 'global' for mxfp4"),
        ("fp8", {"rule": "ceil"}, "rule is 'ceil'; expected one of 'auto', 'pow2' for fp8"),
        ("nvfp4", {"rule": "pow2"}, "rule is 'pow2'; expected one of 'auto', 'b12x'"),
        ("mxfp8", {"rule": "ceil", "global_scale": "tensor"}, "rule is 'ceil'; expected 'global'"),
        ("mxfp8", {"rule": "moe", "inverse_global_scale": 2}, "rule is 'moe'; expected 'global'"),
        ("mxfp8", {"global_scale": -1}, "global_scale is -1; expected a positive number"),
        ("fp8", {"rule": "pow2", "global_scale": 0.3}, "rule is 'pow2' while global_scale is given"),
        ("fp8_block", {"global_scale": "tensor"}, "global_scale is set; expected none for fp8_block"),
        ("fp8_block", {"global_scale": 2}, "global_scale is set; expected none for fp8_block"),
        ("fp8_block", {"block": (64, 128)}, "block is (64, 128); expected (1, 128) or (128, 128)"),
        ("fp8_block", {"scale_layout": "interleaved"}, "is 'interleaved'; expected 'plain' for fp8_block"),
        ("mxfp4", {"packed": False}, "packed is False; expected True"),
        ("mxfp4", {"x": np.ones((2, 48), np.float32)}, "x has K = 48; expected a multiple of 32 for mxfp4"),
    ],
)
def test_refusals(place, format, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        bs.quantize(**{"x": torch.ones(2, 64, device=place.device), "format": format} | options)


@pytest.mark.parametrize("form", FORMS)
def test_given_outputs_are_filled(place, form):
    x, other = place.put(spread_values(np.random.default_rng(0), 2, 3, 5, 160))
    expected, out = bs.quantize(x, **FORMS[form]), bs.quantize(other, **FORMS[form])
    assert bs.quantize(x, **FORMS[form], out=out) is out
    assert_same_qtensor(out, expected)
    out = bs.quantize(other, **FORMS[form])
    assert bs.convert(expected, out=out) is out
    assert_same_qtensor(out, expected)
    assert_same_bits(bs.dequantize(expected, out=other), bs.dequantize(expected))
