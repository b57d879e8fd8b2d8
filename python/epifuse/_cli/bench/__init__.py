"""`epifuse bench`: checks each case's result, then times it beside eager, `torch.compile` and its floor."""

import importlib.util
import json
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from epifuse import _native
from epifuse._cli.bench import models, requests
from epifuse._cli.bench.case import Case, Checkouts, usual_dtype
from epifuse._cli.bench.timing import capture_stream
from epifuse._cli.info import facts
from epifuse._compare import COARSE

# Each of these suites is the function of its name in one of the modules here.
_CASES = {
    "linear": "linear",
    "ampere": "linear",
    "sweep": "linear",
    "multi_linear": "linear",
    "elementwise": "elementwise",
    "scaling": "elementwise",
    "cpu": "elementwise",
    "small_cards": "small_cards",
    "modules": "modules",
    "backend": "modules",
    "comfyui": "comfyui",  # last, since importing it changes PyTorch's settings
}
SUITES = [*models.SUITES, "requests", *_CASES]


def measure(case: Case) -> dict[str, Any]:
    with _native.launches() as ran:
        case.check()
    row: dict[str, Any] = {"name": case.name, "exact": case.exact, "kernels": sorted(ran)}
    row["microseconds"] = case.clock(case.candidates)
    return row


def describe(row: dict[str, Any]) -> str:
    if "error" in row:
        return f"  {row['name']} failed:\n{row['error']}"
    times = dict(row["microseconds"])
    ours = times.pop("epifuse")
    parts = [f"{ours / times.pop('floor'):.2f} x floor"] if "floor" in times else []
    parts += [f"{time / ours:.2f} x as fast as {name}" for name, time in times.items()]
    parts += (
        ["{replayed} of {fused} blocks replayed, links: {links}".format(**row["blocks"])] if "blocks" in row else []
    )
    parts += [f"{name} {size:.0f} MB" for name, size in row.get("peak_megabytes", {}).items()]
    parts += [f"{name} starts in {seconds:.1f} s" for name, seconds in row.get("start_seconds", {}).items()]
    parts += [f"{share:.1%} of {name}'s values differ" for name, share in row.get("differing", {}).items() if share]
    parts += [] if row.get("eager_repeats", True) else ["eager's own values differ from run to run"]
    parts += [f"{name} {time:.0f} us at a new length" for name, time in row.get("new_length_microseconds", {}).items()]
    parts += [f"{name} by quarter {figures}" for name, figures in row.get("quarters", {}).items()]
    return f"  {row['name']:<48}{ours:>10.1f} us   {', '.join(parts)}"


def _has_failed(row: dict[str, Any]) -> bool:
    errors = (row.get("gradient_error", {}).get(name, 0) for name in ("epifuse", "inexact"))
    differs = row.get("differing", {}).get("epifuse") and row.get("eager_repeats", True)
    return "error" in row or differs or not all(each <= COARSE for each in errors)


def _rows(suite: str, match: str, found: Checkouts, with_compile: bool) -> Iterator[dict[str, Any]]:
    if suite in models.SUITES:
        yield from models.rows(suite, match, found, with_compile)
        return
    if suite == "requests":
        yield from requests.rows(match, found)
        return
    cases = getattr(importlib.import_module(f"{__name__}.{_CASES[suite]}"), suite)
    for case in cases(found) if suite in ("backend", "comfyui") else cases():
        if match in case.name:
            if not with_compile:
                case.candidates.pop("compile", None)
            torch.compiler.reset()
            yield measure(case)


def _rows_or_failure(suite: str, *options: Any) -> Iterator[dict[str, Any]]:
    """A card that is too small for one suite still gets the others."""
    try:
        yield from _rows(suite, *options)
    except Exception:
        yield {"name": f"the rest of {suite}", "error": traceback.format_exc(limit=0)}


def bench(suites: Sequence[str], match: str, with_compile: bool, output: Path | None, **checkouts: Path | None) -> int:
    has_gpu = torch.cuda.is_available()
    with_compile = with_compile and (not has_gpu or importlib.util.find_spec("triton") is not None)
    if not has_gpu and set(suites) - {"cpu"}:
        print("Only the cpu suite runs without a GPU, and PyTorch finds none here.")
        return 2
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if has_gpu else "no GPU",
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "system": facts(),
        "dtype": str(usual_dtype()),
        "rows": [],
    }
    print(f"{report['device']}, {report['threads']} CPU threads, PyTorch {torch.__version__}")
    # A backward pass runs on its forward's stream, so everything is on the one that graphs are captured from.
    with torch.no_grad(), torch.cuda.stream(capture_stream() if has_gpu else None):
        for suite in suites or (SUITES if has_gpu else ["cpu"]):
            print(suite)
            for row in _rows_or_failure(suite, match, Checkouts(**checkouts), with_compile):
                report["rows"].append({"suite": suite, **row})
                print(describe(row), flush=True)
                if output:
                    output.write_text(json.dumps(report, indent=1) + "\n")
    return int(any(map(_has_failed, report["rows"])))
