"""A module round several blocks. It runs its own forward until a call keeps coming, and then tries to link that."""

import collections
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from epifuse import _native
from epifuse._capture.children import children_of
from epifuse._capture.flag import OUR_FAULT, Uncapturable
from epifuse._capture.linked import block_call_of
from epifuse._fuse import trial
from epifuse._fuse.attempt import Ran
from epifuse._fuse.graphs import kind_of_call
from epifuse._fuse.link import Link, Rehearsed
from epifuse._fuse.refusals import NO_GAIN, Refusal, watcher
from epifuse._fuse.site import SITE, Options, Site, auditor
from epifuse._pipeline import Style
from epifuse._torch import top_saved_hooks

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture

_LEAST_REPLAYS = 2  # in one call
_MOST_TIME = 1.25  # for each unit of the host's. Beyond it the GPU is the limit
_MOST_TRACED_MODULES = 64  # in blocks that cannot be nodes
_MOST_LINKS, _MOST_CANDIDATES = 8, 16
_STYLE = Style(exact=True, replays=True)


@dataclasses.dataclass
class _Candidate:
    calls: int = 0  # in which blocks were replayed
    seconds: float = 0  # that those since the last try took
    due_at: int = 1


class Outer:
    """Like a Site, it holds no module and no tensor."""

    rescales = False

    def __init__(self, options: Options) -> None:
        self.options = options
        self.last: tuple[Link, Ran] | None = None
        self.problem = ""  # that its last try at linking met
        self._links: list[tuple[tuple[Any, ...], Link]] = []  # the latest first
        self._candidates: dict[tuple[Any, ...], _Candidate] = collections.defaultdict(_Candidate)
        self._price = 0.0  # the seconds that the last trace took. A call must have cost as much to get another

    def __reduce__(self) -> Any:
        return Outer, (self.options,)

    def run(self, forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if trial.is_under_way.get():
            return forward(module, *args, **kwargs)
        self.last = None
        if auditor.get():
            return forward(module, *args, **kwargs)
        scope = {"forward": forward, "module": module, "args": args, "kwargs": kwargs}
        key = _key_of(scope) if self._links or self._candidates else None
        for its_key, link in self._links if key else ():
            if its_key == key:
                ran, result = link.run(scope)
                if ran:
                    self.last = link, ran
                    return result
        candidate = self._candidates.get(key) if key else None
        if candidate and candidate.calls >= candidate.due_at and candidate.seconds >= self._price:
            candidate.due_at, candidate.seconds = 4 * candidate.calls, 0
            return self._run_and_link(scope)
        replays, start = _native.replays(), time.perf_counter()
        result = forward(module, *args, **kwargs)
        if _native.replays() - replays >= _LEAST_REPLAYS:
            self._note(key or _key_of(scope), time.perf_counter() - start)
        return result

    def _note(self, key: tuple[Any, ...] | None, seconds: float) -> None:
        if key is None:
            return
        if key not in self._candidates and len(self._candidates) >= _MOST_CANDIDATES:
            self._candidates.clear()
        self._candidates[key].calls += 1
        self._candidates[key].seconds += seconds

    def _run_and_link(self, scope: dict[str, Any]) -> Any:
        rehearsal = _Rehearsal()
        result = rehearsal.run(scope)
        self.problem = rehearsal.problem or _obstacle_in(scope["module"])
        if self.problem:
            return result
        start = time.perf_counter()
        try:
            link = Link(f"linked_{type(scope['module']).__name__}", scope, rehearsal.blocks, result)
        except Exception as error:
            logging.getLogger("epifuse").debug("%s was not linked", type(scope["module"]), exc_info=True)
            self.problem = str(error) if isinstance(error, Uncapturable) else f"{OUR_FAULT} on it: {error!r:.160}"
        else:
            others = [each for each in self._links if each[1].is_alive()]
            self._links = [(_key_of(scope) or (), link), *others][:_MOST_LINKS]
        self._price = max(time.perf_counter() - start, 2 * self._price * bool(self.problem))
        return result


def _key_of(scope: dict[str, Any]) -> tuple[Any, ...] | None:
    """None if nothing may be linked just now."""
    args, kwargs = scope["args"], scope["kwargs"]
    if watcher() or top_saved_hooks(False) is not None or not trial.can_run_now():
        return None
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if any(each.is_nested for each in tensors):
        return None
    return *kind_of_call(scope["module"], _STYLE, args, kwargs), *[each.shape for each in tensors]


def _obstacle_in(module: nn.Module) -> str:
    if children := children_of(module):
        return f"{children[0][0]} has a hook, a wrapper or a weight that we cannot read"
    for name, child in module.named_modules():
        last = getattr(vars(child).get(SITE), "last", None)
        if isinstance(last, Refusal) and last.reason != NO_GAIN and last.tries_children:
            return f"{name} runs its own forward"
    return ""


class _Rehearsal:
    """An ordinary call, which notes those of the blocks."""

    def __init__(self) -> None:
        self.blocks: list[Rehearsed] = []
        self.problem = ""
        self._traced_modules = 0

    def run(self, scope: dict[str, Any]) -> Any:
        wait = torch.cuda.current_stream().synchronize if torch.cuda.is_initialized() else bool
        own = functools.partial(scope["forward"], scope["module"], *scope["args"], **scope["kwargs"])
        token = auditor.set(self._run_block)
        try:
            wait()
            start, result, queued = time.perf_counter(), own(), time.perf_counter()
            wait()
        finally:
            auditor.reset(token)
        if time.perf_counter() - start > _MOST_TIME * (queued - start):
            self.problem = self.problem or "the GPU does not wait for it"
        if len(self.blocks) < 2 or self._traced_modules > _MOST_TRACED_MODULES:
            self.problem = self.problem or "its blocks take or give more than tensors and constants"
        return result

    def _run_block(self, site: Site, capture: "Capture", scope: dict[str, Any], own: Callable[[], Any]) -> Any:
        narrowed = dict(scope)
        site.chooser.narrow_cache(narrowed)
        result, ran = site.run_capture(capture, narrowed, own), site.last
        if not (isinstance(ran, Ran) and capture.is_pure and capture.optimised.is_recordable):
            self.problem = "a block has a cache or an adapter, changes something, or cannot be replayed"
        elif not self.problem:
            if call := capture.can_be_node and block_call_of(capture, scope, result):
                self.blocks.append(Rehearsed(site, scope["module"], call, ran))
            elif capture.optimised.has_eagers_bits:
                self._traced_modules += sum(1 for _ in scope["module"].modules())
            else:
                self.problem = "a block that rounds differently cannot be a node"
        return result
