"""Times a model on an example, before and after `fuse`, and compares the bits."""

import dataclasses
import logging
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from epifuse._compare import inexactness
from epifuse._fuse import trial
from epifuse._fuse.audit import audit, call_with, copy_of, undisturbed
from epifuse._fuse.patch import site_of
from epifuse._fuse.refusals import Refusal
from epifuse._torch import tree_leaves, tree_map

_MOST_CALLS = 20  # by when a step has been recorded and linked
_SECONDS = 1.0  # that eager's calls may take together. There is always one


@dataclasses.dataclass(frozen=True)
class Example:
    """Each time is the best of `calls`. `same_bits` is None if it gives no tensor, or eager does not repeat itself."""

    eager_seconds: float
    fused_seconds: float
    calls: int
    same_bits: bool | None


def _have_same_bits(ours: Any, eagers: Any) -> bool | None:
    a, b = ([trial.as_real(x) for x in tree_leaves(result) if isinstance(x, Tensor)] for result in (ours, eagers))
    return len(a) == len(b) and not any(map(inexactness, a, b)) if b else None


def _measure(model: Any, example: Any, modules: Sequence[nn.Module]) -> Example:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else bool
    pythons_state = random.getstate()

    def step() -> tuple[float, Any]:
        given = tree_map(copy_of, example)
        random.setstate(pythons_state)
        with undisturbed(modules):
            wait()
            start = time.perf_counter()
            result = call_with(model, given)
            wait()
            return time.perf_counter() - start, result

    (eager, expected), (fused, actual) = trial.as_eager(step), step()
    calls = max(1, min(_MOST_CALLS, int(_SECONDS / eager)))
    same_bits = _have_same_bits(actual, expected)
    for _ in range(calls - 1):  # the later ones are replayed or linked
        eager, (seconds, actual) = min(eager, trial.as_eager(step)[0]), step()
        fused, same_bits = min(fused, seconds), same_bits and _have_same_bits(actual, expected)
    if same_bits is False and not _have_same_bits(trial.as_eager(step)[1], expected):
        same_bits = None
    return Example(eager, fused, calls, same_bits)


def _if_it_can(work: Callable[..., Any], *arguments: Any) -> Any:
    """A model need not be able to take a copy of its example, or to take one twice."""
    try:
        return work(*arguments)
    except Exception:
        logging.getLogger("epifuse").debug("the example was not timed", exc_info=True)
        return None


def try_on(model: Any, example: Any, modules: Sequence[nn.Module]) -> Example | None:
    """Audits the blocks, and then times the model."""
    pristine = _if_it_can(tree_map, copy_of, example)
    audit(model, example, modules)
    audited = {site: site.last for site in map(site_of, modules) if site}
    measured = None if pristine is None else _if_it_can(_measure, model, pristine, modules)
    for site, last in audited.items():
        if isinstance(site.last, Refusal):  # the report shows what the example was fused into, whatever its speed
            site.last = last
    return measured
