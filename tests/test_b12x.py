"""b12x's `dense_gemm`: each keyword, and the limits and faults that are not inherited."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import blockscale as bs
from b12x_calls import (
    MODES,
    assert_is_golden_sum,
    batches_last,
    multiply,
    operand,
    operands,
    poisoned_out,
    quantized_c,
    stored_bytes_of,
    verify,
)
from blockscale._reference import ELEMENTS, decode, error_ratio
from blockscale.compat.b12x import dense_gemm
from support import DTYPES, assert_same_bits, assert_same_values, interleave

FP6_MODE = {"e2m3": "mxfp6_e2m3", "e3m2": "mxfp6_e3m2", "e4m3": "mxfp8"}


@pytest.mark.parametrize(("m", "batches"), [(1, 1), (13, 3), (130, 2)])
@pytest.mark.parametrize("format", MODES)
def test_each_mode(on, format, m, batches):
    a, b = operands(on, format, m, 136, 256, batches)
    c = dense_gemm(batches_last(a), batches_last(b), c_dtype="bfloat16", **MODES[format])
    assert (c.shape, c.stride(), c.dtype) == ((m, 136, batches), (136, 1, m * 136), torch.bfloat16)
    assert error_ratio(c.permute(2, 0, 1), a, b) <= 1
    assert_same_bits(multiply(on, a, b), c.permute(2, 0, 1))


@pytest.mark.parametrize("c_dtype", DTYPES)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp6_e3m2", "fp8_block"])
def test_output_rows_and_k_of_any_length(on, format, c_dtype):
    verify(on, *operands(on, format, 3, 77, 96), c_dtype=c_dtype)


@pytest.mark.parametrize(("m", "n", "batches"), [(0, 8, 2), (3, 0, 1), (3, 8, 0)])
def test_empty_sizes(on, m, n, batches):
    a, b = operands(on, "mxfp8", m, n, 128, batches)
    lhs, rhs = ((q.data.permute(1, 2, 0), q.scales) for q in (a, b))
    assert dense_gemm(lhs, rhs, c_dtype="float16", **MODES["mxfp8"]).shape == (m, n, batches)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("values", [[0.375], [0.375, -3]], ids=["shared", "by batch"])
def test_alpha(on, values, dtype):
    a, b = operands(on, "nvfp4")
    c = multiply(on, a, b, alpha=on.floats(values, dtype))
    assert error_ratio(c, a, b, on.floats(values)[:, None]) <= 1


def test_alpha_dtype_says_how_its_bytes_are_read(on):
    a, b = operands(on, "mxfp8")
    half = on.floats([1.5], "float16")
    for alpha, alpha_dtype, value in [
        (half, "float16", 1.5),
        (half, "bfloat16", 0.125),
        (on.floats([0.75]).view(torch.uint8), "float32", 0.75),
        (on.floats([1.5, 9], "float16").view(torch.float32), "float16", 1.5),
        (None, "float16", 1),
    ]:
        assert error_ratio(multiply(on, a, b, alpha=alpha, alpha_dtype=alpha_dtype), a, b, value) <= 1


@pytest.mark.parametrize("c_dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("format", ["mxfp6_e2m3", "nvfp4"])
def test_row_scale_equals_a_separate_multiplication(on, format, c_dtype):
    a, b = operands(on, format)
    row_scale, alpha = on.floats(np.linspace(-0.9, 0.7, 5), c_dtype), on.floats([0.3])
    c = multiply(on, a, b, c_dtype, alpha=alpha, row_scale=row_scale)
    assert error_ratio(c, a, b, alpha, row_scale=row_scale) <= 1
    assert_same_values(c, multiply(on, a, b, c_dtype, alpha=alpha) * row_scale[:, None])


@pytest.mark.parametrize(("a_preexpanded", "b_preexpanded"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("b_fmt", FP6_MODE)
@pytest.mark.parametrize("a_fmt", FP6_MODE)
def test_each_pair_of_fp6_mode(on, a_fmt, b_fmt, a_preexpanded, b_preexpanded):
    def kind(element, expanded):
        return f"{element}_bytes" if expanded and element != "e4m3" else FP6_MODE[element]

    a, b = operand(on, kind(a_fmt, a_preexpanded), 2, 5, 128), operand(on, kind(b_fmt, b_preexpanded), 2, 40, 128)
    layouts = {"a_preexpanded": a_preexpanded, "b_preexpanded": b_preexpanded, "b_packed": not b_preexpanded}
    verify(on, a, b, ab_dtype="float6_e2m3fn", a_fmt=a_fmt, b_fmt=b_fmt, **layouts)


@pytest.mark.parametrize(("m", "batches"), [(1, 1), (20, 2)])
@pytest.mark.parametrize("a_fmt", FP6_MODE)
def test_x_bf16_replaces_a_and_alpha_undoes_its_scale(on, a_fmt, m, batches):
    format = FP6_MODE[a_fmt]
    x = on.floats(np.random.default_rng(0).standard_normal((m, 128)) * np.linspace(3, 0.1, m)[:, None], "bfloat16")
    g = float(np.float32(448 * np.nanmax(ELEMENTS[format])) / np.float32(float(x.abs().max())))
    ignored, b = operand(on, format, batches, m, 128), operand(on, "mxfp6_e2m3", batches, 40, 128)
    alpha, w_gscale = on.floats([1 / (g * 4)]), on.floats([4])
    c = multiply(on, ignored, b, "float32", a_fmt=a_fmt, x_bf16=x, w_gscale=w_gscale, alpha=alpha)
    a = replace(bs.quantize(x.expand(batches, m, 128), format, inverse_global_scale=g), global_scale=None)
    assert error_ratio(c, a, b, alpha) <= 1


@pytest.mark.parametrize(("m", "n", "batches"), [(1, 64, 4), (16, 96, 4), (40, 96, 3), (131, 32, 1)])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_quantized_c(on, format, m, n, batches):
    rng = np.random.default_rng(0)
    a, b = (on.whole_numbers(rng, format, batches, rows, 128, layout="interleaved") for rows in (m, n))
    a.data[0, 0] = 0  # blocks of zeros tell the rule
    alpha, (codes, plain, interleaved) = on.floats([0.3]), quantized_c(on, m, batches * n)
    assert multiply(on, a, b, alpha=alpha, _quantized_c=(codes, plain, interleaved)).isnan().all()
    c = multiply(on, a, b, alpha=alpha)
    assert error_ratio(c, a, b, alpha) <= 1
    expected = bs.quantize(c.transpose(0, 1).reshape(m, -1), "mxfp8", rule="rows")
    assert_same_bits(codes.view(torch.uint8), expected.data)
    assert_same_bits(plain.view(torch.uint8), expected.scales)
    assert_same_bits(stored_bytes_of(interleaved), interleave(expected.scales.cpu().numpy(), padding=255))


HINTS = [
    *({"expected_m": m} for m in (1, 4096, 0, -1, 2**40)),
    {"expected_m": 2048, "mma_tiler_mn": (16, 64)},
    {"sm_count": 1},
    {"cluster_shape_mn": (2, 1)},
    {"swap_ab": True},
    {"load_path": "cpasync"},
    {"b_packed": True},
    {"sfb_k_replicated": True},
]


@pytest.mark.parametrize("format", ["mxfp8", "fp8_block"])
def test_hints_never_raise(on, format):
    a, b = operands(on, format, n=128)
    tile_major = b.data.view(2, 2, 64, 2, 128).transpose(2, 3).contiguous().view(torch.float8_e4m3fn)
    for hint in [*HINTS, {"rhs_values_tiled": tile_major}]:
        verify(on, a, b, **hint)


@pytest.mark.parametrize(("m", "n"), [(8, 4096), (1, 4097)])
def test_shapes_on_which_b12x_splits_k(place, m, n):
    # The sums are exact, so a lost slice, a lost column or a second rounding would change the bits.
    a, b = (place.whole_numbers(np.random.default_rng(0), "mxfp8", 1, r, 4096, layout="interleaved") for r in (m, n))
    exact = bs.dequantize(a).double() @ bs.dequantize(b).double().mT
    assert_same_values(multiply(place, a, b, mma_tiler_mn=(16, 128)), exact.bfloat16())


def test_strides_are_honoured(on):
    def spread(tensor):
        rows, width, batches = tensor.shape
        frame = torch.full((rows, batches, width + 32), 255, dtype=torch.uint8, device=on.device)
        return frame.transpose(1, 2)[:, :width].copy_(tensor.view(torch.uint8))

    a, b = operands(on, "mxfp8")
    lhs, rhs = ((spread(codes), scales) for codes, scales in map(batches_last, (a, b)))
    frame = on.poisoned(5, 2, 50).transpose(1, 2)
    out = dense_gemm(lhs, rhs, frame[:, 3:43], c_dtype="float32", **MODES["mxfp8"])
    assert error_ratio(out.permute(2, 0, 1), a, b) <= 1
    assert frame.isnan().sum() == frame.numel() - out.numel()


def other_rhs(target, *shape):
    return {"rhs": batches_last(operand(target, "mxfp8", *shape))}


FP6 = {"ab_dtype": "float6_e2m3fn", "a_fmt": "e4m3"}
# Changes to the arguments of an MXFP8 product with M = 5, N = 64, K = 256 and L = 2.
BAD_CALLS = [
    (lambda c, t: {"sf_vec_size": 16}, "(ab_dtype, sf_dtype, sf_vec_size) is ('float8_e4m3fn', 'float8_e8m0fnu', 16)"),
    (lambda c, t: {"sf_dtype": "float32"}, "(ab_dtype, sf_dtype, sf_vec_size) is"),
    (lambda c, t: {"block_fp8": True}, "expected ('float8_e4m3fn', 'float32', 128) with block_fp8"),
    (lambda c, t: MODES["mxfp4"] | {"plain_fp8": True}, "with plain_fp8"),
    (lambda c, t: {"c_dtype": "int8"}, "c_dtype is 'int8'"),
    (lambda c, t: {"c_dtype": "float16"}, "out has dtype torch.bfloat16; expected float16"),
    (lambda c, t: {"lhs": c["lhs"][0]}, "lhs is of type Tensor; expected a tuple of 2"),
    (lambda c, t: {"lhs": (c["lhs"][0][..., 0], c["lhs"][1])}, "lhs has shape (5, 256); expected (M, row bytes, L)"),
    (lambda c, t: {"lhs": (c["lhs"][0].contiguous(), c["lhs"][1])}, "lhs: data has a stride of 2 along its rows"),
    (lambda c, t: {"lhs": (c["lhs"][0], c["lhs"][1][..., :1])}, "lhs: scales has 1024 bytes; expected 2048"),
    (lambda c, t: {"rhs": (c["rhs"][0], c["rhs"][1].contiguous())}, "rhs: scales has strides"),
    (lambda c, t: other_rhs(t, 1, 64, 256), "rhs has shape (64, 256, 1); expected (rows, row bytes, 2)"),
    (lambda c, t: other_rhs(t, 2, 64, 128), "b has K = 128; expected 256"),
    (lambda c, t: {"out": c["out"][:4]}, "out has shape (4, 64, 2); expected (5, 64, 2)"),
    (lambda c, t: {"out": c["out"].contiguous()}, "out has a stride of 2 along its rows"),
    (lambda c, t: {"alpha": t.poisoned(3)}, "alpha has 3 elements; expected one, or one for each of 2"),
    (lambda c, t: {"alpha": t.poisoned(1).half(), "alpha_dtype": "float32"}, "alpha has 2 bytes; expected a multiple"),
    (lambda c, t: {"row_scale": t.poisoned(4)}, "row_scale has shape (4,)"),
    (lambda c, t: {"b_fmt": "e2m3"}, "b_fmt is given with ab_dtype 'float8_e4m3fn'"),
    (lambda c, t: {"a_preexpanded": True}, "a_preexpanded is given with ab_dtype"),
    (lambda c, t: FP6 | {"b_fmt": "e5m2"}, "b_fmt is 'e5m2'; expected one of e2m3, e3m2, e4m3"),
    (lambda c, t: FP6 | {"w_gscale": t.poisoned(1)}, "w_gscale is given alone"),
    (
        lambda c, t: FP6 | {"b_fmt": "e4m3", "x_bf16": t.poisoned(1, 256), "w_gscale": t.poisoned(1)},
        "x_bf16 has shape (1, 256); expected (5, 256)",
    ),
    (lambda c, t: {"_quantized_c": quantized_c(t, 5, 64)}, "_quantized_c[0] has shape (5, 64); expected (5, 128)"),
    (lambda c, t: {"_quantized_c": quantized_c(t, 5, 128), "c_dtype": "float16"}, "expected 'bfloat16', since"),
]


@pytest.mark.parametrize(("change", "message"), BAD_CALLS, ids=range(len(BAD_CALLS)))
def test_bad_input_is_refused_before_anything_is_written(place, change, message):
    lhs, rhs = map(batches_last, operands(place, "mxfp8", n=64))
    call = {"lhs": lhs, "rhs": rhs, "out": poisoned_out(place, 5, 64, 2), "c_dtype": "bfloat16", **MODES["mxfp8"]}
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        dense_gemm(**call | change(call, place))
    assert call["out"].isnan().all()


def golden_operand(target, data, scales, format, block_rows=128):
    if format.startswith("fp8"):
        block = {"block": (block_rows, 128)} if scales is not None else {}
        return bs.QTensor(target.put(data), None if scales is None else target.put(scales[None]), format, **block)
    return bs.QTensor(target.put(data), target.put(scales), format, scale_layout="interleaved")


GOLDEN_CASES = {"nvfp4": "nvfp4", "fp8": "fp8", "block": "fp8_block", "mx_e2m1_e2m1": "mxfp4", "mx_e4m3_e4m3": "mxfp8"}
GOLDEN_FP6_CASES = ["mx_e2m3_e2m3", "mx_e3m2_e3m2", "mx_e4m3_e2m3", "mx_e2m3_e3m2", "mx_e3m2_e4m3"]


@pytest.mark.parametrize("case", [*GOLDEN_CASES, *GOLDEN_FP6_CASES])
def test_golden_products(on, golden, case):
    files, formats, keywords = golden("gemm_dense"), [GOLDEN_CASES.get(case)] * 2, {}
    if case in GOLDEN_FP6_CASES:
        _, a_fmt, b_fmt = case.split("_")
        formats = FP6_MODE[a_fmt], FP6_MODE[b_fmt]
        keywords = {"ab_dtype": "float6_e3m2fn", "a_fmt": a_fmt, "b_fmt": b_fmt}
    a = golden_operand(on, files[f"{case}.a"], files.get(f"{case}.sfa"), formats[0], block_rows=1)
    b = golden_operand(on, files[f"{case}.b"], files.get(f"{case}.sfb"), formats[1])
    alpha = on.put(files.get(f"{case}.alpha", np.ones(1, np.float32)))
    assert_is_golden_sum(multiply(on, a, b, "float32", alpha=alpha, **keywords), a, b, files[f"{case}.acc"], alpha)


@pytest.mark.parametrize("element", ["e2m3", "e3m2"])
def test_golden_x_bf16(on, golden, element):
    # Its second group's g comes from that group's largest magnitude. Weights of the identity return the codes' values.
    files, format = golden("quant_mx_b12x"), FP6_MODE[element]
    rows, k = files[f"{element}.rows"][1], files[f"{element}.x"].shape[-1]
    a = golden_operand(on, files[f"{element}.data"][1:, :rows], files[f"{element}.sf"][1:], format)
    identity = on.holding(format, np.eye(k)[None], layout="interleaved")
    x = on.put(files[f"{element}.x"][1, :rows])
    c = multiply(on, operand(on, format, 1, rows, k), identity, "float32", x_bf16=x, w_gscale=on.floats([1]))
    assert_same_values(c, decode(a).float())


def operands_for(target, sums, parts):
    """MXFP8 operands whose product is exactly `sums`. Each part holds 4 bits of a sum, in a block of its own."""
    batches, m, n = sums.shape
    a = sums.new_zeros(batches, m, n, parts, 32)
    for part in range(parts):
        a[..., part, 0] = (sums.view(torch.int32) & -(1 << 20)).view(torch.float32)
        sums = sums - a[..., part, 0]
    b = target.holding("mxfp8", np.eye(n).repeat(parts * 32, 1)[None].repeat(batches, 0), layout="interleaved")
    return bs.quantize(a.flatten(2), "mxfp8", scale_layout="interleaved"), b


@pytest.mark.parametrize(("name", "c_dtype"), [("bf16", "bfloat16"), ("f16", "float16")])
def test_golden_epilogue(on, golden, name, c_dtype):
    files = {key: on.put(array) for key, array in golden("fused").items() if key.startswith("epi.")}
    a, b = operands_for(on, files["epi.acc"][None], 6)
    alpha, row_scale = files["epi.alpha"], files[f"epi.{name}.row_scale"]
    for result, terms in {
        "plain": {},
        "c": {"alpha": alpha},
        "c_row": {"alpha": alpha, "row_scale": row_scale},
    }.items():
        assert_same_values(multiply(on, a, b, c_dtype, **terms)[0], files[f"epi.{name}.{result}"])


def test_golden_quantized_c(on, golden):
    files = golden("fused")
    batches, m, n = files["quantc.c"].shape
    a, b = operands_for(on, on.put(files["quantc.c"]).float(), 2)
    codes, plain, interleaved = quantized_c(on, m, batches * n)
    interleaved.view(torch.uint8).fill_(127)
    multiply(on, a, b, _quantized_c=(codes, plain, interleaved))
    assert_same_values(codes.float(), on.put(files["quantc.values"]).view(codes.dtype).float())
    assert_same_bits(plain.view(torch.uint8), files["quantc.scale_rows"])
    assert_same_bits(stored_bytes_of(interleaved), files["quantc.scale_mma"][0])


@pytest.mark.parametrize("element", ["e2m3", "e3m2"])
def test_golden_recipe_with_a_scale_for_each_row(on, golden, element):
    files, format = golden("fused"), FP6_MODE[element]
    a = golden_operand(on, files[f"perrow_{element}.data"][None], files[f"perrow_{element}.sf"], format)
    row_scale = on.put(files[f"perrow_{element}.row_scale"])
    c = multiply(on, a, on.holding(format, np.eye(128)[None], layout="interleaved"), row_scale=row_scale)
    assert_same_values(c, decode(a).bfloat16() * row_scale[:, None])
