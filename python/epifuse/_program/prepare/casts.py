"""Spells out autocast's casts, and takes away those, and the regions, that change nothing."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._ops.autocast import cast_weight, cast_weights
from epifuse._ops.convolution import depthwise
from epifuse._ops.mlp import run_mlp, run_mlp_between
from epifuse._ops.multi_linear import multi_linear
from epifuse._ops.routing import HALVES
from epifuse._patterns.history import STAYS_IN_PYTHON
from epifuse._patterns.spelling import example_of, has_inplace_flag, is_barrier, name_of, shares_memory
from epifuse._program.prepare.editing import insert, replace
from epifuse._program.rules import RULES
from epifuse._program.symbols import elements_of, value_of
from epifuse._torch import enter_autocast, exit_autocast, is_any_autocast_on

CASTS = ("to", "float", "half", "bfloat16", "type_as")
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_WITH_WEIGHTS = ("linear", *_CONVOLUTIONS, run_mlp, run_mlp_between, multi_linear, depthwise)
# The operands that autocast casts, other than weights.
CAST_OPERANDS: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys(("linear", *_CONVOLUTIONS, run_mlp, multi_linear, depthwise), (0,)),
    **dict.fromkeys(("matmul", "bmm"), (0, 1)),
    "scaled_dot_product_attention": (0, 1, 2),
    run_mlp_between: (2,),
}
_MOST_HELD = 2**24  # elements of weights cast at once. Eager may hold only one layer's
_OFF_FOR = "epifuse_autocast_is_off_for"


def remove_idle_autocast(graph: fx.Graph) -> None:
    entries = graph.find_nodes(op="call_function", target=enter_autocast)
    if not is_any_autocast_on() and all(node.args[2:3] == (False,) for node in entries):
        for node in (*graph.find_nodes(op="call_function", target=exit_autocast), *entries):
            graph.erase_node(node)


def remove_idle_cast(node: fx.Node) -> None:
    source: Any = node.args[0] if name_of(node) in CASTS and "memory_format" not in node.kwargs else None
    if shares_memory(node, source) and value_of(node).dtype == value_of(source).dtype:
        replace(node, source)


def dissolve_region(entry: fx.Node) -> None:
    """One that turns autocast off for mere arithmetic would split a chain. Its nodes remember it for `restore_mode`."""
    if entry.target is not enter_autocast or entry.args[2:3] != (False,):
        return
    inside, node = [], entry.next
    while (name_of(node) or node.target) in RULES and not (is_barrier(node) or has_inplace_flag(node)):
        inside.append(node)
        node = node.next
    if list(entry.users) == [node]:
        for each in inside:
            each.meta[_OFF_FOR] = entry.args[0]
        entry.graph.erase_node(node)
        entry.graph.erase_node(entry)


def is_outside_autocast(node: fx.Node) -> bool:
    return _OFF_FOR in node.meta


def restore_mode(node: fx.Node) -> None:
    """For a node that PyTorch is to run after all."""
    if not is_outside_autocast(node):
        return
    device, function = (
        node.meta.pop(_OFF_FOR),
        getattr(Tensor, node.target) if isinstance(node.target, str) else node.target,
    )

    def without_autocast(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, enabled=False):
            return function(*args, **kwargs)

    node.op, node.target, node.meta["epifuse_pure"] = "call_function", without_autocast, True


def _dtype_of(node: fx.Node) -> Any:
    result = value_of(node)
    return getattr(result[0] if isinstance(result, tuple) and result else result, "dtype", None)


def cast_operands(graph: fx.Graph) -> None:
    casts: dict[tuple[fx.Node, Any], fx.Node] = {}
    for node in list(graph.nodes):
        if is_barrier(node):
            casts.clear()
        dtype = _dtype_of(node)
        for place in CAST_OPERANDS.get(name_of(node) or node.target, ()):
            x: Any = node.args[place] if place < len(node.args) else None
            example = example_of(x)
            is_weight = example is not None and example.requires_grad and example.is_leaf
            if example is not None and example.is_floating_point() and example.dtype != dtype and not is_weight:
                if (x, dtype) not in casts:
                    casts[x, dtype] = insert(node, "to", x, dtype)
                node.update_arg(place, casts[x, dtype])


def cast_all_weights(graph: fx.Graph) -> None:
    """In a few calls, where autocast would make a launch for each. Each comes as early as it may."""
    readers: dict[tuple[fx.Node, Any], dict[fx.Node, list[fx.Node]]] = {}
    start, held = next(node for node in graph.nodes if node.op != "placeholder"), 0
    for node in graph.nodes:
        if is_barrier(node):
            start, held = node.next, 0
        if (name_of(node) or node.target) in _WITH_WEIGHTS and _dtype_of(node) in HALVES:
            given = [each for each in node.all_input_nodes if each.op == "placeholder"]
            weights = [each for each in given if getattr(value_of(each), "dtype", None) == torch.float32]
            elements = sum(map(elements_of, weights))
            start, held = (node, elements) if held and held + elements > _MOST_HELD else (start, held + elements)
            for each in weights:
                readers.setdefault((start, _dtype_of(node)), {}).setdefault(each, []).append(node)
    for (start, dtype), users in readers.items():
        examples = tuple(cast_weight(value_of(weight), dtype) for weight in users)
        casts = insert(start, cast_weights, dtype, list(users), example=examples)
        casts.meta[STAYS_IN_PYTHON] = True
        for place, weight in enumerate(users):
            cast = insert(start, operator.getitem, casts, place)
            for user in users[weight]:
                user.replace_input_with(weight, cast)
