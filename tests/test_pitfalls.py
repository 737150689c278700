"""Failures that users of other block-scaled kernels have met. Most of them were silent."""

import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from operator import itemgetter

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import error_ratio
from blockscale.cli.places import Random, choose_device
from kinds import MAIN_PAIRS, ROUTES
from support import Target, assert_same_bits, each, first_rows, replace_arrays


def ones(target, kind, *shape, **options):
    return target.holding(kind, np.ones(shape), **options)


def test_padding_of_tiled_scales_is_read(target):
    a, b = (target.ones(rows, 80, layout="interleaved") for rows in (1, 128))
    assert (a.scales == 0x7F).sum() == 1024 - 5
    assert target.product(a, b).unique().tolist() == [80]


@pytest.mark.parametrize("format", ["bfloat16", "nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_block"])
def test_one_rows_nan_reaches_other_rows(target, format):
    x, b = target.pair(("bfloat16", "nvfp4" if format == "bfloat16" else format), (8, 130, 128))
    options = {"block": (1, 128)} if format == "fp8_block" else {"global_scale": 0.5}

    def with_padding(value):
        x[5:] = value
        return target.product(x if format == "bfloat16" else bs.quantize(x, format, **options), b)

    spoiled = with_padding(math.nan)
    assert spoiled[5:].isnan().all()
    assert_same_bits(spoiled[:5], with_padding(0)[:5])


@each("kinds", MAIN_PAIRS)
def test_an_empty_batch_launches_an_empty_grid(target, kinds):
    a, b = target.pair(kinds, (0, 128, 128))
    assert target.product(a, b).shape == (0, 128)
    assert [c.shape for c in target.multiply([a] * 3, [b] * 3)] == [(0, 128)] * 3
    target.verify(*target.pair(kinds, (1, 128, 128)))


@each("kinds", MAIN_PAIRS)
def test_32_bit_offsets_wrap_between_experts(place, kinds):
    # The third of three lies 2^32 items, or for FP32 scales 2^33 bytes, in. What lies between is never touched.
    def spread(tensor):
        stride = 2**31 + 16 if tensor.itemsize < 4 else 2**30
        return (
            tensor.new_empty(2 * stride + tensor[0].numel())
            .as_strided(tensor.shape, (stride, *tensor.stride()[1:]))
            .copy_(tensor)
        )

    rng = np.random.default_rng(0)
    a, b = place.operand(rng, kinds[0], 3, 20, 128), place.operand(rng, kinds[1], 3, 40, 128)
    place.verify(replace_arrays(a, spread), b)
    place.verify(a, replace_arrays(b, spread))
    assert error_ratio(bs.gemm(a, b, spread(place.poisoned(3, 20, 40, dtype="float16"))), a, b) <= 1


@each("kinds", [("bfloat16", "nvfp4"), ("fp8_block", "fp8_block")])
@pytest.mark.parametrize(("n", "k"), [(128, 7168), (7168, 128)])
def test_32_bit_offsets_wrap_in_300_000_rows(gpu, kinds, n, k):
    random = Random(choose_device(gpu.device))
    a, b = random.activations(kinds[0], 300_000, k), random.operand(kinds[1], n, k)
    c = gpu.product(a, b, "bfloat16")
    for rows in (slice(0, 300), slice(149_700, 150_000), slice(-600, None)):
        assert error_ratio(c[rows], replace_arrays(a, itemgetter(rows)), b) <= 1


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_32_bit_offsets_wrap_in_512_experts(gpu, format):
    random = Random(choose_device(gpu.device))
    stacked = random.operand(format, 512 * 2048, 4096)
    b = replace_arrays(stacked, lambda array: array.view(512, 2048, -1))
    for m in (2, 20):
        a = random.activations("bfloat16", 512 * m, 4096).view(512, m, 4096)
        c = gpu.product(a, b)
        for expert in (0, 256, 511):
            assert error_ratio(c[expert], a[expert], replace_arrays(b, itemgetter(expert))) <= 1
    last = np.r_[512 * 2048 - 200 : 512 * 2048]
    for rows in (a[0, :1], a[0]):
        assert error_ratio(gpu.product(rows, stacked), rows, stacked, columns=last) <= 1


@pytest.mark.parametrize("k", [1152, 2048])
def test_partial_tiles_and_odd_block_counts(place, k):
    a, b = place.pair(("fp8_rows", "fp8_block"), (1088, 2048, k))
    for m in (1, 2, 5, 1088):
        place.verify(first_rows(a, m), b)


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("a_kind", ["fp8_rows", "bfloat16"])
def test_a_short_edge_block_is_misread(target, a_kind, m):
    b = replace(ones(target, "fp8_block", 576, 128), scales=target.floats([[1], [2], [3], [4], [5]]))
    c = target.product(ones(target, a_kind, m, 128), b)
    assert c.tolist() == [[128 * (1 + n // 128) for n in range(576)]] * m


@pytest.mark.parametrize("m", [1, 40])
def test_fused_shards_are_forced_onto_one_global_scale(target, m):
    for sizes, scales in [((96, 96), (0.5, 2)), ((100, 20, 20), (0.5, 2, 3))]:
        by_row = np.repeat(scales, sizes)
        b = target.ones(sum(sizes), 64, global_scale=target.floats(by_row))
        assert target.product(target.ones(m, 64), b).tolist() == [(64 * by_row).tolist()] * m
    by_expert = np.repeat([[0.5, 2], [3, 4]], 96, axis=1)
    b = ones(target, "nvfp4", 2, 192, 64, global_scale=target.floats(by_expert))
    assert (target.product(ones(target, "bfloat16", 2, m, 64), b) == target.floats(64 * by_expert)[:, None]).all()


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("a_kind", ["float16", "nvfp4"])
def test_16_bits_overflow_before_the_global_scale(target, a_kind, m):
    b = target.qtensor(np.full((2, 32), 0x77, np.uint8), np.full((2, 4), 0x7E, np.uint8), global_scale=2.0**-10)
    assert target.product(ones(target, a_kind, m, 64), b, "float16").unique().tolist() == [168]


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("a_kind", ["fp8_rows", "fp8", "bfloat16", "mxfp8"])
def test_float_scales_are_forced_to_powers_of_two(target, a_kind, m):
    b = replace(ones(target, "fp8_block", 128, 128), scales=target.floats([[0.75]]))
    assert target.product(ones(target, a_kind, m, 128), b).unique().tolist() == [96]


def test_an_argument_is_accepted_and_dropped(target):
    a = ones(target, "fp8", 2, 1024)
    assert target.product(a, a, alpha=0.25).unique().tolist() == [256]
    with pytest.raises(TypeError, match=r"out_dtype is torch\.float8_e4m3fn"):
        bs.gemm(a, a, out_dtype=torch.float8_e4m3fn, alpha=0.25)
    with pytest.raises(TypeError, match="out has dtype float8_e4m3fn"):
        bs.gemm(a, a, a.data.new_zeros(2, 2).view(torch.float8_e4m3fn), alpha=0.25)
    for quant in ("mxfp8", "mxfp4", bs.Quant("nvfp4", 2 / 3)):
        q = bs.gemm(a, ones(target, "fp8", 32, 1024), alpha=0.25, out_format=quant, backend=target.backend)
        assert bs.dequantize(q).unique().tolist() == [256]
    with pytest.raises(ValueError, match="out_format is 'fp8'"):
        bs.gemm(a, ones(target, "fp8", 32, 1024), out_format=bs.Quant("fp8", inverse_global_scale=0.25))


@each("kinds", [("bfloat16", "nvfp4"), ("mxfp8", "mxfp8"), ("fp8_rows", "fp8_block")])
def test_a_rows_result_depends_on_its_batch(place, kinds):
    a, b = place.pair(kinds, (257, 256, 4096))
    alone = place.verify(first_rows(a, 1), b, batch_invariant=True)
    for part in (first_rows(a, m) for m in (1, 2, 17, 257)):
        assert_same_bits(place.product(part, b), place.product(part, b))
        assert_same_bits(place.product(part, b, batch_invariant=True)[:1], alone)


@each("kinds", MAIN_PAIRS[:-1])
def test_a_workspace_grows_and_frees_what_a_graph_uses(gpu, kinds):
    a, b = gpu.pair(kinds, (4096, 512, 1024))
    one = first_rows(a, 1)
    expected = [gpu.verify(one, b, batch_invariant=invariant) for invariant in (False, True)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = [gpu.product(one, b, batch_invariant=invariant) for invariant in (False, True)]
    gpu.verify(a, b)
    bystanders = [torch.ones(2**size, device=gpu.device) for size in range(8, 22)]
    graph.replay()
    assert all(map(torch.equal, got, expected))
    assert all((tensor == 1).all() for tensor in bystanders)


def test_a_kernel_that_cannot_run_returns_zeros(gpu):
    a, b = gpu.ones(4096, 256), gpu.ones(512, 256)
    for m in [*range(1, 131), *range(131, 4096, 197), 4096]:
        assert gpu.product(first_rows(a, m), b).unique().tolist() == [256], m


def test_the_current_device_is_used_in_place_of_the_tensors(gpu):
    usable = [device.name for device in bs.devices() if gpu.backend in device.backends]
    if len(usable) < 2:
        pytest.skip("this needs two GPUs")
    for name, shape in product(usable, ROUTES.values()):
        other = Target(gpu.backend, name)
        other.verify(*other.pair(("bfloat16", "nvfp4"), shape))
        assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match=f"b is on {usable[1]}; expected {usable[0]}, where a is"):
        bs.gemm(*(Target(gpu.backend, name).ones(4, 32) for name in usable[:2]))


def test_a_thread_with_no_current_device_fails(gpu, shape):
    a, b = gpu.pair(("bfloat16", "nvfp4"), shape)
    expected, out = gpu.verify(a, b), gpu.poisoned(*shape[:2])
    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as fresh:
        fresh.submit(bs.gemm, a, b, out, backend=gpu.backend).result()
    torch.cuda.synchronize()
    assert_same_bits(out, expected)
    with pytest.raises(ValueError, match=f"b is on {gpu.device}; expected cpu, where a is"):
        bs.gemm(a.cpu(), b)


FIRST_CALLS = """
import sys
device = sys.argv[1]
if device == "cpu":
    sys.modules["torch"] = None  # which is slow to import
    import numpy as arrays
else:
    import torch as arrays
import blockscale as bs

def full(value, dtype, *shape):
    return arrays.full(shape, value, dtype=dtype, device=device)

b = bs.QTensor(full(0x22, arrays.uint8, 128, 32), full(0x38, arrays.uint8, 128, 4), "nvfp4")
print(all((bs.gemm(full(1, arrays.float16, 2**i, 64), b) == 64).all() for i in range(15)))
"""


def test_compiling_at_run_time_breaks_start_up(place, tmp_path):
    # No compiler is on the path, the driver may not compile either, and every cache would be in an empty folder.
    environment = os.environ | dict.fromkeys(["PATH", "HOME", "XDG_CACHE_HOME", "TMPDIR", "CUDA_HOME"], str(tmp_path))
    environment |= {"CUDA_DISABLE_PTX_JIT": "1", "CUDA_CACHE_DISABLE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", FIRST_CALLS, place.device]
    with ThreadPoolExecutor(8) as pool:
        runs = [pool.submit(subprocess.check_output, command, env=environment, text=True) for _ in range(8)]
    assert [run.result() for run in runs] == ["True\n"] * 8
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
