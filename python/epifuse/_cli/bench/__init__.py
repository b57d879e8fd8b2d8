"""`epifuse bench`: checks each case's result, then times it beside eager, `torch.compile` and its floor."""

import importlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from epifuse import _native
from epifuse._cli.bench.case import Case, Thunk
from epifuse._cli.bench.timing import capture_stream

# Each suite is the function of its name in one of the modules here.
SUITES = {
    "linear": "linear",
    "sweep": "linear",
    "multi_linear": "linear",
    "elementwise": "elementwise",
    "scaling": "elementwise",
    "cpu": "elementwise",
    "training": "training",
    "modules": "modules",
    "backend": "modules",
}


def _peak_megabytes(function: Thunk) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def measure(case: Case) -> dict[str, Any]:
    with _native.launches() as ran:
        case.check()
    row: dict[str, Any] = {"name": case.name, "exact": case.exact, "kernels": sorted(ran)}
    row["microseconds"] = case.clock(case.candidates)
    if case.measures_memory:
        row["peak_megabytes"] = {name: _peak_megabytes(function) for name, function in case.candidates.items()}
    return row


def describe(row: dict[str, Any]) -> str:
    times = dict(row["microseconds"])
    ours = times.pop("epifuse")
    parts = [f"{ours / times.pop('floor'):.2f} x floor"] if "floor" in times else []
    parts += [f"{time / ours:.2f} x as fast as {name}" for name, time in times.items()]
    parts += [f"{name} {size:.0f} MB" for name, size in row.get("peak_megabytes", {}).items()]
    return f"  {row['name']:<48}{ours:>10.1f} us   {', '.join(parts)}"


def _cases(suite: str) -> Iterable[Case]:
    return getattr(importlib.import_module(f"{__name__}.{SUITES[suite]}"), suite)()


def bench(suites: Sequence[str], match: str, with_compile: bool, output: Path | None) -> int:
    has_gpu = torch.cuda.is_available()
    if not has_gpu and set(suites) - {"cpu"}:
        print("Only the cpu suite runs without a GPU, and PyTorch finds none here.")
        return 2
    device = torch.cuda.get_device_name() if has_gpu else "no GPU"
    report: dict[str, Any] = {
        "device": device,
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "rows": [],
    }
    print(f"{device}, {report['threads']} CPU threads, PyTorch {torch.__version__}")
    # A backward pass runs on its forward's stream, so everything is on the one that graphs are captured from.
    with torch.no_grad(), torch.cuda.stream(capture_stream() if has_gpu else None):
        for suite in suites or (SUITES if has_gpu else ["cpu"]):
            print(suite)
            for case in _cases(suite):
                if match not in case.name:
                    continue
                if not with_compile:
                    case.candidates.pop("compile", None)
                torch.compiler.reset()
                report["rows"].append({"suite": suite, **measure(case)})
                print(describe(report["rows"][-1]), flush=True)
                if output:
                    output.write_text(json.dumps(report, indent=1) + "\n")
    return 0
