"""How long calls take, in microseconds each."""

import statistics
import time
from collections.abc import Callable, Sequence

Calls = Sequence[Callable[[], object]]

GRAPH_CALLS = 12
REPLAYS = 15
CPU_REPEATS = 5


def time_on_gpu(calls: Calls, before_timing: Callable[[], object] = lambda: None) -> float:
    """The median over replays of one CUDA graph, which runs the calls in turn until it holds GRAPH_CALLS or more."""
    import torch

    for call in calls:
        call()
    captured = [*calls] * -(-GRAPH_CALLS // len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in captured:
            call()
    before_timing()
    times = []
    for _ in range(REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(captured))
    return float(statistics.median(times))


def time_on_cpu(calls: Calls, before_timing: Callable[[], object] = lambda: None) -> float:
    """The median over CPU_REPEATS rounds of the calls, after one to warm up."""
    _round(calls)
    before_timing()
    return statistics.median(_round(calls) for _ in range(CPU_REPEATS))


def time_host(call: Callable[[], object]) -> float:
    """What an eager GPU call costs the host: the median over bursts that are too short to fill the launch queue."""
    import torch

    times = []
    for _ in range(REPLAYS):
        times.append(_round([call] * 20))
        torch.cuda.synchronize()
    return statistics.median(times)


def _round(calls: Calls) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) * 1e6 / len(calls)
