"""What Dynamo traces in place of the forwards of a link's blocks: see linked.py."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from epifuse._capture.flag import Uncapturable, capture
from epifuse._capture.linked import BlockCall, call_as_node, run_block
from epifuse._capture.variables import expression_for, function_of_scope, value_in
from epifuse._patterns.history import STAYS_IN_PYTHON
from epifuse._replay.alignment import BLOCK, Block
from epifuse._torch import SourcelessBuilder

# No link runs inside a CUDA graph capture, so the answer is no.
_ASK_FOR_A_CAPTURE = [each.is_current_stream_capturing for each in (torch.cuda, torch.xpu) if hasattr(each, "graphs")]


class BlockCalls:
    is_used, impure, links = False, "", True  # see Calls
    reader_of_modules: Callable[[dict[str, Any]], list[nn.Module]]

    def __init__(self, calls: Sequence[BlockCall], modules: Sequence[nn.Module]) -> None:
        """In the order in which they were called."""
        self._calls, self._modules = calls, [*map(id, modules)]
        self._sources: dict[int, list[str]] = {}  # for each time that Dynamo starts

    def divert(self, translator: Any, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        if any(value_in(function) is each for each in _ASK_FOR_A_CAPTURE):
            return SourcelessBuilder.create(translator, bool), [], {}
        sources = self._sources.setdefault(id(translator.output), [])
        place = len(sources)
        if place == len(self._calls) or not args or id(value_in(args[0])) != self._modules[place]:
            return function, args, kwargs
        if value_in(function) is not self._calls[place].forward or args[0].source is None:
            return function, args, kwargs
        sources.append(expression_for(args[0].source))
        capture.observers[id(translator.output)].limits += self._calls[place].capture.limits
        node, *constants = (
            SourcelessBuilder.create(translator, each) for each in (call_as_node, place, self._calls[place].result)
        )
        return node, [*constants, *args[1:]], kwargs

    def finish(self, output: Any, graph: fx.Graph) -> None:
        sources = self._sources.get(id(output), [])
        if len(sources) < len(self._calls):
            raise Uncapturable("its trace does not call the blocks that it did")
        self.reader_of_modules = function_of_scope(f"[{', '.join(sources)}]", output.global_scope)
        for node, call in zip(graph.find_nodes(op="call_function", target=run_block), self._calls, strict=True):
            block = Block(call.capture.optimised.calls_cudnn, [node.args[2 + each] for each in call.aligned])
            node.meta |= {BLOCK: block, STAYS_IN_PYTHON: True, "epifuse_pure": True}
