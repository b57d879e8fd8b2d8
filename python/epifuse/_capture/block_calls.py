"""What Dynamo traces in place of the forwards of a link's blocks: see linked.py."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from epifuse._capture import kv_cache
from epifuse._capture.flag import OnlyAGlance, Uncapturable, capture
from epifuse._capture.linked import BlockCall, call_as_node, run_block
from epifuse._capture.variables import expression_for, function_of_scope, is_argument, list_of, value_in
from epifuse._patterns.history import STAYS_IN_PYTHON
from epifuse._replay.alignment import BLOCK, Block
from epifuse._torch import SourcelessBuilder


def _follows(node: fx.Node, earlier: fx.Node, given: int) -> int | None:
    """The place at which it takes what `earlier` made, if nothing else reads that and their other inputs agree."""
    made = next(iter(earlier.users), None)
    between = [each for each in node.graph.nodes if earlier < each < node and each.op != "placeholder"]
    if made is None or between != [made] or [*made.users] != [node] or len(node.args) != len(earlier.args):
        return None
    others = [place for place in range(given) if node.args[2 + place] is not earlier.args[2 + place]]
    return others[0] if len(others) == 1 and node.args[2 + others[0]] is made else None


class BlockCalls:
    is_used, impure, links = False, "", True  # see Calls
    reader_of_modules: Callable[[dict[str, Any]], list[nn.Module]]

    def __init__(self, calls: Sequence[BlockCall], modules: Sequence[nn.Module], cache: Any, glances: bool) -> None:
        """In the order in which they were called. `cache` is the one that any of them were given."""
        self.stacks: list[tuple[list[int], int]] = []  # the places of each one's blocks, and of the tensor handed on
        self._calls, self._modules, self._cache, self._glances = calls, [*map(id, modules)], id(cache), glances
        self._sources: dict[int, list[str]] = {}  # for each time that Dynamo starts

    def divert(self, translator: Any, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        sources, observer = (
            self._sources.setdefault(id(translator.output), []),
            capture.observers[id(translator.output)],
        )
        place = len(sources)
        if place == len(self._calls) or not args or id(value_in(args[0])) != self._modules[place]:
            return function, args, kwargs
        call = self._calls[place]
        if value_in(function) is not call.forward or args[0].source is None:
            return function, args, kwargs
        sources.append(expression_for(args[0].source))
        observer.limits += call.capture.limits
        node, nothing, *constants = (
            SourcelessBuilder.create(translator, each) for each in (call_as_node, None, place, call.result)
        )
        arguments = args[1:], kwargs
        if call.cache is not None:
            self._hand_over(kv_cache.argument_at(call.cache, *arguments), observer)
            arguments = kv_cache.replaced(call.cache, nothing, *arguments)
        return node, [*constants, *arguments[0]], arguments[1]

    def _hand_over(self, variable: Any, observer: Any) -> None:
        """The trace does not see what the blocks do to the cache, and so must not look at it again."""
        cache = value_in(variable)
        if self._glances:
            raise OnlyAGlance("its lengths have been seen only once")
        if id(cache) != self._cache or not is_argument(variable.source):
            raise Uncapturable("its blocks have another cache than it was given")
        observer.stale |= {
            *map(id, [cache, *kv_cache.parts_of(cache), *(layer for layer, _ in kv_cache.states_of(cache))])
        }

    def finish(self, output: Any, graph: fx.Graph) -> None:
        sources = self._sources.get(id(output), [])
        if len(sources) < len(self._calls):
            raise Uncapturable("its trace does not call the blocks that it did")
        self.reader_of_modules = function_of_scope(list_of(*sources), output.global_scope)
        nodes = graph.find_nodes(op="call_function", target=run_block)
        for node, call in zip(nodes, self._calls, strict=True):
            block = Block(call.capture.optimised.calls_cudnn, [node.args[2 + each] for each in call.aligned])
            node.meta |= {BLOCK: block, STAYS_IN_PYTHON: True, "epifuse_pure": True}
        self._stack(nodes)

    def _stack(self, nodes: Sequence[fx.Node]) -> None:
        """Leaves one node for each run of blocks that have a cache."""
        self.stacks = []
        for place, call in enumerate(self._calls):
            if call.cache is None:
                continue
            places, carried = self.stacks[-1] if self.stacks else ([], 0)
            is_next = places[-1:] == [place - 1] and self._calls[place - 1] == call
            taken = _follows(nodes[place], nodes[place - 1], len(call.given)) if is_next else None
            if taken is not None and (len(places) == 1 or taken == carried):
                self.stacks[-1] = [*places, place], taken
            else:
                self.stacks.append(([place], 0))
        for places, carried in self.stacks:
            for place in reversed(places[1:]):
                taken_node: Any = nodes[place].args[2 + carried]
                (made,) = nodes[place].users
                made.replace_all_uses_with(taken_node)
                made.graph.erase_node(made)
                made.graph.erase_node(nodes[place])
