"""Bad input raises an error that names the argument, what came and what was expected, and nothing is written."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import blockscale as bs

# Each case changes the second of two groups (4 x 6 x 32), or the call.
BAD_CALLS = [
    (lambda c, t: c.update(a=c["a"][0]), TypeError, "a is of type QTensor; expected a list"),
    (lambda c, t: c["b"].pop(), ValueError, "b has 1 items; expected 2"),
    (lambda c, t: c["out"].pop(), ValueError, "out has 1 items; expected 2"),
    (lambda c, t: second(c, "a", [[0.0]]), TypeError, "a[1] is of type list; expected a QTensor or an array"),
    (lambda c, t: second(c, "b", None), TypeError, "b[1] is of type NoneType; expected a QTensor"),
    (lambda c, t: second(c, "b", t.ones(6, 48)), ValueError, "b[1] has K = 48; expected 32, as in a[1]"),
    (
        lambda c, t: second(c, "b", t.random(np.random.default_rng(0), 2, 6, 32)),
        ValueError,
        "b[1] has 2 batches; expected 1",
    ),
    (lambda c, t: second(c, "out", [[0.0]]), TypeError, "out[1] is of type list; expected a NumPy array"),
    (lambda c, t: second(c, "out", t.poisoned(6, 4)), ValueError, "out[1] has shape (6, 4); expected (4, 6)"),
    (lambda c, t: second(c, "out", t.poisoned(24)), ValueError, "out[1] has shape (24,); expected (rows, columns)"),
    (
        lambda c, t: second(c, "out", t.poisoned(6, 4).T),
        ValueError,
        "out[1] has a stride of 4 along its rows; expected 1",
    ),
    (
        lambda c, t: second(c, "out", t.poisoned(1, 6).expand(4, 6)),
        ValueError,
        "out[1] has a stride of 0, so its rows overlap",
    ),
    (
        lambda c, t: second(c, "out", c["out"][0]),
        ValueError,
        "out[1] starts where out[0] does; expected outputs that do not overlap",
    ),
    (
        lambda c, t: second(c, "out", t.poisoned(4, 6).double()),
        TypeError,
        "out[1] has dtype float64; expected float32 or float16 or",
    ),
    (
        lambda c, t: c.update(out_dtype=torch.float16),
        TypeError,
        "out[0] has dtype float32; expected float16, the out_dtype",
    ),
    (
        lambda c, t: c.update(out_dtype=torch.int8),
        TypeError,
        "out_dtype is torch.int8; expected float32, float16 or bfloat16",
    ),
    (lambda c, t: c.update(alpha=1e50), ValueError, "alpha[0] is 1e+50; expected a number that FP32 can hold"),
    (lambda c, t: c.update(tile=(2**32 + 128, 0)), TypeError, "tile is (4294967424, 0); expected a tuple of two"),
    (lambda c, t: second(c, "out", t.poisoned(4, 6).to_sparse()), TypeError, "out[1] is sparse"),
    (lambda c, t: second(c, "out", freed(t.poisoned(5, 6))), ValueError, "out[1] has had its storage freed"),
    (lambda c, t: second(c, "out", negated(t.poisoned(4, 6))), TypeError, "out[1] is sparse, nested or lazily negated"),
    (lambda c, t: second(c, "a", freed(t.poisoned(5, 32).half())), ValueError, "a[1] has had its storage freed"),
    (lambda c, t: c.update(alpha="2"), TypeError, "alpha is of type str; expected a number or a float32 array"),
    (lambda c, t: c.update(alpha=[1, 2, 3]), ValueError, "alpha has 3 items; expected 2"),
    (
        lambda c, t: c.update(alpha=[1, t.poisoned(1).double()]),
        TypeError,
        "alpha[1] has dtype float64; expected float32",
    ),
    (lambda c, t: c.update(alpha=[1, t.poisoned(4)]), ValueError, "alpha[1] has shape (4,); expected ()"),
    (lambda c, t: c.update(bias=t.poisoned(6)), TypeError, "bias is of type Tensor; expected a list"),
    (lambda c, t: c.update(bias=[None, t.poisoned(4)]), ValueError, "bias[1] has shape (4,); expected (6,)"),
    (lambda c, t: c.update(row_scale=[None]), ValueError, "row_scale has 1 items; expected 2"),
    (lambda c, t: c.update(backend="sm70"), ValueError, "backend is 'sm70'; expected one of 'auto', "),
    (lambda c, t: c.update(backend=90), TypeError, "backend is of type int; expected one of"),
    (lambda c, t: c.update(backend="sm90" if t.device == "cpu" else "cpu"), ValueError, "which cannot use data on"),
    (lambda c, t: c.update(tile=(64, 8)), ValueError, "tile is (64, 8); expected 0, 128 or 256 weight rows"),
    (lambda c, t: c.update(tile=128), TypeError, "tile is 128; expected a tuple of two 32-bit integers"),
    (lambda c, t: second(c, "out", torch.empty(4, 6, device="meta")), ValueError, "out[1] is on meta; expected"),
]

# Changes to the arguments of gemm, on BF16 values (4 x 32) and weights (6 x 32).
BAD_GEMMS = [
    (lambda c, t: {"a": None}, TypeError, "a is of type NoneType; expected a QTensor or an array"),
    (lambda c, t: {"a": c["a"].double()}, TypeError, "a has dtype float64; expected float32 or float16 or bfloat16"),
    (lambda c, t: {"a": c["a"][0, 0]}, ValueError, "a has shape (); expected (..., K)"),
    (lambda c, t: {"a": c["a"][:, :16]}, ValueError, "b has K = 32; expected 16, as in a"),
    (lambda c, t: {"a": c["a"].T.contiguous().T}, ValueError, "a has a stride of 4 along its rows; expected 1"),
    (lambda c, t: {"a": c["a"].to_sparse()}, TypeError, "a is sparse"),
    (lambda c, t: {"a": negated(c["a"])}, TypeError, "a is sparse, nested or lazily negated"),
    (lambda c, t: {"a": nested(c["a"])}, TypeError, "a is sparse, nested or lazily negated"),
    (lambda c, t: {"a": freed(c["a"].repeat(2, 1)[3:])}, ValueError, "a has had its storage freed"),
    (lambda c, t: {"a": c["a"].view(1, 2, 2, 32)}, ValueError, "out has shape (4, 6); expected (1, 2, 2) and then N"),
    (
        lambda c, t: {"a": c["a"].new_ones(3, 3, 3, 32)[:2, :2, :2], "out": None},
        ValueError,
        "a has strides (288, 96, 32, 1) and out has (24, 12, 6, 1); expected leading dimensions that can be viewed",
    ),
    (lambda c, t: {"b": c["a"]}, TypeError, "b is of type Tensor; expected a QTensor or prepared weights"),
    (lambda c, t: {"b": batched(t)}, ValueError, "b has 2 batches; expected 1, as in a"),
    (lambda c, t: {"a": c["a"].expand(3, 4, 32), "b": batched(t)}, ValueError, "expected 3, as in a, or 1"),
    (lambda c, t: {"a": c["a"][0], "b": batched(t)}, ValueError, "b has shape (2, 6, 32); expected (N, K)"),
    (lambda c, t: {"out": c["out"][:3]}, ValueError, "out has shape (3, 6); expected (4, 6)"),
    (lambda c, t: {"out": c["out"].to_sparse()}, TypeError, "out is sparse"),
    (lambda c, t: {"out": freed(t.poisoned(5, 6))}, ValueError, "out has had its storage freed"),
    (lambda c, t: {"out": negated(c["out"])}, TypeError, "out is sparse, nested or lazily negated"),
    (lambda c, t: {"out": nested(c["out"])}, TypeError, "out is sparse, nested or lazily negated"),
    (lambda c, t: {"out_dtype": "float16"}, TypeError, "out has dtype float32; expected float16, the out_dtype"),
    (lambda c, t: {"alpha": t.poisoned(4)}, ValueError, "alpha has shape (4,); expected ()"),
    (lambda c, t: {"bias": 1.0}, TypeError, "bias is of type float; expected a NumPy array or a PyTorch tensor"),
    (lambda c, t: {"bias": t.poisoned(4)}, ValueError, "bias has shape (4,); expected (6,)"),
    (lambda c, t: {"bias": t.poisoned(4, 6)}, ValueError, "bias has shape (4, 6); expected (6,)"),
    (lambda c, t: {"bias": t.poisoned(6).double()}, TypeError, "bias has dtype float64; expected float32 or"),
    (lambda c, t: {"row_scale": t.poisoned(4, 1)}, ValueError, "row_scale has shape (4, 1); expected (4,)"),
    (lambda c, t: {"row_scale": t.poisoned()}, ValueError, "row_scale has shape (); expected (4,)"),
    (lambda c, t: {"expected_m": -1}, ValueError, "expected_m is -1; expected a size from 0 to"),
    (lambda c, t: {"expected_m": 1.5}, TypeError, "expected_m is 1.5; expected a 32-bit integer"),
    (lambda c, t: {"batch_invariant": "no"}, TypeError, "batch_invariant is 'no'; expected True or False"),
]

# A kind, and changes to the arguments of a 4 x 160 QTensor of that kind.
BAD_FORMATS = [
    ("mxfp4", lambda q: {"data": q.data[:, :72]}, ValueError, "data has K = 144; expected a multiple of 32 for mxfp4"),
    ("mxfp4", lambda q: {"scales": q.scales.view(torch.float8_e4m3fn)}, TypeError, "expected uint8 or float8_e8m0fnu"),
    ("mxfp4", lambda q: {"data": q.data.view(torch.float8_e4m3fn)}, TypeError, "data has dtype float8_e4m3fn"),
    ("mxfp8", lambda q: {"data": q.data.view(torch.float8_e5m2)}, TypeError, "expected uint8 or float8_e4m3fn"),
    ("mxfp8", lambda q: {"packed": False}, ValueError, "packed is False; expected True, since mxfp8"),
    ("mxfp6_e2m3", lambda q: {"data": q.data[:, :97]}, ValueError, "data has rows of 97 bytes; expected a multiple"),
    ("mxfp6_e2m3", lambda q: {"packed": False}, ValueError, "data has K = 120; expected a multiple of 32"),
    ("mxfp6_e2m3", lambda q: {"packed": "no"}, TypeError, "packed is 'no'; expected True or False"),
    ("fp8", lambda q: {"scales": q.data.float()}, ValueError, "scales is given; expected None, since fp8"),
    ("fp8", lambda q: {"scale_layout": "interleaved"}, ValueError, "scale_layout is 'interleaved'; expected 'plain'"),
    ("fp8_block", lambda q: {"scales": None}, TypeError, "scales is of type NoneType"),
    ("fp8_block", lambda q: {"scales": q.scales.half()}, TypeError, "scales has dtype float16; expected float32"),
    ("fp8_block", lambda q: {"block": (64, 64)}, ValueError, "block is (64, 64); expected (1, 128) or (128, 128)"),
    ("fp8_rows", lambda q: {"block": None}, ValueError, "expected (1, 2) plain scales for shape (4, 160) in blocks of"),
]

# Changes to the arguments of a 4 x 32 QTensor.
BAD_QTENSORS = [
    (lambda q: {"format": "int4"}, ValueError, "format is 'int4'; expected one of 'nvfp4'"),
    (
        lambda q: {"scale_layout": "swizzled"},
        ValueError,
        "scale_layout is 'swizzled'; expected one of 'plain', 'interleaved'",
    ),
    (lambda q: {"data": q.data.tolist()}, TypeError, "data is of type list"),
    (lambda q: {"data": q.data.float()}, TypeError, "data has dtype float32; expected uint8 or float4_e2m1fn"),
    (lambda q: {"data": q.data[0]}, ValueError, "data has shape (16,); expected (rows, columns)"),
    (lambda q: {"data": q.data[:, :12]}, ValueError, "data has K = 24; expected a multiple of 16"),
    (lambda q: {"data": q.data[:, ::2]}, ValueError, "data has a stride of 2 along its rows"),
    (lambda q: {"data": q.data[:1].expand(2**30 + 1, 16)}, ValueError, "expected each size to be from 0 to 1073741824"),
    (lambda q: {"scales": None}, TypeError, "scales is of type NoneType"),
    (
        lambda q: {"scales": q.scales.view(torch.float8_e8m0fnu)},
        TypeError,
        "scales has dtype float8_e8m0fnu; expected uint8 or",
    ),
    (lambda q: {"scales": q.scales[:3]}, ValueError, "scales has shape (3, 2); expected (4, 2) plain scales"),
    (lambda q: {"scales": q.scales.T.contiguous().T}, ValueError, "scales has a stride of 4 along its rows"),
    (lambda q: {"scale_layout": "interleaved"}, ValueError, "scales has 8 bytes; expected 512 interleaved scales"),
    (
        lambda q: {"scales": q.scales.new_zeros(1024)[::2], "scale_layout": "interleaved"},
        ValueError,
        "scales has strides (2,)",
    ),
    (
        lambda q: {"global_scale": q.data.new_ones(3).float()},
        ValueError,
        "global_scale has shape (3,); expected (), (4,)",
    ),
    (
        lambda q: {"global_scale": q.data.new_ones(()).half()},
        TypeError,
        "global_scale has dtype float16; expected float32",
    ),
    (lambda q: {"global_scale": "tensor"}, TypeError, "global_scale is of type str"),
    (lambda q: {"block": (1, 128)}, ValueError, "block is (1, 128); expected None"),
    (lambda q: {"packed": False}, ValueError, "packed is False; expected True"),
]

# Changes to the arguments of quantizing 2 x 4 x 32 values.
BAD_QUANTIZATIONS = [
    (lambda x: {"x": x.double()}, TypeError, "x has dtype float64; expected float32 or float16 or bfloat16"),
    (lambda x: {"x": x[..., :24]}, ValueError, "x has K = 24; expected a multiple of 16 for nvfp4"),
    (lambda x: {"x": x[None]}, ValueError, "x has shape (1, 2, 4, 32); expected (rows, columns) or"),
    (lambda x: {"x": x[..., ::2]}, ValueError, "x has a stride of 2 along its rows"),
    (lambda x: {"x": torch.complex(x, x).conj().imag}, TypeError, "x is sparse, nested or lazily negated"),
    (lambda x: {"x": freed(x)}, ValueError, "x has had its storage freed"),
    (lambda x: {"rule": "ceil"}, ValueError, "rule is 'ceil'; expected one of 'auto', 'b12x', 'torchao', 'modelopt'"),
    (lambda x: {"global_scale": "given"}, ValueError, "global_scale is 'given'; expected 'tensor', 'row' or a value"),
    (lambda x: {"global_scale": 0}, ValueError, "global_scale is 0; expected a positive number"),
    (lambda x: {"inverse_global_scale": float("inf")}, ValueError, "inverse_global_scale is inf; expected a positive"),
    (
        lambda x: {"inverse_global_scale": x[0, 0, :3]},
        ValueError,
        "inverse_global_scale has shape (3,); expected (), (4,), (2, 1)",
    ),
    (lambda x: {"global_scale": 1, "inverse_global_scale": 1}, ValueError, "both given; expected at most one"),
    (lambda x: {"counts": [1, 2, 3]}, ValueError, "counts has shape (3,); expected (2,)"),
    (lambda x: {"counts": [1.5, 2]}, TypeError, "counts is [1.5, 2]; expected an int32 array"),
    (lambda x: {"counts": x[:, 0, 0].long()}, TypeError, "counts has dtype int64; expected int32"),
    (lambda x: {"block": (1, 32)}, ValueError, "block is (1, 32); expected None"),
]


def second(call, name, value):
    call[name][1] = value


def batched(target):
    return target.random(np.random.default_rng(0), 2, 6, 32)


def freed(tensor):
    """As sharded training leaves a parameter between uses."""
    view = tensor[1:]
    tensor.untyped_storage().resize_(0)
    return view


def negated(tensor):
    """The same memory, read with the opposite sign."""
    return torch._neg_view(tensor)


def nested(tensor):
    return torch.nested.nested_tensor([tensor, tensor[1:]], layout=torch.jagged)


def message_of(value):
    return value if isinstance(value, str) else ""


def assert_call_refused(target, spoil, error, message):
    out = [target.poisoned(4, 6), target.poisoned(4, 6)]
    call = {"a": [target.ones(4, 32)] * 2, "b": [target.ones(6, 32)] * 2, "out": list(out), "backend": target.backend}
    spoil(call, target)
    with pytest.raises(error, match=re.escape(message)):
        bs.grouped_gemm(**call)
    assert all(c.isnan().all() for c in out)


@pytest.mark.parametrize(("spoil", "error", "message"), BAD_CALLS, ids=message_of)
def test_products(target, spoil, error, message):
    assert_call_refused(target, spoil, error, message)


@pytest.mark.parametrize(("change", "error", "message"), BAD_GEMMS, ids=message_of)
def test_gemm(place, change, error, message):
    call = {"a": place.floats(np.ones((4, 32)), "bfloat16"), "b": place.ones(6, 32), "out": place.poisoned(4, 6)}
    with pytest.raises(error, match=re.escape(message)):
        bs.gemm(**call | change(call, place))
    assert call["out"].isnan().all()


def test_float32_values_on_a_gpu(gpu):
    with pytest.raises(ValueError, match=f"a is float32 on {gpu.device}; expected bfloat16, float16 or a quantized"):
        bs.gemm(gpu.poisoned(4, 32), gpu.ones(6, 32))


@pytest.mark.parametrize(("kind", "change", "error", "message"), BAD_FORMATS, ids=message_of)
def test_formats(place, kind, change, error, message):
    q = place.holding(kind, np.ones((4, 160)))
    with pytest.raises(error, match=re.escape(message)):
        replace(q, **change(q))


def test_mixed_devices(gpu):
    on_cpu = bs.quantize(torch.ones(6, 32), "nvfp4")
    where = f"is on cpu; expected {gpu.device}, where a[0] is"
    assert_call_refused(gpu, lambda c, t: second(c, "b", on_cpu), ValueError, f"b[1] {where}")
    assert_call_refused(gpu, lambda c, t: second(c, "out", torch.ones(4, 6)), ValueError, f"out[1] {where}")
    assert_call_refused(gpu, lambda c, t: c.update(alpha=torch.ones(())), ValueError, f"alpha[0] {where}")
    assert_call_refused(gpu, lambda c, t: c.update(bias=[None, torch.ones(6)]), ValueError, f"bias[1] {where}")
    with pytest.raises(ValueError, match="scales is on cpu"):
        bs.QTensor(on_cpu.data.to(gpu.device), on_cpu.scales, "nvfp4")


@pytest.mark.parametrize("rows", [3, 999])
def test_an_operand_that_was_resized_is_checked_again(place, rows):
    assert_call_refused(
        place, lambda c, t: c["b"][1].scales.resize_(rows, 2), ValueError, f"scales has shape ({rows}, 2)"
    )
    for a in (place.ones(4, 32), place.floats(np.ones((4, 32)), "float16")):
        b = place.ones(6, 32)
        b.scales.resize_(rows, 2)
        with pytest.raises(ValueError, match=re.escape(f"scales has shape ({rows}, 2)")):
            bs.gemm(a, b)


@pytest.mark.parametrize(("change", "error", "message"), BAD_QTENSORS, ids=message_of)
def test_qtensors(place, change, error, message):
    q = place.ones(4, 32)
    with pytest.raises(error, match=re.escape(message)):
        bs.QTensor(**{"data": q.data, "scales": q.scales, "format": "nvfp4"} | change(q))


@pytest.mark.parametrize(("change", "error", "message"), BAD_QUANTIZATIONS, ids=message_of)
def test_quantizations(place, change, error, message):
    x = torch.ones(2, 4, 32, device=place.device)
    with pytest.raises(error, match=re.escape(message)):
        bs.quantize(**{"x": x, "format": "nvfp4"} | change(x))


def test_dequantize_and_init():
    with pytest.raises(TypeError, match="q is of type ndarray; expected a QTensor"):
        bs.dequantize(np.ones((2, 16)))
    with pytest.raises(TypeError, match="dtype is 'int8'; expected float32"):
        bs.dequantize(bs.quantize(np.ones((2, 16), np.float32), "nvfp4"), "int8")
    with pytest.raises(ValueError, match="device is 'tpu'"):
        bs.init("tpu")
    with pytest.raises((ValueError, RuntimeError), match=r"cuda:99|looking for a GPU"):
        bs.init(99)
