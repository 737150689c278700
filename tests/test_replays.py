"""Graphs of every kind of launch end, with the same bits, when half the GPU is taken."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

import blockscale as bs

REPLAYS = 10_000
PRODUCTS = [
    (("bfloat16", "nvfp4"), (1, 4096, 1024)),
    (("bfloat16", "nvfp4"), (128, 1024, 4096)),
    (("mxfp8", "mxfp4"), (9, 2048, 768)),
    (("nvfp4", "nvfp4"), (300, 8192, 512)),
    (("mxfp8", "mxfp8"), (4, 17024, 4096)),
    (("fp8_rows", "fp8_block"), (40, 576, 7168)),
    (("fp8_rows", "mxfp4"), (150, 2880, 2880)),
]

# A block takes half of a multiprocessor's threads, and so many registers that the wide kernel cannot join it.
HOLDER = """
extern "C" __global__ __launch_bounds__(1024, 1) void hold(volatile int* flags) {
  if (threadIdx.x == 0) {
    flags[1 + blockIdx.x] = 1;
    for (int i = 0; i < 600000 && flags[0] == 0; ++i) __nanosleep(100000);
    flags[1 + blockIdx.x] = 2;
  }
  __syncthreads();
}
"""


@contextmanager
def half_the_gpu_held(device):
    """It gives up after about a minute, which fails the test and ends any kernel that was waiting for room."""
    blocks = torch.cuda.get_device_properties(device).multi_processor_count // 2
    flags = torch.zeros(1 + blocks, dtype=torch.int32).pin_memory()
    hold = torch.cuda._compile_kernel(HOLDER, "hold")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        hold(grid=(blocks, 1, 1), block=(1024, 1, 1), args=[flags])
    try:
        while not flags[1:].all() and not stream.query():
            pass
        yield
        assert (flags[1:] == 1).all()
    finally:
        flags[0] = 1
        stream.synchronize()


def calls_on(gpu, seed):
    rng = np.random.default_rng(seed)
    calls = [partial(bs.gemm, *gpu.pair(kinds, shape, seed)) for kinds, shape in PRODUCTS]
    calls.append(partial(bs.gemm, *gpu.pair(("bfloat16", "mxfp4"), (16, 512, 8192), seed), quantize_a="mxfp8"))
    ends = gpu.put(np.array([70, 70, 200, 333], np.int32))
    a, b = gpu.operand(rng, "bfloat16", 333, 512), gpu.operand(rng, "nvfp4", 4, 1024, 512)
    calls.append(partial(bs.moe_gemm, a, b, offsets=ends))
    return [partial(call, backend=gpu.backend) for call in calls]


class CheckedGraph:
    """It counts the replays whose results all equal those of eager calls."""

    def __init__(self, calls):
        self.calls, self.stream, self.graph = calls, torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.expected = torch.cat([call().flatten() for call in calls])
        self.equal = torch.zeros((), dtype=torch.int64, device=self.expected.device)
        with torch.cuda.graph(self.graph, stream=self.stream):
            results = [call() for call in calls]
            self.equal += (torch.cat([c.flatten() for c in results]) == self.expected).all()
            for c in results:
                c.fill_(torch.nan)
        self.replay()
        self.stream.synchronize()

    def replay(self):
        with torch.cuda.stream(self.stream):
            self.graph.replay()


def test_replays_on_two_streams_beside_a_lasting_kernel(gpu):
    graphs = [CheckedGraph(calls_on(gpu, 0)), CheckedGraph(calls_on(gpu, 1)[::-1])]
    with half_the_gpu_held(gpu.device):
        for _ in range(REPLAYS):
            for graph in graphs:
                graph.replay()
        for graph in graphs:
            graph.stream.synchronize()
    assert [graph.equal.item() for graph in graphs] == [1 + REPLAYS] * 2
