"""Times whole models. Each gets a process, so that its first calls find nothing imported, captured or cached.

The processes start up side by side, and then wait for one another, so that each is timed with the GPU to itself.
"""

import functools
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import epifuse
from epifuse import _native
from epifuse._cli.bench import finetuning, serving, training, workloads
from epifuse._cli.bench.case import Checkouts, Thunk, fused, peak_megabytes, twin
from epifuse._cli.bench.timing import CALLS_TO_SETTLE, microseconds, wall
from epifuse._replay import memory

SUITES = {
    "models": workloads.MODELS,
    "more_models": workloads.MORE_MODELS,
    "serving": serving.SERVING,
    "training": training.TRAINING,
    "finetuning": finetuning.FINETUNING,
}
_HEAVY = ("mm", "conv", "attention")  # in the names of products, convolutions and attention
_BYTES_EACH = 6e9
_CALLS_TO_FREE_LENGTHS = 4


def _floor(step: Thunk) -> float:
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], acc_events=True) as recorded:
        step()
        torch.cuda.synchronize()
    operators = (each for each in recorded.key_averages() if each.key.startswith("aten::"))
    return sum(each.self_device_time_total for each in operators if any(part in each.key for part in _HEAVY))


def _busy(step: Thunk) -> float:
    """The sum of its kernels' times. A step that takes much longer is waiting on the host."""
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        step()
        torch.cuda.synchronize()
    results: Any = recorded.profiler
    return (
        sum(each.duration_ns() for each in results.kineto_results.events() if each.device_type() == DeviceType.CUDA)
        / 1e3
    )


def _queueing(step: Thunk) -> float:
    """The least of three times that it takes to return, from an idle GPU."""
    seconds = timeit.repeat(step, torch.cuda.synchronize, number=1, repeat=3)
    torch.cuda.synchronize()
    return 1e6 * min(seconds)


def _counts_in(report: epifuse.Report) -> dict[str, int]:
    blocks = [each for each in report.fused if not each.replacement.endswith("linked")]
    return {
        "fused": len(blocks),
        "replayed": sum(each.replayed for each in blocks),
        "links": len(report.fused) - len(blocks),
    }


class _Checked(NamedTuple):
    seconds: float
    differing: float  # the share of the output's values
    gradient_error: float  # as a share of the gradient's norm


def _checked(step: Thunk, expected: Sequence[Tensor]) -> _Checked:
    start = time.perf_counter()
    torch.manual_seed(1)
    output, *grads = step()
    differing = (output != expected[0]).float().mean().item()
    seconds = time.perf_counter() - start
    error = ((grads[0] - expected[1]).float().norm() / expected[1].float().norm()).item() if grads else 0
    torch.cuda.empty_cache()
    return _Checked(seconds, differing, error)


def _prepare(suite: str, name: str, found: Checkouts, with_compile: bool) -> Callable[[], dict[str, Any]] | None:
    torch.manual_seed(0)
    workload = SUITES[suite][name](found)
    if workload is None:
        return None
    variants: dict[str, Any] = {"eager": workload.model, "epifuse": twin(workload.model)}
    variants |= {key: compiled(twin(workload.model)) for key, compiled in workload.peers.items() if with_compile}
    steps: dict[str, Thunk] = {key: functools.partial(workload.call, variant) for key, variant in variants.items()}
    steps |= {key: make() for key, make in workload.others.items()}
    torch.manual_seed(1)
    expected = steps["eager"]()
    if not all(each.isfinite().all() for each in expected):
        raise RuntimeError("eager's output is not finite, so no comparison would mean anything")
    start = time.perf_counter()
    report = epifuse.fuse(variants["epifuse"])
    patching = time.perf_counter() - start
    firsts = {key: _checked(step, expected) for key, step in steps.items() if key != "eager"}
    anew: dict[str, Thunk] = {}
    if workload.call_anew:
        variants |= {"inexact": fused(workload.model, exact=False)} if "inexact" in steps else {}
        anew = {key: functools.partial(workload.call_anew, each) for key, each in variants.items()}
    for key in anew.keys() - {"eager"}:
        microseconds(anew[key], _CALLS_TO_FREE_LENGTHS)

    def finish() -> dict[str, Any]:
        for key in steps.keys() - {"eager"}:
            microseconds(steps[key], 2 if workload.is_job else CALLS_TO_SETTLE)
        times = wall(steps, rounds=3 if workload.is_job else 5, span=150000)
        with _native.launches() as ran:
            first, later = firsts["epifuse"], _checked(steps["epifuse"], expected)
        firsts["epifuse"] = _Checked(first.seconds + patching, *map(max, first[1:], later[1:]))
        row = {
            "name": name,
            "exact": not firsts["epifuse"].differing,
            "kernels": sorted(ran),
            "blocks": _counts_in(report),
            "microseconds": times if workload.is_job else {**times, "floor": _floor(steps["eager"])},
            "gpu_microseconds": {key: _busy(step) for key, step in steps.items()},
            "host_microseconds": {key: _queueing(step) for key, step in steps.items() if not workload.is_job},
            "peak_megabytes": {key: peak_megabytes(step) for key, step in steps.items()},
            "replay_megabytes": memory.bytes_on(torch.device("cuda", torch.cuda.current_device())) / 1e6,
            "start_seconds": {key: each.seconds for key, each in firsts.items()},
            "differing": {key: each.differing for key, each in firsts.items()},
            "gradient_error": {key: each.gradient_error for key, each in firsts.items() if len(expected) > 1},
            "left_alone": sorted({each.reason for each in report.skipped}),
        }
        if not row["exact"]:
            row["eager_repeats"] = not _checked(steps["eager"], expected).differing
        if anew:
            row["new_length_microseconds"] = {
                key: statistics.median(microseconds(step, 1) for _ in range(5)) for key, step in anew.items()
            }
        torch.cuda.empty_cache()
        return row

    return finish


def _measure(suite: str, found: Checkouts, with_compile: bool, everyone: Any, turn: Any, name: str) -> Any:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(dict.fromkeys(("EPIFUSE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), cache))
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        torch.set_num_threads(1)
        try:
            try:
                finish = _prepare(suite, name, found, with_compile)
            finally:
                everyone.wait()
            with turn:
                return finish and finish()
        except Exception:
            return {"name": name, "error": traceback.format_exc(-3)}


def rows(suite: str, match: str, found: Checkouts, with_compile: bool) -> Iterator[dict[str, Any]]:
    names = [name for name in SUITES[suite] if match in name]
    together = max(1, min(int(torch.cuda.mem_get_info()[0] / _BYTES_EACH), os.cpu_count() or 1))
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(names), together):
        group = names[first : first + together]
        with context.Manager() as manager, ProcessPoolExecutor(len(group), context) as pool:
            measure = functools.partial(
                _measure, suite, found, with_compile, manager.Barrier(len(group)), manager.Lock()
            )
            yield from filter(None, list(pool.map(measure, group)))
