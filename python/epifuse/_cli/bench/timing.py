"""Clocks. Each times several candidates in turn, again and again, and gives their medians in microseconds.

A power-limited GPU moves by a tenth with what ran before, so only ratios within one call mean much.
"""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from epifuse._torch import gpu_sleep

Candidates = Mapping[str, Callable[[], object]]
Clock = Callable[[Candidates], dict[str, float]]
CALLS_TO_SETTLE = 12  # by when we, and the peers, have recorded what there is to record


def _interleave(samplers: Mapping[str, Callable[[], float]], rounds: int, rest: float) -> dict[str, float]:
    names = list(samplers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for place in range(len(names)):
            name = names[(turn + place) % len(names)]
            time.sleep(rest)
            samples[name].append(samplers[name]())
    return {name: statistics.median(times) for name, times in samples.items()}


def _gpu_microseconds(function: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    gpu_sleep(1_000_000)  # the launch is queued when the clock starts, even by a host that has just slept
    start.record()
    function()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end)


@functools.cache
def capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def graph_replay(candidates: Candidates, rounds: int = 15, span: float = 2000, rest: float = 0.004) -> dict[str, float]:
    """GPU time with no host in it. A sample replays the call for about `span` microseconds."""

    def sampler(function: Callable[[], object]) -> Callable[[], float]:
        function()
        repeats = max(1, min(50, round(span / _gpu_microseconds(function))))
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for _ in range(repeats):
            function()
        graph.capture_end()
        graph.replay()
        return lambda: _gpu_microseconds(graph.replay) / repeats

    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        times = _interleave({name: sampler(function) for name, function in candidates.items()}, rounds, rest)
    torch.cuda.empty_cache()  # the graphs' pools
    return times


def microseconds(function: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / repeats


def wall(candidates: Candidates, rounds: int = 9, span: float = 30000) -> dict[str, float]:
    """Wall time, host included. A sample repeats the call for about `span` microseconds."""

    def sampler(function: Callable[[], object]) -> Callable[[], float]:
        microseconds(function, 2)  # the first may compile
        once = microseconds(function, 1)
        repeats = 1 if once > span else max(2, min(500, round(span / microseconds(function, 2))))
        return functools.partial(microseconds, function, repeats)

    return _interleave({name: sampler(function) for name, function in candidates.items()}, rounds, rest=0.004)
