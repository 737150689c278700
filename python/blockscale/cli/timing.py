"""How long calls take, in microseconds each."""

import ctypes
import statistics
import time
from collections.abc import Callable, Sequence

Calls = Sequence[Callable[[], object]]

GRAPH_CALLS = 12
REPLAYS = 15
REST_SECONDS = 0.3
"""A GPU at its power limit lowers its clock for about this long, which would slow whatever is timed next."""
HEAVY_MICROSECONDS = 100
"""Shorter calls are not replayed for long enough to reach that limit."""
CPU_REPEATS = 5
TURN_SECONDS = 0.2
"""Long enough for the threads of the contender before to stop spinning."""
HOST_BURSTS = 7

_needs_rest = False


def time_on_gpu(calls: Calls, before_timing: Callable[[], object] = lambda: None) -> float:
    """The median over replays of one CUDA graph, which runs the calls in turn until it holds GRAPH_CALLS or more."""
    global _needs_rest
    import torch

    for call in calls:
        call()
    captured = [*calls] * -(-GRAPH_CALLS // len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in captured:
            call()
    before_timing()
    torch.cuda.synchronize()
    if _needs_rest:
        time.sleep(REST_SECONDS)
    times = []
    for _ in range(REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(captured))
    median = float(statistics.median(times))
    _needs_rest = median > HEAVY_MICROSECONDS
    return median


def count_launches(call: Callable[[], object]) -> int:
    """The kernels, copies and fills that a GPU call queues: the nodes of its graph."""
    import torch

    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        call()
    driver, nodes = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
    if status := driver.cuGraphGetNodes(ctypes.c_void_p(graph.raw_cuda_graph()), None, ctypes.byref(nodes)):
        raise RuntimeError(f"cuGraphGetNodes failed with status {status}")
    return nodes.value


def time_on_cpu(calls: Calls) -> float:
    return time_in_turns([calls])[0]


def time_in_turns(contenders: Sequence[Calls], before_timing: Callable[[], object] = lambda: None) -> list[float]:
    """For each, the median of CPU_REPEATS turns. They alternate, so that other work on the machine slows all alike."""
    for calls in contenders:
        _round(calls)
    before_timing()
    turns = [[_turn(calls) for calls in contenders] for _ in range(CPU_REPEATS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def time_host(call: Callable[[], object]) -> float:
    """What an eager GPU call costs the host: the median over bursts that are too short to fill the launch queue."""
    import torch

    times = []
    for _ in range(HOST_BURSTS):
        times.append(_round([call] * 20))
        torch.cuda.synchronize()
    return statistics.median(times)


def _turn(calls: Calls) -> float:
    """Repeats the calls for TURN_SECONDS, and returns the median of the later half."""
    end = time.perf_counter() + TURN_SECONDS
    times = [_round(calls)]
    while time.perf_counter() < end:
        times.append(_round(calls))
    return statistics.median(times[len(times) // 2 :])


def _round(calls: Calls) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) * 1e6 / len(calls)
