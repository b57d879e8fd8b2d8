"""A module round several blocks. It runs its own forward until a call keeps coming, and then tries to link that."""

import contextvars
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from epifuse import _native
from epifuse._capture import kv_cache
from epifuse._capture.flag import OUR_FAULT, OnlyAGlance, Uncapturable
from epifuse._fuse import pace, trial
from epifuse._fuse.attempt import Ran
from epifuse._fuse.costs import Costs
from epifuse._fuse.graphs import kind_of_call
from epifuse._fuse.link import Link
from epifuse._fuse.refusals import watcher
from epifuse._fuse.rehearsal import Rehearsal, cache_in
from epifuse._fuse.site import Options, auditor
from epifuse._pipeline import Style
from epifuse._replay import memory
from epifuse._torch import top_saved_hooks

_LEAST_REPLAYS = 2  # in one call
_MOST_LINKS, _MOST_CANDIDATES = 8, 16
_MOST_FREE_SECONDS = 2.5
_MOST_TIME = 1.25  # for each unit of the host's. Beyond it the GPU is the limit
_STYLE = Style(exact=True, replays=True)
_numbers = itertools.count()
_is_timed = contextvars.ContextVar("is_timed", default=False)  # so that the modules inside do nothing unusual


@dataclasses.dataclass
class Account:
    """Of one model. A few quick traces are a part of starting. For any other, a call must first have cost as much."""

    free_traces: int = 2


@dataclasses.dataclass
class _Candidate:
    calls: int = 0  # in which blocks were replayed
    due_at: int = 1
    seconds: float = 0  # that those since the last trace took
    price: float = 0
    leaves_gpu_waiting: bool = False
    name: str = ""  # by which Dynamo remembers the lengths that it has seen


class Outer:
    """Like a Site, it holds no module and no tensor."""

    rescales = False

    def __init__(self, options: Options, account: Account | None = None, name: str = "") -> None:
        self.options, self._account, self.name, self.costs = options, account or Account(), name, Costs()
        self.last: tuple[Link, Ran] | None = None
        self.problem = ""  # that its last try at linking met
        self._price = 0.0  # that a new call must cost before it is rehearsed
        self._links: list[tuple[tuple[Any, ...], Link]] = []  # the latest first
        self._candidates: dict[tuple[Any, ...], _Candidate] = {}

    def __reduce__(self) -> Any:
        return Outer, (self.options,)

    def run(self, forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if trial.is_under_way.get():
            return forward(module, *args, **kwargs)
        self.last = None
        if auditor.get() or _is_timed.get():
            return forward(module, *args, **kwargs)
        scope = {"forward": forward, "module": module, "args": args, "kwargs": kwargs}
        key = _key_of(scope) if self._links or self._candidates else None
        for its_key, link in self._links:
            ran, result = link.run(scope) if its_key == key else (None, None)
            if ran:
                self.last = link, ran
                return result
        candidate = self._candidates.get(key) if key else None
        if key and candidate and candidate.calls >= candidate.due_at and candidate.seconds >= candidate.price:
            if not candidate.leaves_gpu_waiting:
                return self._run_timed(scope, candidate)
            return self._run_and_link(scope, key, candidate)
        replays, start = _count_replays(), time.perf_counter()
        result = forward(module, *args, **kwargs)
        if _count_replays() - replays >= _LEAST_REPLAYS and (key := key or _key_of(scope)):
            if key not in self._candidates and len(self._candidates) >= _MOST_CANDIDATES:
                self._candidates.clear()
            self._candidates.setdefault(key, _Candidate(price=self._price)).calls += 1
            self._candidates[key].seconds += time.perf_counter() - start
        return result

    def _run_timed(self, scope: dict[str, Any], candidate: _Candidate) -> Any:
        wait = torch.cuda.current_stream().synchronize if torch.cuda.is_initialized() else bool
        token = _is_timed.set(True)
        try:
            wait()
            start = time.perf_counter()
            result = scope["forward"](scope["module"], *scope["args"], **scope["kwargs"])
            host_seconds = time.perf_counter() - start
            wait()
        finally:
            _is_timed.reset(token)
        candidate.leaves_gpu_waiting = time.perf_counter() - start <= _MOST_TIME * host_seconds
        if not candidate.leaves_gpu_waiting:
            candidate.due_at, self.problem = 4 * candidate.calls, "the GPU does not wait for it"
        return result

    def _run_and_link(self, scope: dict[str, Any], key: tuple[Any, ...], candidate: _Candidate) -> Any:
        due_at, candidate.due_at = candidate.due_at, 4 * candidate.calls
        rehearsal, account = Rehearsal(scope), self._account
        self.problem = rehearsal.problem
        if not (self.problem or rehearsal.decodes or rehearsal.seconds_to_trace <= _MOST_FREE_SECONDS):
            account.free_traces = 0  # else the modules inside it would take them
        if account.free_traces <= 0:
            self._price = rehearsal.seconds_to_trace
        if self.problem:
            return rehearsal.result
        if account.free_traces <= 0 and candidate.seconds < rehearsal.seconds_to_trace:
            candidate.price, self.problem = 2 * rehearsal.seconds_to_trace, "its calls have yet to repay a trace"
            return rehearsal.result
        start = time.perf_counter()
        try:
            self._link(scope, key, candidate, rehearsal)
        except OnlyAGlance:
            candidate.due_at = due_at
            return rehearsal.result
        except Exception as error:
            logging.getLogger("epifuse").debug("%s was not linked", type(scope["module"]), exc_info=True)
            self.problem = str(error) if isinstance(error, Uncapturable) else f"{OUR_FAULT} on it: {error!r:.160}"
        account.free_traces -= 1
        candidate.seconds, candidate.price = 0, 2 * candidate.price + time.perf_counter() - start
        return rehearsal.result

    def _link(self, scope: dict[str, Any], key: tuple[Any, ...], candidate: _Candidate, rehearsal: Rehearsal) -> None:
        glances = rehearsal.decodes and not candidate.name
        candidate.name = candidate.name or f"linked_{type(scope['module']).__name__}_{next(_numbers)}"
        try:
            kv_cache.put_back(rehearsal.earlier_states)
            with self.costs.tracing(scope["module"]):
                link = Link(candidate.name, scope, rehearsal, glances)
        finally:
            kv_cache.put_back(rehearsal.states)
        self.costs.note_graph("a link is for one shape, and one state of the blocks" if self._links else None)
        self._links = [(key, link), *(each for each in self._links if each[1].is_alive())][:_MOST_LINKS]
        self.problem = "it has a link, which did not run its last call"


def _count_replays() -> int:
    return _native.replays() + pace.spared.replays


def _key_of(scope: dict[str, Any]) -> tuple[Any, ...] | None:
    """None if nothing may be linked just now."""
    args, kwargs = scope["args"], scope["kwargs"]
    if watcher() or top_saved_hooks(False) is not None or not trial.can_run_now():
        return None
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if not tensors or any(each.is_nested for each in tensors):
        return None
    if (cache := cache_in(scope)) is not None:
        # A link holds the old cache beside the new one until it returns. Masks grow with it, and so are no key.
        if tensors[0].is_cuda and kv_cache.bytes_in(cache) > memory.limit_on(tensors[0].device):
            return None
        tensors = [min(tensors, key=Tensor.numel)]
    return *kind_of_call(scope["module"], _STYLE, args, kwargs), *[each.shape for each in tensors]
