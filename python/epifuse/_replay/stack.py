"""Repeats a decoding block's graph, so that one layer's tail and the next one's head are one section."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from torch import fx

from epifuse._replay.outline import Outline, Part, boundary, outline
from epifuse._replay.section import with_settings_read_once


def can_stack(block: Outline) -> bool:
    """Whether it is two sections, round what reads a growing cache."""
    return [part is not None for part in block.parts] == [True, False, True] and len(block.sections) == 2


def stacked(block: Outline, count: int, own: Collection[int], taken: int, given: int) -> Callable[..., Any]:
    """Each layer has its `own` inputs, and its input `taken` is the output `given` of the one before.

    The function takes the other inputs and then each layer's own. It returns a list of outputs for each layer, in which
    the one that is handed on is the last layer's.
    """
    whole, inputs = fx.Graph(), block.graph.find_nodes(op="placeholder")

    def placeholder(like: fx.Node) -> fx.Node:
        node = whole.placeholder(f"input_{len(whole.nodes)}")
        node.meta = dict(like.meta)
        return node

    shared = {node: placeholder(node) for place, node in enumerate(inputs) if place not in own}
    layers = [{inputs[place]: placeholder(inputs[place]) for place in own} for _ in range(count)]
    outputs: list[list[Any]] = []
    for made in layers:
        made |= shared | ({inputs[taken]: outputs[-1][given]} if outputs else {})
        for run in block.runs:
            if run is not block.runs[0]:
                whole.call_function(boundary)
            for node in run:
                if node.op not in ("placeholder", "output"):
                    made[node] = whole.node_copy(node, made.__getitem__)
        outputs.append(list(fx.map_arg(block.graph.output_node().args[0], made.__getitem__)))  # type: ignore[arg-type]
    whole.output([[*each[:given], outputs[-1][given], *each[given + 1 :]] for each in outputs])
    head, _, tail = block.parts
    assert head
    assert tail
    joint = Part(head.symbols | tail.symbols, head.calls_cudnn or tail.calls_cudnn, has_blocks=False)
    parts = [head, *[None, joint] * (count - 1), None, tail]
    return functools.partial(with_settings_read_once, outline(whole, block.root, parts).function)
