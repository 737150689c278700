"""NumPy arrays and PyTorch tensors, as users really hold them."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import error_ratio
from kinds import KINDS
from support import DTYPES, Target, assert_same_bits, host, replace_arrays

CPU = Target("cpu", "cpu")


@pytest.fixture
def values():
    return np.random.default_rng(0).standard_normal((300, 64), np.float32)


def square(q, **options):
    return bs.grouped_gemm([q], [q], **options)[0]


def test_results_are_of_the_inputs_kind(place, values):
    in_numpy, in_torch = bs.quantize(values, "nvfp4"), bs.quantize(place.put(values), "nvfp4")
    assert (square(in_numpy).dtype, square(in_torch).dtype) == (np.float32, torch.bfloat16)
    assert (bs.dequantize(in_numpy).dtype, bs.dequantize(in_torch).dtype) == (np.float32, torch.float32)
    assert str(square(in_torch).device) == place.device
    assert square(in_numpy, out_dtype=torch.bfloat16).dtype == ml_dtypes.bfloat16
    assert square(in_torch, out_dtype=np.dtype("float16")).dtype == torch.float16


@pytest.mark.parametrize("dtype", DTYPES)
def test_unquantized_values_give_the_result_their_type(dtype):
    a, b = CPU.pair((dtype, "mxfp4"), (3, 20, 64))
    for x, w in [(a, b), (host(a), replace_arrays(b, host))]:
        c = bs.gemm(x, w, bias=x[0, :20], row_scale=x[:, 0])
        assert (type(c), c.dtype) == (type(x), x.dtype)
        assert error_ratio(c, x, w, 1, x[0, :20], x[:, 0]) <= 1
        assert bs.grouped_gemm([x], [w])[0].dtype == x.dtype
        assert host(bs.gemm(x, w, out_dtype="float16")).dtype == np.float16


@pytest.mark.parametrize(
    ("module", "kind", "codes", "scales"),
    [
        (torch, "mxfp4", "float4_e2m1fn_x2", "float8_e8m0fnu"),
        (torch, "mxfp8", "float8_e4m3fn", "float8_e8m0fnu"),
        (ml_dtypes, "mxfp8", "float8_e4m3fn", "float8_e8m0fnu"),
        (ml_dtypes, "e2m3_bytes", "float6_e2m3fn", "float8_e8m0fnu"),
        (ml_dtypes, "e3m2_bytes", "float6_e3m2fn", "float8_e8m0fnu"),
    ],
)
def test_codes_and_scales_in_their_own_types(module, kind, codes, scales):
    q = CPU.operand(np.random.default_rng(0), kind, 5, 64)
    q = q if module is torch else replace_arrays(q, host)
    typed = replace(q, data=q.data.view(getattr(module, codes)), scales=q.scales.view(getattr(module, scales)))
    assert_same_bits(square(typed), square(q))


def test_explain_names_the_back_end(target):
    a, b = target.pair(("bfloat16", "mxfp4"), (3, 20, 64))
    assert bs.explain_gemm(a, b, backend=target.backend).startswith(f"{target.backend}: ")
    assert bs.explain_grouped_gemm([a], [b], backend=target.backend) == bs.explain_gemm(a, b, backend=target.backend)


def test_a_qtensor_holds_its_arrays_and_sees_changes_to_them(place):
    ones = place.ones(2, 32)
    data, scales = ones.data.view(torch.float4_e2m1fn_x2), ones.scales.view(torch.float8_e4m3fn)
    scale = torch.nn.Parameter(torch.ones((), device=place.device))
    q = bs.QTensor(data, scales, "nvfp4", scale)
    assert (q.data is data, q.scales is scales, q.global_scale is scale) == (True, True, True)
    assert (q.shape, q.format, q.scale_layout) == ((2, 32), "nvfp4", "plain")
    scale.data = scale.data * 2
    assert square(q).unique().tolist() == [128]
    data.data, scales.data = data[:1], scales[:1]
    assert bs.dequantize(q).shape == (1, 32)


@pytest.mark.parametrize("global_scale", ["tensor", "row", 2.0])
@pytest.mark.parametrize("shape", [(0, 16), (3, 0), (2, 0, 16), (0, 3, 16), (2, 3, 0)])
def test_empty_numpy_arrays(shape, global_scale):
    q = bs.quantize(np.zeros(shape, np.float32), "nvfp4", global_scale)
    assert bs.dequantize(q).shape == shape
    assert np.all(q.global_scale == (2 if global_scale == 2 else 1))
    np.testing.assert_array_equal(square(q), np.zeros((*shape[:-1], shape[-2])))


def test_mapped_read_only_and_reversed_arrays(values, tmp_path):
    q = bs.quantize(values, "nvfp4")
    np.save(tmp_path / "codes.npy", q.data)
    data, scales = np.load(tmp_path / "codes.npy", mmap_mode="r"), q.scales.view(ml_dtypes.float8_e4m3fn)
    assert_same_bits(square(bs.QTensor(data[::-1], scales[::-1], "nvfp4", q.global_scale)), square(q)[::-1, ::-1])
    with pytest.raises(ValueError, match=r"out\[0\] is read-only"):
        square(q, out=[np.broadcast_to(np.float32(0), (300, 300))])
    with pytest.raises(TypeError, match="x has dtype float8_e4m3fn"):
        bs.quantize(values.astype(ml_dtypes.float8_e4m3fn), "nvfp4")
    with pytest.raises(TypeError, match="x has dtype >f4"):
        bs.quantize(values.astype(">f4"), "nvfp4")


def test_copies_and_pickles(values):
    q = bs.quantize(values, "nvfp4", "row", scale_layout="interleaved")
    for twin in (copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert not np.shares_memory(twin.data, q.data)
        assert_same_bits(bs.dequantize(twin), bs.dequantize(q))


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_keeps_the_block_and_the_packing(kind):
    q = replace_arrays(CPU.operand(np.random.default_rng(0), kind, 130, 96), host)
    twin = pickle.loads(pickle.dumps(q))
    assert (twin.shape, twin.block, twin.packed) == (q.shape, q.block, q.packed)
    assert_same_bits(square(twin), square(q))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_multiply(values):
    q = bs.quantize(values, "nvfp4")
    expected = square(q)  # starts the threads that a child does not inherit
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same_bits(pool.apply_async(square, (q,)).get(timeout=60), expected)


def test_pytorch_is_not_needed():
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "import numpy, blockscale as bs\n"
        "q = bs.quantize(numpy.full((1, 16), 6, numpy.float32), 'nvfp4', 1.0)\n"
        "print(bs.grouped_gemm([q], [q])[0].item())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "576.0\n"
