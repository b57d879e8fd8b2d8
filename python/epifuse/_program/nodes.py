"""What inference and training share: which nodes a program can hold, and its call in their place."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, fx

from epifuse._patterns.editing import insert, insert_items
from epifuse._patterns.effects import leaving_modes_on_error
from epifuse._patterns.history import STAYS_IN_PYTHON
from epifuse._patterns.passes import Answers
from epifuse._patterns.spelling import example_of, has_inplace_flag, is_barrier, name_of, shares_memory
from epifuse._patterns.symbols import is_symbolic, value_of
from epifuse._program.builder import Builder
from epifuse._program.rules import SPLITS, VIEWS


def _gives_tensors(node: fx.Node) -> bool:
    value = value_of(node)
    if isinstance(value, Tensor):
        source = node.args[0] if node.target is operator.getitem else None
        return not isinstance(value_of(source), (tuple, list)) or fits(source)
    is_unpacked = all(user.target is operator.getitem and isinstance(user.args[1], int) for user in node.users)
    return (
        isinstance(value, (tuple, list))
        and bool(value)
        and is_unpacked
        and all(isinstance(each, Tensor) for each in value)
    )


def fits(node: Any) -> bool:
    """Whether a program can hold it, if only as a call that goes back to Python."""
    if node.op not in ("call_function", "call_method") or is_barrier(node) or has_inplace_flag(node):
        return False
    if node.meta.get(STAYS_IN_PYTHON):
        return False
    takes_item = node.target is operator.getitem
    return _gives_tensors(node) and all(
        takes_item or example_of(each) is not None or is_symbolic(each) for each in node.all_input_nodes
    )


def splits(node: fx.Node) -> bool:
    """Whether it is a split, or takes one of the parts."""
    return name_of(node) in SPLITS or (node.target is operator.getitem and name_of(node.args[0]) in SPLITS)


def is_view(node: fx.Node) -> bool:
    return splits(node) or (name_of(node) in VIEWS and shares_memory(node, node.args[0]))


ANSWERS: Answers = {  # to src/passes/cutting.hpp
    "fits": fits,
    "splits": splits,
    "is_view": is_view,
    "is_list": lambda node: isinstance(value_of(node), (tuple, list)),
}


def copier(graph: fx.Graph, made: dict[fx.Node, fx.Node]) -> Callable[[fx.Node], fx.Node]:
    def copy(node: fx.Node) -> fx.Node:
        if node not in made:
            made[node] = graph.node_copy(node, copy)
        return made[node]

    return copy


def function_for_nodes(
    nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], results: Sequence[fx.Node], root: object = None
) -> Callable[..., Sequence[Tensor]]:
    graph = fx.Graph()
    copy = copier(graph, {node: graph.placeholder(f"input_{place}") for place, node in enumerate(inputs)})
    for node in nodes:
        copy(node)
    graph.output([*map(copy, results)])
    return leaving_modes_on_error(graph, root)


class Runnable(Protocol):
    def run(self, *arguments: Any) -> Sequence[Tensor]: ...


def insert_call(program: Runnable, builder: Builder, before: fx.Node, results: Sequence[fx.Node]) -> list[fx.Node]:
    """Returns the call, and an item to take the place of each result."""

    def run_program(*arguments: Any) -> Sequence[Tensor]:
        return program.run(*arguments)

    call = insert(before, run_program, *builder.symbols.nodes, *builder.inputs, example=tuple(map(value_of, results)))
    call.meta["program"] = program
    items = insert_items(before, call)
    for item, node in zip(items, results, strict=True):
        item.meta = dict(node.meta)
    return [call, *items]
