"""Finds or makes the capture that a block's call runs, or says why there is none."""

import collections
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from epifuse import _torch
from epifuse._capture import kv_cache
from epifuse._capture.children import Children, Opaque, child_at, children_at, children_of
from epifuse._capture.flag import OUR_FAULT
from epifuse._fuse import pace
from epifuse._fuse.checker import Checker
from epifuse._fuse.costs import Costs
from epifuse._fuse.graphs import Graphs, graphs_of, kind_of_call
from epifuse._fuse.refusals import NO_GAIN, Refusal, input_problem, lack_of_support, watcher
from epifuse._pipeline import Style
from epifuse._program import generates_on
from epifuse._replay.recordable import process_obstacle
from epifuse._torch import count_dispatch_modes, tree_leaves

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture

_MOST_CAPTURES = 8  # by one module, for one kind of call. It earns another after so many calls, then twice as many
_CALLS_FOR_A_CAPTURE = 1024
_CALLS_BETWEEN_LOOKS = 64


def _obstacle_in(children: Children) -> str | None:
    for path, treatment in children:
        if isinstance(treatment, Opaque) and not treatment.is_linear:
            return f"{path} has {treatment.what}"
    return None


class Chooser:
    def __init__(self, styles: list[Style]) -> None:
        """`styles` go by the module's `training`."""
        self.checker, self.costs = Checker(), Costs()
        self.surprises: dict[Capture, str] = {}
        self.calls = 0  # of the block, whether they came here or not
        self._styles = styles
        self._graphs: Graphs | None = None
        self._captures: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self._refusals: dict[tuple[Any, ...], str] = {}
        self._refused_calls = 0
        self._special: list[str] = []  # the children that were last found to need a treatment
        self._indexed_child: str | None = None

    def choose(self, scope: dict[str, Any], must_gain: bool) -> "Capture | Refusal":
        """May narrow a cache in `scope`. It runs none of the model, so whatever it raises is ours."""
        try:
            if problem := lack_of_support() or watcher():
                return Refusal(problem, False)
            if not count_dispatch_modes():
                return self._choose(scope, must_gain)
            with _torch.without_dispatch_modes():
                return self._choose(scope, must_gain)
        except Exception as error:
            return Refusal(f"{OUR_FAULT} on it: {error!r:.160}", False, is_lasting=True)

    def forget(self, refusal: Refusal) -> None:
        """It was this input that could not be captured, and not the module."""
        if self._graphs and refusal.call:
            self._refusals.pop(refusal.call, None)
            self._graphs.refusals.pop(refusal.call, None)

    def _choose(self, scope: dict[str, Any], must_gain: bool) -> "Capture | Refusal":
        module, args, kwargs = scope["module"], scope["args"], scope["kwargs"]
        x = pace.first_of(args, kwargs)
        if problem := input_problem(x):
            return Refusal(problem, False)
        if must_gain and pace.is_small_for_cpu(x):
            return Refusal(pace.TOO_SMALL, False, is_lasting=True)
        device = x.device if isinstance(x, Tensor) else None
        children = children_at(module, self._special, device) if self._special else ()
        if problem := _obstacle_in(children):
            return Refusal(problem)
        call = (*kind_of_call(module, self._styles[module.training], args, kwargs), children)
        graphs = self._graphs or self._look_again(module)
        if problem := self.narrow_cache(scope):
            return Refusal(problem)
        if (self._refusals or graphs.refusals) and (problem := self._refusal(graphs, call, module)):
            return Refusal(problem, is_lasting=True)
        capture: Capture | str | None = graphs.find(call, scope, self.checker)
        if capture is None:
            call = (*call[:-1], children_of(module, device))
            capture = self._capture(call, scope)
        if isinstance(capture, str):
            return Refusal(capture, call=call)
        if problem := capture.fault or self.surprises.get(capture):
            return Refusal(problem)
        optimised = capture.optimised
        if not (optimised.rewrites or optimised.programs) or (must_gain and optimised.loses_on_cpu):
            return Refusal(NO_GAIN, False, capture=capture, is_lasting=True)
        return capture

    def _look_again(self, module: nn.Module) -> Graphs:
        """A module of another make, as after an adapter or a quantiser, starts afresh."""
        graphs = graphs_of(module)
        if graphs is not self._graphs:
            self._graphs, self._indexed_child = graphs, kv_cache.indexed_child(module)
            self._refusals, self._refused_calls, self._captures = {}, 0, collections.Counter()
        return graphs

    def _refusal(self, graphs: Graphs, call: tuple[Any, ...], module: nn.Module) -> str | None:
        reason = self._refusals.get(call) or graphs.refusal(call)
        if reason:
            self._refused_calls += 1
            if self._refused_calls % _CALLS_BETWEEN_LOOKS == 1 and self._look_again(module) is not graphs:
                return None
        return reason

    def _capture(self, call: tuple[Any, ...], scope: dict[str, Any]) -> "Capture | str":
        module, children = scope["module"], call[-1]
        self._special = [path for path, _ in children]
        if problem := _obstacle_in(children):
            return problem
        graphs = self._look_again(module)
        if known := graphs.find(call, scope, self.checker) or graphs.refusal(call):
            return known
        if self._captures[call] >= _MOST_CAPTURES + (self.calls // _CALLS_FOR_A_CAPTURE).bit_length():
            return f"what it reads has changed more than {_MOST_CAPTURES} times"
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            return "it has a lazy layer, which has yet to draw its weights"
        if problem := graphs.make_room(call):
            return problem
        for device in {
            each.device for each in tree_leaves((scope["args"], scope["kwargs"])) if isinstance(each, Tensor)
        }:
            # Here, where their warnings are not silenced.
            if generates_on(device) and device.type == "cuda" and call[0].replays:
                process_obstacle()
        cause = graphs.why_another(call, scope)
        with self.costs.tracing(module):
            capture = graphs.add(call, scope, children)
        if isinstance(capture, str):
            self._refusals[call] = capture
        else:
            self._captures[call] += 1
            self.costs.note_graph(cause)
        return capture

    def place_in_cache(self, module: nn.Module) -> Any:
        return getattr(child_at(module, self._indexed_child or ""), "layer_idx", None)

    def narrow_cache(self, scope: dict[str, Any]) -> str | None:
        arguments = scope["args"], scope["kwargs"]
        for place in () if self._indexed_child is None else kv_cache.places_of_caches(*arguments):
            cache, index = kv_cache.argument_at(place, *arguments), self.place_in_cache(scope["module"])
            if not isinstance(index, int) or (own := kv_cache.narrowed(cache, index)) is None:
                return "its cache cannot be taken layer by layer"
            arguments = kv_cache.replaced(place, own, *arguments)
        scope["args"], scope["kwargs"] = arguments
        return None
