"""The forward of a module round blocks, captured with each block as one node, so that a call is one replay."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from epifuse._capture import linked
from epifuse._capture.flag import Uncapturable
from epifuse._capture.linked import BlockCall
from epifuse._fuse import trial
from epifuse._fuse.attempt import Ran, attempt
from epifuse._fuse.checker import Checker
from epifuse._fuse.site import SITE, Site
from epifuse._pipeline import Style
from epifuse._replay.section import also_reading

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture


class Rehearsed(NamedTuple):
    site: Site
    module: nn.Module
    call: BlockCall
    ran: Ran


class _Member(NamedTuple):
    site: Site
    capture: "Capture"
    is_training: bool
    scope: dict[str, Any]  # but for the module
    runs: tuple[Ran, Ran]  # for the report, by whether the link was replayed


class Link:
    """For one layout of the arguments. It holds no module, and no tensor that has memory."""

    def __init__(self, name: str, scope: dict[str, Any], blocks: Sequence[Rehearsed], expected: Any) -> None:
        """Raises Uncapturable. `expected` is what the call of `scope` has just given, by way of these blocks."""
        from epifuse._capture.block_calls import BlockCalls  # Dynamo takes two seconds to import
        from epifuse._capture.dynamo import Capture

        self._calls, self._checker, modules = [each.call for each in blocks], Checker(), [b.module for b in blocks]
        self._members = [*map(_member_of, blocks)]
        calls = BlockCalls(self._calls, modules)
        with self._in_force(modules, []):
            # Linking or not must leave the bits alone, so what lies between the blocks is always exact.
            self.capture = Capture(name, Style(exact=True, replays=True), scope, calls, fixes_sizes=True)
        self._modules_in, self._is_surprised = calls.reader_of_modules, False
        self._captures = {self.capture, *(each.capture for each in self._calls)}
        if not self.capture.is_pure:
            raise Uncapturable("it draws at random, or changes something")
        if not self.capture.optimised.sections:
            raise Uncapturable(f"it cannot be replayed: {self.capture.optimised.replay_obstacle or 'it has no work'}")
        weights = self._weights_if_unchanged(modules, passed=None)
        if weights is None:
            raise Uncapturable("it changes a mode round its blocks")
        with self._in_force(modules, weights):
            problem = trial.difference(self.capture, self.capture.run(**scope), expected)
        if problem:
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
        with self._in_force(modules, weights):
            outcome, result = attempt(self.capture, scope, may_give_up=True)
        if not isinstance(outcome, Ran):
            self._is_surprised = outcome.is_lasting
            return None, None
        is_replay = outcome.is_replay
        for member in self._members:
            member.site.last = member.runs[is_replay]
        return outcome, result

    def _weights_if_unchanged(self, modules: Sequence[nn.Module], passed: set[Hashable] | None) -> list[Tensor] | None:
        weights: list[Tensor] = []
        for (site, capture, is_training, arguments, _), module in zip(self._members, modules, strict=True):
            scope = {**arguments, "module": module}
            is_same = vars(module).get(SITE) is site and module.training == is_training and not site.ban
            if not (is_same and site.chooser.checker.holds(capture, scope, passed)):
                return None
            weights += capture.weights_in(scope)
        return weights

    @contextlib.contextmanager
    def _in_force(self, modules: Sequence[nn.Module], weights: list[Tensor]) -> Iterator[None]:
        linked.current.calls, linked.current.modules, also_reading.weights = self._calls, modules, weights
        try:
            yield
        finally:
            linked.current.calls = linked.current.modules = also_reading.weights = ()


def _member_of(block: Rehearsed) -> _Member:
    (args, kwargs), runs = block.call.hollow_arguments(), (block.ran.as_replay(False), block.ran.as_replay(True))
    scope = {"forward": block.call.forward, "args": args, "kwargs": kwargs}
    return _Member(block.site, block.call.capture, block.module.training, scope, runs)
