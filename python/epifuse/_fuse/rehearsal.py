"""An ordinary call of a module round blocks, which notes what each block takes and gives."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from epifuse._capture import kv_cache
from epifuse._capture.children import children_of
from epifuse._capture.linked import BlockCall, block_call_of, hollow_scope
from epifuse._fuse.attempt import Ran
from epifuse._fuse.refusals import Refusal
from epifuse._fuse.site import SITE, Site, auditor
from epifuse._replay.stack import can_stack

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture

_MOST_TRACED_MODULES = 64  # in blocks that cannot be nodes
_TRACING_A_BLOCK, _TRACING_A_MODULE = 0.03, 0.03  # seconds, for each node and each module outside them


class Rehearsed(NamedTuple):
    site: Site
    module: nn.Module
    call: BlockCall
    ran: Ran
    hollow: dict[str, Any] | None  # none in a stack, where guards are checked on the real arguments


def cache_in(scope: dict[str, Any]) -> Any:
    """None, unless there is just one."""
    places = kv_cache.places_of_caches(scope["args"], scope["kwargs"])
    return kv_cache.argument_at(places[0], scope["args"], scope["kwargs"]) if len(places) == 1 else None


def _calls_of_sites(module: nn.Module) -> dict[Site, int]:
    sites = (vars(each).get(SITE) for each in module.modules())
    return {site: site.chooser.calls for site in sites if isinstance(site, Site)}


def _obstacle_in(module: nn.Module, decodes: bool, earlier_calls: dict[Site, int]) -> str:
    """A block that this call did not reach is none, as an encoder is while its decoder runs."""
    if children := children_of(module):
        return f"{children[0][0]} has a hook, a wrapper or a weight that we cannot read"
    for name, child in module.named_modules():
        site = vars(child).get(SITE)
        if not (isinstance(site, Site) and isinstance(last := site.last, Refusal)):
            continue
        if site.chooser.calls == earlier_calls.get(site):
            continue
        if last.tries_children:
            return f"{name} runs its own forward"
        # One that gains nothing alone would be traced with the rest.
        if last.capture and (not last.capture.is_pure or (last.capture.optimised.replay_obstacle and not decodes)):
            return f"{name} changes something, or cannot be replayed"
    return ""


class Rehearsal:
    def __init__(self, scope: dict[str, Any]) -> None:
        self.blocks: list[Rehearsed] = []
        self.problem = ""
        self._traced_modules, self._cache = 0, cache_in(scope)
        self.earlier_states = kv_cache.states_of(self._cache)
        earlier_calls, token = _calls_of_sites(scope["module"]), auditor.set(self._run_block)
        try:
            self.result = scope["forward"](scope["module"], *scope["args"], **scope["kwargs"])
        finally:
            auditor.reset(token)
        others = {*scope["module"].modules()}.difference(*(each.module.modules() for each in self.blocks))
        self.seconds_to_trace = _TRACING_A_BLOCK * len(self.blocks) + _TRACING_A_MODULE * len(others)
        self.states = kv_cache.states_of(self._cache)
        self.decodes = any(each.call.cache is not None for each in self.blocks)
        if len(self.blocks) < 2 or self._traced_modules > _MOST_TRACED_MODULES:
            self.problem = self.problem or "its blocks take or give more than tensors and constants"
        if [[*state] for _, state in self.states] != [[*state] for _, state in self.earlier_states]:
            self.problem = self.problem or "it starts a cache"
        self.problem = self.problem or _obstacle_in(scope["module"], self.decodes, earlier_calls)

    def _run_block(self, site: Site, capture: "Capture", scope: dict[str, Any], own: Callable[[], Any]) -> Any:
        cache, narrowed = cache_in(scope), dict(scope)
        site.chooser.narrow_cache(narrowed)
        outputs: list[Any] = []

        def run(*inputs: Any) -> Sequence[Any]:
            outputs.extend(made := capture.optimised.function(*inputs))
            return made

        result, ran = site.run_capture(capture, narrowed, own, function=run), site.last
        can_decode = cache is self._cache is not None and can_stack(capture.optimised.outline)
        # Beside a cache, a number may be its length, which a node would hold fixed.
        takes_number = int in map(type, (*scope["args"], *scope["kwargs"].values()))
        can_be_node = capture.can_be_node and not (takes_number and self._cache is not None and cache is None)
        if not (isinstance(ran, Ran) and capture.is_pure and capture.optimised.is_recordable):
            self.problem = "a block has an adapter, changes something, or cannot be replayed"
        elif capture.narrows_cache and not can_decode:
            self.problem = "a block has a cache, and is not adding to a growing one that the module was given"
        elif call := not self.problem and can_be_node and block_call_of(capture, narrowed, outputs, result):
            try:
                hollow = hollow_scope(narrowed) if call.cache is None else None
                self.blocks.append(Rehearsed(site, scope["module"], call, ran, hollow))
            except RuntimeError as error:  # as for want of memory. The call itself must go on
                self.problem = str(error).partition("\n")[0]
        elif capture.optimised.has_eagers_bits and not capture.narrows_cache:
            self._traced_modules += sum(1 for _ in scope["module"].modules())
        else:
            self.problem = self.problem or "a block takes or gives more than tensors and constants"
        return result
