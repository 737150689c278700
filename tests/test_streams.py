"""GPU calls are safe to serve with: streams, graphs and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import blockscale as bs
from support import SAFE_ALPHA, assert_same_bits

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


def test_a_graph_survives_larger_calls_and_new_tensors(gpu):
    a, b = gpu.groups([(1, 512, 1024)])
    expected = gpu.check(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = gpu.multiply(a, b, alpha=SAFE_ALPHA)
    gpu.check(*gpu.groups([(4096, 512, 1024)]))
    bystanders = [torch.ones(2**size, device=gpu.device) for size in range(8, 22)]
    graph.replay()
    assert_all_same(got, expected)
    assert all((tensor == 1).all() for tensor in bystanders)


def test_a_call_may_overwrite_what_the_call_before_it_wrote(gpu):
    slow, quick = gpu.groups([(256, 256, 16384), *SEVERAL_LAUNCHES]), gpu.groups([(256, 256, 16)], seed=1)
    expected = gpu.check(*quick)
    for _ in range(20):
        out = gpu.multiply(*slow)
        assert_all_same(bs.grouped_gemm(*quick, out[:1], alpha=SAFE_ALPHA), expected)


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
        bs.grouped_gemm(a, b, out)
    torch.cuda.synchronize()
    assert 0 < torch.cuda.max_memory_allocated() - before <= 2 * 512 * 4096 + 2**21
    assert torch.cuda.memory_allocated() == before


def test_calls_run_on_their_tensors_device(gpu):
    usable = [device.name for device in bs.devices() if gpu.backend in device.backends]
    if len(usable) < 2:
        pytest.skip("this needs two GPUs")
    for name in usable:
        other = type(gpu)(gpu.backend, name)
        other.check(*other.groups(SHAPES))
        assert torch.cuda.current_device() == 0
