"""What a graph does beside giving its results: edits, changes of mode and random draws."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._patterns.spelling import (
    EDITING_OPERATORS,
    applies_function,
    argument_of,
    example_of,
    function_of,
    has_inplace_flag,
    is_barrier,
    memories_in,
    name_of,
)
from epifuse._torch import OpOverload, tree_leaves, version_of

_RANDOM = ("rand", "dropout", "bernoulli", "normal", "uniform", "nomial", "poisson", "gumbel", "rrelu", "attention")
_RANDOM_IN_PLACE = ("exponential_", "geometric_", "cauchy_")
_EDIT_THEIR_STATE = ("batch_norm", "instance_norm", "embedding", "embedding_bag")
_REACH_FURTHER = ("backward", "register_hook", "retain_grad")


def _nodes_in(arguments: Any) -> list[fx.Node]:
    return [each for each in tree_leaves(arguments) if isinstance(each, fx.Node)]


def changes_mode(node: fx.Node) -> bool:
    """As entering `no_grad` or leaving autocast does."""
    has_no_tensor = not any(isinstance(each, Tensor) for each in tree_leaves(node.meta.get("example_value")))
    return (
        node.op == "call_function"
        and has_no_tensor
        and is_barrier(node)
        and all(map(changes_mode, node.all_input_nodes))
    )


def edited_by(node: fx.Node) -> list[fx.Node] | None:
    """The tensors that it may edit, or None if it may do anything."""
    if not (is_barrier(node) or has_inplace_flag(node)) or changes_mode(node):
        return []
    if applies_function(node):  # which has been run on the examples
        return [each for each in node.all_input_nodes if (x := example_of(each)) is not None and version_of(x)]
    name = name_of(node)
    if name is None or name in _REACH_FURTHER:
        is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
        return node.all_input_nodes if is_aten else None
    if "out" in node.kwargs:
        return _nodes_in(node.kwargs["out"])
    if name in _EDIT_THEIR_STATE:
        return node.all_input_nodes[1:]
    edits_its_first = name.endswith("_") or name in EDITING_OPERATORS or has_inplace_flag(node)
    return _nodes_in(node.args[:1]) if edits_its_first and node.args else node.all_input_nodes


def draws_at_random(node: fx.Node) -> bool:
    if applies_function(node):
        return True
    name = name_of(node) or (node.target.name() if isinstance(node.target, OpOverload) else "")
    if name == "scaled_dot_product_attention":
        return argument_of(node, 4, "dropout_p") not in (None, 0)
    if name == "dropout" and (argument_of(node, 1, "p") == 0 or argument_of(node, 2, "training") is False):
        return False
    return name in _RANDOM_IN_PLACE or (any(part in name for part in _RANDOM) and name != "normalize")


def devices_drawn_on(graph: fx.Graph) -> set[torch.device]:
    examples = (tree_leaves(node.meta.get("example_value")) for node in graph.nodes if draws_at_random(node))
    return {each.device for leaves in examples for each in leaves if isinstance(each, Tensor)}


def can_start_again(graph: fx.Graph) -> bool:
    """Whether a run that stops halfway has changed nothing but modes and PyTorch's own generators."""
    given = set(memories_in(node for node in graph.nodes if node.op in ("placeholder", "get_attr")))
    for node in graph.nodes:
        edited = edited_by(node)
        if edited is None or not given.isdisjoint(memories_in(edited)) or node.kwargs.get("generator") is not None:
            return False
    return True


def leaving_modes_on_error(graph: fx.Graph, root: object) -> Callable[..., Any]:
    """The graph as a function. If that fails, it still makes the changes of mode that were to come, as `with` would."""
    changes = list(filter(changes_mode, graph.nodes))
    if not changes:
        return function_of(graph, root)
    with graph.inserting_before(None):
        log = graph.placeholder("modes_changed")
    notes = []
    for node in changes:
        with graph.inserting_after(node):
            notes.append(graph.call_method("append", (log, node)))
    function = function_of(graph, root)
    for node in (*notes, log):
        graph.erase_node(node)
    return functools.partial(_run_or_unwind, function, changes)


def _run_or_unwind(function: Callable[..., Any], changes: list[Any], *inputs: Any) -> Any:
    made: list[Any] = []
    try:
        return function(made, *inputs)
    except BaseException:
        results = dict(zip(changes, made, strict=False))
        for node in changes[len(made) :]:
            with contextlib.suppress(Exception):  # it may be the very one that failed
                args, kwargs = fx.map_arg((node.args, node.kwargs), results.__getitem__)
                results[node] = node.target(*args, **kwargs)
        raise
