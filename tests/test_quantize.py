"""NVFP4's quantizers give other projects' bits, and the same bits on every device."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blockscale as bs
from blockscale._reference import decode
from quantizing import assert_same_qtensor, poisoned_allocations, spread_values
from support import DTYPES, LAYOUTS, NAN_SCALE, assert_same_bits, host, interleave

RULES = ("b12x", "torchao", "modelopt")


pytestmark = pytest.mark.usefixtures(poisoned_allocations.__name__)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("case", ["auto", "f32", "unit"])
def test_golden_bits(place, golden, case, rule):
    files = golden("quant_nvfp4")
    x, g, d = (files[f"{case}.{name}"] for name in "xgd")
    given = {"inverse_global_scale": g.item()} if rule == "b12x" else {"global_scale": d.item()}
    for options in [given] if case == "unit" else [given, {}]:
        q = bs.quantize(place.put(x), "nvfp4", rule=rule, **options)
        assert_same_bits(q.data, files[f"{case}.{rule}.data"])
        assert_same_bits(q.scales, files[f"{case}.{rule}.scales"])
        assert q.global_scale.item() == (1 / g if rule == "b12x" else d).item()
    if rule == "b12x":
        q = bs.quantize(place.put(x), "nvfp4", scale_layout="interleaved", **given)
        assert_same_bits(q.scales.ravel(), files[f"{case}.b12x.sf"].ravel())


def test_golden_ragged_batches(place, golden):
    files = golden("quant_nvfp4")
    x, rows, g = (place.put(files[f"ragged.{name}"]) for name in ("x", "rows", "g"))
    q = bs.quantize(x, "nvfp4", inverse_global_scale=g.view(-1, 1), scale_layout="interleaved", counts=rows.int())
    assert_same_bits(q.data, files["ragged.data"])
    assert_same_bits(q.scales, files["ragged.sf"])


def test_golden_element_encodings(place, golden):
    files = golden("elements")
    usable = np.abs(files["e2m1.x"]) <= 6
    x = np.full((usable.sum(), 16), 6, np.float32)  # so every block's scale is 1
    x[:, 0] = files["e2m1.x"][usable]
    q = bs.quantize(place.put(x), "nvfp4", global_scale=1, rule="torchao")
    assert_same_bits(q.data[:, 0] & 15, files["e2m1.codes"][usable])


@given(
    shape=st.tuples(st.integers(0, 3), st.integers(0, 140), st.integers(0, 70).map(lambda j: 16 * j)),
    rule=st.sampled_from(RULES),
    layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from(DTYPES),
    global_scale=st.sampled_from(["tensor", "row", 0.003]),
)
def test_a_batch_gets_the_bits_that_the_cpu_gives_it_alone(place, shape, rule, layout, dtype, global_scale):
    x = spread_values(np.random.default_rng(shape), *shape).astype(dtype)
    q = bs.quantize(place.put(x), "nvfp4", global_scale, rule=rule, scale_layout=layout)
    assert q.shape == shape
    for batch, values in enumerate(x):
        alone = bs.quantize(values.astype(np.float32), "nvfp4", global_scale, rule=rule)
        assert_same_bits(q.data[batch], alone.data)
        assert_same_bits(q.scales[batch], alone.scales if layout == "plain" else interleave(alone.scales, 0))
        stored = q.global_scale[batch] if q.global_scale.ndim else q.global_scale
        assert_same_bits(stored.ravel(), alone.global_scale.ravel())


@pytest.mark.parametrize("rule", RULES)
def test_a_large_matrix_gets_the_cpus_bits(place, rule):
    x = spread_values(np.random.default_rng(0), 70_000, 528)
    assert_same_qtensor(bs.quantize(place.put(x), "nvfp4", rule=rule), bs.quantize(x, "nvfp4", rule=rule))


@pytest.mark.parametrize("rule", RULES)
def test_a_scale_for_each_row_treats_rows_as_tensors(place, rule):
    x = place.put(spread_values(np.random.default_rng(0), 5, 96))
    q = bs.quantize(x, "nvfp4", "row", rule=rule)
    for r in range(5):
        row = bs.QTensor(q.data[r : r + 1], q.scales[r : r + 1], "nvfp4", q.global_scale[r])
        assert_same_qtensor(row, bs.quantize(x[r : r + 1], "nvfp4", rule=rule))


@pytest.mark.parametrize("global_scale", ["tensor", "row"])
@pytest.mark.parametrize("junk", [np.nan, 1e30])
def test_rows_past_the_counts_have_no_effect(place, global_scale, junk):
    counts = [0, 3, 130, -1, 2**40]
    x = spread_values(np.random.default_rng(0), 5, 130, 80)
    beyond = np.arange(130) >= np.array(counts)[:, None]
    x[beyond] = 0
    expected = bs.quantize(x, "nvfp4", global_scale, scale_layout="interleaved")
    x[beyond] = junk
    on_device = place.put(np.array([0, 3, 130, -1, 999], np.int32))
    assert_same_qtensor(
        bs.quantize(place.put(x), "nvfp4", global_scale, scale_layout="interleaved", counts=on_device), expected
    )
    assert_same_qtensor(
        bs.quantize(place.put(x), "nvfp4", global_scale, scale_layout="interleaved", counts=counts), expected
    )


@pytest.mark.parametrize(("rule", "scale"), [("b12x", 0x00), ("torchao", 0x08), ("modelopt", 0x38)])
def test_zeros(place, rule, scale):
    q = bs.quantize(torch.zeros(3, 32, device=place.device), "nvfp4", rule=rule)
    assert (q.global_scale.item(), q.scales.unique().tolist(), q.data.unique().tolist()) == (1, [scale], [0])


@pytest.mark.parametrize("rule", RULES)
def test_nan_and_infinity_stay_in_their_blocks(place, rule):
    x = np.ones((2, 48), np.float32)
    clean = bs.quantize(x, "nvfp4", rule=rule)
    x[1, 17], x[1, 32] = np.nan, -np.inf
    q = bs.quantize(place.put(x), "nvfp4", rule=rule)
    clean.scales[1, 1:] = NAN_SCALE, 0x7E
    assert_same_bits(q.scales, clean.scales)
    assert_same_bits(q.data[0], clean.data[0])
    assert q.data[1, 16] & 15 == 0xF


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("size", [1e-44, 1e-36, 1e-30, 1e37])
def test_extreme_magnitudes_stay_finite(place, rule, size):
    x = (np.linspace(-1, 1, 64).reshape(2, 32) * size).astype(np.float32)
    error = np.abs(host(bs.dequantize(bs.quantize(place.put(x), "nvfp4", rule=rule))) - x.astype(float)).max()
    assert error <= max(size / 5, 1e-37)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale_shape", [None, (), (131,), (2, 1), (2, 131)])
def test_dequantize_rounds_the_exact_value(place, layout, dtype, scale_shape):
    rng = np.random.default_rng(0)
    global_scale = None if scale_shape is None else np.array(rng.uniform(0.01, 2, scale_shape), np.float32)
    q = place.random(rng, 2, 131, 80, layout=layout, global_scale=global_scale)
    expected = host(decode(q)).astype(np.float32).astype(getattr(ml_dtypes, dtype, dtype))
    assert_same_bits(bs.dequantize(q, dtype), expected)
