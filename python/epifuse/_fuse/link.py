"""The forward of a module round blocks, captured with each block as one node, so that a call is one replay."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from epifuse._capture import kv_cache, linked
from epifuse._capture.flag import Uncapturable
from epifuse._capture.linked import BlockCall
from epifuse._fuse import trial
from epifuse._fuse.attempt import Ran, attempt
from epifuse._fuse.checker import Checker
from epifuse._fuse.rehearsal import Rehearsal, Rehearsed, cache_in
from epifuse._fuse.site import SITE, Site
from epifuse._fuse.stack import Stack, Stores
from epifuse._pipeline import Style
from epifuse._replay.section import also_reading


class _Member(NamedTuple):
    site: Site
    call: BlockCall
    is_training: bool
    hollow: dict[str, Any] | None
    runs: tuple[Ran, Ran]  # for the report, by whether the link was replayed


def _member_of(block: Rehearsed) -> _Member:
    runs = block.ran.as_replay(False), block.ran.as_replay(True)
    return _Member(block.site, block.call, block.module.training, block.hollow, runs)


class Link:
    """For one layout of the arguments, but for a cache's length. It holds no module, and no tensor that has memory."""

    def __init__(self, name: str, scope: dict[str, Any], rehearsal: Rehearsal, glances: bool) -> None:
        """Raises Uncapturable. The rehearsal was of this call, and its cache must be as it was before that."""
        from epifuse._capture.block_calls import BlockCalls  # Dynamo takes two seconds to import
        from epifuse._capture.dynamo import Capture

        self._members, self._checker = [*map(_member_of, rehearsal.blocks)], Checker()
        self._calls, modules = [each.call for each in self._members], [each.module for each in rehearsal.blocks]
        if (weights := self._weights_if_unchanged(modules, passed=None)) is None:
            raise Uncapturable("it changes a mode round its blocks")
        calls = BlockCalls(self._calls, modules, cache_in(scope), glances)
        # Linking or not must leave the bits alone, so what lies between the blocks is always exact.
        style = Style(exact=True, replays=not rehearsal.decodes)
        with self._in_force(modules, [], None):
            self.capture = Capture(name, style, scope, calls, fixes_sizes=not rehearsal.decodes)
        self._modules_in, self._is_surprised = calls.reader_of_modules, False
        self._captures = {self.capture, *(each.capture for each in self._calls)}
        self._stacks = {
            places[0]: Stack(self._calls[places[0]], [self._members[each].site.chooser for each in places], carried)
            for places, carried in calls.stacks
        }
        if not self.capture.is_pure:
            raise Uncapturable("it draws at random, or changes something")
        if not (self.capture.optimised.sections or self._stacks):
            raise Uncapturable(f"it cannot be replayed: {self.capture.optimised.replay_obstacle or 'it has no work'}")
        self._try(scope, modules, weights, rehearsal)

    def _try(
        self, scope: dict[str, Any], modules: Sequence[nn.Module], weights: list[Tensor], rehearsal: Rehearsal
    ) -> None:
        with self._in_force(modules, weights, cache_in(scope)) as stores:
            result = self.capture.run(**scope)
        states = [vars(layer) | stores.get(id(layer), (None, {}))[1] for layer, _ in rehearsal.states]
        expected = rehearsal.result, [state for _, state in rehearsal.states]
        if problem := trial.difference(self.capture, (result, states), expected):
            raise Uncapturable(f"its graph does not give what its own forward gives: {problem}")

    def __len__(self) -> int:
        return len(self._members)

    def is_alive(self) -> bool:
        return not self._is_surprised and all(each.is_alive() for each in self._captures)

    def run(self, scope: dict[str, Any]) -> tuple[Ran | None, Any]:
        """None, if it does not suit the call. Nothing has then been changed."""
        if not (self._checker.holds(self.capture, scope) and self.is_alive()):
            return None, None
        modules = self._modules_in(scope)
        weights = self._weights_if_unchanged(modules, set())
        if weights is None or not self.capture.takes_same_branches(scope):  # last, since it may wait for the GPU
            return None, None
        with self._in_force(modules, weights, cache_in(scope) if self._stacks else None) as stores:
            outcome, result = attempt(self.capture, scope)
        if not isinstance(outcome, Ran):
            self._is_surprised = outcome.is_lasting
            return None, None
        kv_cache.put_back(stores.values())
        is_replay = outcome.is_replay
        for member in self._members:
            member.site.last = member.runs[is_replay]
        return outcome, result

    def _weights_if_unchanged(self, modules: Sequence[nn.Module], passed: set[Hashable] | None) -> list[Tensor] | None:
        weights: list[Tensor] = []
        for (site, call, is_training, hollow, _), module in zip(self._members, modules, strict=True):
            if vars(module).get(SITE) is not site or module.training != is_training or site.ban:
                return None
            if hollow is not None:
                scope = {**hollow, "module": module}
                if not site.chooser.checker.holds(call.capture, scope, passed):
                    return None
                weights += call.capture.weights_in(scope)
        return weights

    @contextlib.contextmanager
    def _in_force(self, modules: Sequence[nn.Module], weights: list[Tensor], cache: Any) -> Iterator[Stores]:
        stores: Stores = {}

        def run_stack(place: int, given: Sequence[Tensor]) -> Any:
            stack = self._stacks[place]
            return stack.run(modules[place : place + len(stack)], cache, stores, given)

        current = linked.current
        current.calls, current.modules, current.run_stack, also_reading.weights = (
            self._calls,
            modules,
            run_stack,
            weights,
        )
        try:
            yield stores
        finally:
            current.calls, current.modules, current.run_stack, also_reading.weights = (), (), None, ()
