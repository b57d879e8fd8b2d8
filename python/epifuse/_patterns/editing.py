"""Adds nodes, with their examples."""

import operator
from typing import Any

from torch import Tensor, fx

from epifuse._patterns.symbols import value_of


def insert(before: fx.Node, target: Any, *args: Any, example: Any = None, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
    if example is None:
        function = getattr(Tensor, target) if isinstance(target, str) else target
        example = function(*fx.map_arg(args, value_of), **fx.map_arg(kwargs, value_of))
    node.meta.update(example_value=example, epifuse_pure=True)
    return node


def insert_items(before: fx.Node, call: fx.Node) -> list[fx.Node]:
    """A node for each of the call's results."""
    return [insert(before, operator.getitem, call, place) for place in range(len(value_of(call)))]


def replace(node: fx.Node, new: fx.Node) -> None:
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
