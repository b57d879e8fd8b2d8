"""Sizes that change between calls. Each becomes a function of the graph's own symbols, and so waits for no tensor."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from epifuse import _torch

LARGE = 2**18  # elements, which keep a GPU busy
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def value_of(argument: Any) -> Any:
    """A node's example, or the constant itself."""
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def tensors_in(graph: fx.Graph) -> list[torch.Tensor]:
    """The examples of all its nodes."""
    examples = _torch.tree_leaves([value_of(node) for node in graph.nodes])
    return [each for each in examples if isinstance(each, torch.Tensor)]


def elements_of(node: fx.Node) -> int:
    """In the call that was captured."""
    example = value_of(node)
    return hint_of(example.numel()) if isinstance(example, torch.Tensor) else 0


def hint_of(size: Any) -> int:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def is_symbolic(node: fx.Node) -> bool:
    return isinstance(value_of(node), _SYMBOLIC)


def expression_of(size: Any) -> Any:
    """A plain number where it is one."""
    if not isinstance(size, _SYMBOLIC):
        return size
    expression = size.node.expr
    return expression if expression.free_symbols else size.node.pytype(expression)


def function_for(symbols: Sequence[Any], expressions: Sequence[Any]) -> Callable[..., list[Any]]:
    results = ", ".join(map(_torch.PythonPrinter().doprint, expressions))
    return eval(f"lambda {', '.join(map(str, symbols))}: [{results}]", {"math": math, "torch": torch})


def _put_in(user: fx.Node, old: fx.Node, new: Any) -> None:
    """`replace_input_with`, for what need not be a node."""
    user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda each: new if each is old else each)


class Symbols:
    def __init__(self, graph: fx.Graph) -> None:
        given = [node for node in graph.find_nodes(op="placeholder") if isinstance(value_of(node), torch.SymInt)]
        by_symbol = {value_of(node).node.expr: node for node in given if value_of(node).node.expr.is_Symbol}
        self.graph, self.symbols, self.nodes = graph, list(by_symbol), list(by_symbol.values())

    def cover(self) -> bool:
        """Whether every size in the graph follows from its symbols."""
        values = _torch.tree_leaves([value_of(node) for node in self.graph.nodes])
        sizes = [size for each in values for size in (each.shape if isinstance(each, torch.Tensor) else [each])]
        return all(size.node.expr.free_symbols <= {*self.symbols} for size in sizes if isinstance(size, _SYMBOLIC))

    def function(self, expressions: Sequence[Any]) -> Callable[..., list[Any]]:
        """From the symbols' values to these."""
        return function_for(self.symbols, expressions)

    def call(self, graph: fx.Graph, size: Any, values: Sequence[fx.Node]) -> Any:
        """A node of `graph` that works this size out from the symbols' values, or a plain number."""
        expression = expression_of(size)
        if isinstance(expression, (int, float)):
            return expression
        if expression in self.symbols:
            return values[self.symbols.index(expression)]
        evaluate = self.function([expression])

        def size_from(*symbols: int) -> Any:
            return evaluate(*symbols)[0]

        node = graph.call_function(size_from, tuple(values))
        node.meta.update(example_value=size, epifuse_pure=True)
        return node

    def untie(self) -> None:
        """Puts such a call, at the top of the graph, in place of every node that gives a size or a shape."""
        top = next(node for node in self.graph.nodes if node.op != "placeholder")
        for node in reversed(list(self.graph.nodes)):
            value = value_of(node)
            if node.op == "placeholder" or not isinstance(value, (*_SYMBOLIC, torch.Size)):
                continue
            with self.graph.inserting_before(top):
                sizes = (
                    [
                        self.call(self.graph, each, self.nodes)
                        for each in (value if isinstance(value, torch.Size) else [value])
                    ]
                    if node.users
                    else []
                )
            for user in list(node.users):
                new = tuple(sizes) if isinstance(value, torch.Size) else sizes[0]
                _put_in(user, node, new)
            top = top.next if node is top else top
            self.graph.erase_node(node)
