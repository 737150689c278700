"""GPU calls are safe to serve with: streams, graphs and threads."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import error_ratio
from kinds import MAIN_PAIRS
from support import SAFE_ALPHA, assert_same_bits, each, replace_arrays

SHAPES = [(80, 1024, 1024), (1, 515, 80), (300, 2048, 2880)]
SEVERAL_LAUNCHES = [(3 + i, 700, 512) for i in range(40)]
BUSY_CYCLES = 200_000_000


def assert_all_same(got, expected):
    for x, y in zip(got, expected, strict=True):
        assert_same_bits(x, y)


@pytest.mark.parametrize("shapes", [SHAPES, SEVERAL_LAUNCHES])
def test_a_side_stream_is_followed_and_never_waited_for(gpu, shapes):
    a, b = gpu.groups(shapes)
    expected = gpu.check(a, b)
    saved = [q.data.clone() for q in a + b]
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        gpu.multiply(a, b)  # so that PyTorch has this stream's memory at hand
    for q in a + b:
        q.data.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
        for q, data in zip(a + b, saved, strict=True):
            q.data.copy_(data)
        got = gpu.multiply(a, b, alpha=SAFE_ALPHA)
        assert not stream.query()
    stream.synchronize()
    assert_all_same(got, expected)


@pytest.mark.parametrize("m", [5, 70])
def test_a_product_of_qtensors_alone_is_captured(gpu, m):
    a, b = (bs.quantize(torch.randn(rows, 256, device=gpu.device), "mxfp8") for rows in (m, 64))
    expected, out = (bs.gemm(a, b, out_format="mxfp8", backend=gpu.backend) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        bs.gemm(a, b, out=out, out_format="mxfp8", backend=gpu.backend)
    out.data.zero_()
    graph.replay()
    assert_same_bits(out.data, expected.data)


@pytest.mark.parametrize("m", [5, 70])
def test_a_graph_is_updated_from_the_clone_of_one_with_more_groups(gpu, m):
    a, b = gpu.groups([(m, 200, 256)] * 12)
    expected, out = gpu.check(a, b), [gpu.poisoned(m, 200) for _ in a]
    graphs = {count: torch.cuda.CUDAGraph(keep_graph=True) for count in (1, len(a))}
    for count, graph in graphs.items():
        with torch.cuda.graph(graph):
            bs.grouped_gemm(a[:count], b[:count], out[:count], alpha=SAFE_ALPHA, backend=gpu.backend)
    first, second = (ctypes.c_void_p(graph.raw_cuda_graph()) for graph in graphs.values())
    driver, clone, runnable = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuGraphInstantiateWithFlags(ctypes.byref(runnable), first, ctypes.c_uint64(0)) == 0
    assert driver.cuGraphClone(ctypes.byref(clone), second) == 0
    assert driver.cuGraphExecUpdate_v2(runnable, clone, ctypes.create_string_buffer(64)) == 0
    assert driver.cuGraphLaunch(runnable, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)) == 0
    assert_all_same(out, expected)
    assert driver.cuGraphExecDestroy(runnable) == driver.cuGraphDestroy(clone) == 0


@pytest.mark.parametrize("layout", ["plain", "interleaved"])
@pytest.mark.parametrize("groups", [2, 40])
def test_a_graph_of_dependent_calls_replays_on_new_inputs(gpu, layout, groups):
    x = torch.randn(256, 256, device=gpu.device)
    alpha = torch.ones((), device=gpu.device)

    def chain():
        values = x
        for _ in range(4):  # each product's operands, weights too, come from the call just before it
            q = bs.quantize(values, "nvfp4", scale_layout=layout)
            results = bs.grouped_gemm([q] * groups, [q] * groups, alpha=alpha, out_dtype="float32")
            values = results[0] + results[-1]
        return values, bs.dequantize(q)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = chain()
    for i in range(20):
        x.normal_()
        alpha.fill_(0.01 * (i + 1))
        graph.replay()
        assert_all_same(captured, chain())


def test_a_call_may_overwrite_what_the_call_before_it_wrote(gpu):
    slow, quick = gpu.groups([(256, 256, 16384), *SEVERAL_LAUNCHES]), gpu.groups([(256, 256, 16)], seed=1)
    expected = gpu.check(*quick)
    for _ in range(20):
        out = gpu.multiply(*slow)
        assert_all_same(bs.grouped_gemm(*quick, out[:1], alpha=SAFE_ALPHA), expected)


@pytest.mark.parametrize("kind", ["bfloat16", "mxfp8"])
def test_a_call_waits_for_every_launch_of_the_one_before(gpu, kind):
    # The first launch has one slow block, and the later ones end long before it.
    shapes = [(4, 256, 262_144), *[(4, 32, 64)] * 39]
    a, b = zip(*(gpu.pair((kind, "mxfp4"), shape) for shape in shapes), strict=True)
    _, weights = gpu.pair(("bfloat16", "nvfp4"), (4, 64, 256))
    out = gpu.check(a, b, "bfloat16")
    expected = gpu.verify(out[0], weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out[0].fill_(torch.nan)
        bs.grouped_gemm(a, b, out, alpha=SAFE_ALPHA, backend=gpu.backend)
        got = bs.gemm(out[0], weights, out_dtype="float32", backend=gpu.backend)
    for _ in range(10):
        graph.replay()
        assert_same_bits(got, expected)


@pytest.mark.parametrize("make_stream", [torch.cuda.Stream, torch.cuda.default_stream])
def test_threads_at_once_beside_other_work(gpu, make_stream):
    problems = [gpu.groups(shapes, seed) for seed, shapes in enumerate([SHAPES, SEVERAL_LAUNCHES, SHAPES[::-1]])]
    expected = [gpu.check(*problem, "float16") for problem in problems]
    other = torch.randn(4096, 4096, device=gpu.device)
    torch.cuda.synchronize()

    def serve(problem):
        with torch.cuda.stream(stream := make_stream()):
            results = [gpu.multiply(*problem, "float16", alpha=SAFE_ALPHA) for _ in range(30)]
        stream.synchronize()
        return results

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(30):
            other @ other
    with ThreadPoolExecutor(len(problems)) as pool:
        for results, wanted in zip(pool.map(serve, problems), expected, strict=True):
            for got in results:
                assert all(map(torch.equal, got, wanted))


def test_memory_beyond_the_output_is_the_16_bit_activations(gpu):
    a, b = gpu.groups([(512, 8192, 4096)])
    out = gpu.multiply(a, b)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):
        bs.grouped_gemm(a, b, out, backend=gpu.backend)
    torch.cuda.synchronize()
    used = torch.cuda.max_memory_allocated() - before
    if gpu.backend in ("sm100", "sm120"):  # which read the codes where they are
        assert used == 0
    else:
        assert 0 < used <= 2 * 512 * 4096 + 2**21
    assert torch.cuda.memory_allocated() == before


def normalized_weights(gpu, kind, size, seed):
    """Square weights that keep the size of what they multiply."""
    q = gpu.operand(np.random.default_rng(seed), kind, size, size)
    return replace(q, global_scale=float(bs.dequantize(q).square().sum(1).mean() ** -0.5))


@pytest.mark.parametrize("m", [1, 16, 24, 300])
@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4", "mxfp8", "fp8_block"])
def test_each_output_is_the_next_calls_input(gpu, kind, m):
    weights = [normalized_weights(gpu, kind, 2048, seed) for seed in range(2)]
    x = torch.empty(m, 2048, dtype=torch.bfloat16, device=gpu.device)
    buffers = [torch.empty_like(x) for _ in range(2)]

    def chain(between=lambda: None):
        values = x
        for i in range(8):  # each call also overwrites what the one before it read
            values = bs.gemm(values, weights[i % 2], buffers[i % 2])
            between()
        return values

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain()
    for _ in range(3):
        x.normal_()
        graph.replay()
        replayed = buffers[1].clone()
        eager = chain().clone()
        expected = chain(torch.cuda.synchronize)
        assert error_ratio(expected, buffers[0], weights[1]) <= 1
        assert torch.equal(replayed, expected)
        assert torch.equal(eager, expected)


@pytest.mark.parametrize("m", [4, 40])
@each("kinds", [("bfloat16", "nvfp4"), ("bfloat16", "mxfp4"), ("mxfp8", "mxfp6_e2m3"), ("fp8_rows", "fp8_block")])
def test_weights_and_terms_that_the_product_before_has_just_written(gpu, kinds, m):
    # A slow product fills one buffer, and the next reads its codes, scales, global scale and bias from there.
    n, k = 256, 512
    a, b = gpu.pair(kinds, (m, n, k))
    terms = gpu.floats(np.random.default_rng(0).uniform(1, 2, (2, n)))
    parts = [b.data, b.scales, *terms]
    content = torch.cat([part.flatten().view(torch.uint8) for part in parts])
    buffer = torch.zeros_like(content)
    pieces = buffer.split([part.nbytes for part in parts])
    data, scales, scale, bias = (piece.view(p.dtype).view(p.shape) for piece, p in zip(pieces, parts, strict=True))
    written = replace(b, data=data, scales=scales, global_scale=scale)

    # The output is its bias. Flipping the lowest bit of an exponent of all ones keeps that finite.
    words = content.view(torch.int32)
    words ^= (words >> 23 & 0xFF == 0xFF).int() << 23
    source = words.view(torch.float32)[None]
    zeros = torch.zeros(1, 4096, dtype=torch.bfloat16, device=gpu.device)
    ones = replace_arrays(gpu.ones(1, 4096), lambda array: array.expand(len(words), -1))
    fill = partial(bs.gemm, zeros, ones, buffer.view(torch.float32)[None], bias=source)

    fill()
    torch.cuda.synchronize()
    expected = gpu.verify(a, written, bias=bias)
    out = torch.empty_like(expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        buffer.zero_()
        fill()
        bs.gemm(a, written, out, bias=bias, backend=gpu.backend)
    for _ in range(10):
        out.fill_(torch.nan)
        graph.replay()
        assert_same_bits(out, expected)


@each("kinds", MAIN_PAIRS)
def test_gemm_follows_a_side_stream(gpu, kinds, shape):
    a, b = gpu.pair(kinds, shape)
    expected = gpu.verify(a, b)
    saved, out = b.data.clone(), torch.empty_like(expected)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        bs.gemm(a, b, out, backend=gpu.backend)  # so that PyTorch has this stream's memory at hand
        b.data.zero_()
        torch.cuda._sleep(BUSY_CYCLES // 4)
        b.data.copy_(saved)
        bs.gemm(a, b, out, backend=gpu.backend)
        assert not stream.query()
    stream.synchronize()
    assert_same_bits(out, expected)
