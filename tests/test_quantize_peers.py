"""The MX and FP8 quantizers give other projects' bits: from their saved outputs, and from torchao itself."""

import numpy as np
import pytest
import torch

import blockscale as bs
from quantizing import MX, poisoned_allocations, spread_values
from support import assert_same_bits, host, interleave

pytestmark = pytest.mark.usefixtures(poisoned_allocations.__name__)


def byte_codes(q):
    """The codes of an FP4 matrix, or of one that has a byte for each."""
    data = host(q.data)
    return np.stack([data & 15, data >> 4], axis=-1).reshape(q.shape) if q.format == "mxfp4" else data


@pytest.mark.parametrize("element", MX)
def test_golden_element_values(place, golden, element):
    table = golden("elements")[f"{element}.table"]
    codes = np.resize(np.arange(len(table), dtype=np.uint8), (1, 256))
    data = codes[:, ::2] | codes[:, 1::2] << 4 if element == "e2m1" else codes
    unit = np.full((1, 8), 127, np.uint8)
    q = bs.QTensor(place.put(data), place.put(unit), MX[element], packed="6" not in MX[element])
    got, expected = host(bs.dequantize(q))[0], np.resize(table, 256)
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


def test_golden_scale_values(place, golden):
    ones, scales = np.full((256, 32), 0x38, np.uint8), np.arange(256, dtype=np.uint8)[:, None]
    values = bs.dequantize(bs.QTensor(place.put(ones), place.put(scales), "mxfp8"))
    np.testing.assert_array_equal(host(values[:, 0]), golden("elements")["e8m0.table"])


@pytest.mark.parametrize("element", MX)
def test_golden_element_encodings(place, golden, element):
    files = golden("elements")
    largest, probes = np.nanmax(files[f"{element}.table"]), files[f"{element}.x"]
    usable = np.abs(probes) < 2 ** np.ceil(np.log2(largest))  # under the floor rule, these leave the scale at 1
    x = np.full((usable.sum(), 32), largest, np.float32)
    x[:, 5] = probes[usable]
    q = bs.quantize(place.put(x), MX[element], rule="floor", packed="6" not in MX[element])
    assert_same_bits(byte_codes(q)[:, 5], files[f"{element}.codes"][usable])


def test_golden_e4m3_encodings_saturate(place, golden):
    files = golden("elements")
    x, codes = (np.resize(files[f"e4m3.{name}"], (1, 2048)) for name in ("x", "codes"))
    assert_same_bits(bs.quantize(place.put(x), "fp8", global_scale=1).data, codes)


@pytest.mark.parametrize("rule", ["floor", "ceil"])
@pytest.mark.parametrize("element", MX)
@pytest.mark.parametrize("case", ["bf16", "f32", "nonfinite"])
def test_golden_mx(place, golden, case, element, rule):
    files = golden("quant_mx")
    data, scales = (files[f"{case}.{element}.{rule}.{name}"] for name in ("data", "scales"))
    q = bs.quantize(place.put(files[f"{case}.x"]), MX[element], rule=rule, packed="6" not in MX[element])
    assert q.global_scale is None
    assert_same_bits(q.scales, scales)
    specified = np.repeat(scales != 255, data.shape[1] // scales.shape[1], axis=1)
    assert_same_bits(host(q.data)[specified], data[specified])


def test_golden_rows_rule(place, golden):
    files = golden("quant_mx_b12x")
    q = bs.quantize(place.put(files["rows8.x"]), "mxfp8", rule="rows")
    assert_same_bits(q.data, files["rows8.data"])
    assert_same_bits(q.scales, files["rows8.scales"])
    assert_same_bits(interleave(host(q.scales), 127), files["rows8.sf"][0])


def test_golden_moe_rule(place, golden):
    files = golden("quant_mx_b12x")
    counts = files["moe8.rows"].tolist()
    q = bs.quantize(place.put(files["moe8.x"]), "mxfp8", rule="moe", scale_layout="interleaved", counts=counts)
    assert_same_bits(q.data, files["moe8.data"])
    assert_same_bits(q.scales, files["moe8.sf"])


@pytest.mark.parametrize("element", ["e2m3", "e3m2"])
def test_golden_global_rule(place, golden, element):
    files = golden("quant_mx_b12x")
    x, rows, g, data, sf = (files[f"{element}.{name}"] for name in ("x", "rows", "g", "data", "sf"))
    options = {"format": MX[element], "scale_layout": "interleaved", "counts": rows.tolist()}
    for batches, scale, stored in [
        (slice(0, 2), {"inverse_global_scale": place.put(g[:, None])}, 1 / g[:, None]),
        (slice(0, 1), {"rule": "global"}, None),
        (slice(1, 2), {"global_scale": "tensor"}, 1 / g[1:, None]),
    ]:
        q = bs.quantize(place.put(x), **options, **scale)
        assert_same_bits(q.data[batches], data[batches])
        assert_same_bits(q.scales[batches], sf[batches])
        if stored is None:
            assert q.global_scale is None
        else:
            assert_same_bits(q.global_scale[batches], stored)


@pytest.mark.parametrize(("name", "rule"), [("f32", None), ("pow2", "pow2")])
@pytest.mark.parametrize(("case", "block"), [("act", (1, 128)), ("weight", None)])
def test_golden_block_fp8(place, golden, case, block, name, rule):
    files = golden("quant_fp8")
    q = bs.quantize(place.put(files[f"{case}.x"]), "fp8_block", rule=rule, block=block)
    assert q.global_scale is None
    assert_same_bits(q.data, files[f"{case}.{name}.data"])
    assert_same_bits(q.scales, files[f"{case}.{name}.scales"])


def test_golden_per_tensor_fp8(place, golden):
    files = golden("quant_fp8")
    for scale in (None, files["tensor.scale"].item()):
        q = bs.quantize(place.put(files["tensor.x"]), "fp8", scale)
        assert (q.scales, q.global_scale.item()) == (None, files["tensor.scale"].item())
        assert_same_bits(q.data, files["tensor.data"])


def torchao_module(name):
    return pytest.importorskip(f"torchao.prototype.mx_formats.{name}", reason="torchao is not installed")


def fresh_values(dtype):
    return torch.tensor(spread_values(np.random.default_rng(1), 257, 1056)).to(getattr(torch, dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("rule", "mode"), [("floor", "FLOOR"), ("ceil", "RCEIL")])
@pytest.mark.parametrize("element", MX)
def test_torchao_mx(place, element, rule, mode, dtype):
    module = torchao_module("mx_tensor")
    types = {"e2m1": torch.float4_e2m1fn_x2, "e2m3": "fp6_e2m3", "e3m2": "fp6_e3m2", "e4m3": torch.float8_e4m3fn}
    x = fresh_values(dtype)
    scales, data = module.to_mx(x, types[element], 32, module.ScaleCalculationMode[mode])
    q = bs.quantize(x.to(place.device), MX[element], rule=rule, packed="6" not in MX[element])
    assert_same_bits(q.scales, scales.view(torch.uint8))
    assert_same_bits(q.data, data.view(torch.uint8))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_torchao_nvfp4(place, dtype):
    module = torchao_module("nvfp4_tensor")
    x = fresh_values(dtype)
    global_scale = module.per_tensor_amax_to_scale(x.abs().max())
    scales, data = module.nvfp4_quantize(x, 16, global_scale)
    q = bs.quantize(x.to(place.device), "nvfp4", rule="torchao")
    assert_same_bits(q.global_scale, global_scale)
    assert_same_bits(q.scales, scales.view(torch.uint8))
    assert_same_bits(q.data, data.view(torch.uint8))
