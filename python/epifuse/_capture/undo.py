"""Lets a graph that edits what it was given start again: it keeps a copy before the first edit of each such tensor."""

import torch
from torch import Tensor, fx

from epifuse._capture.children import running
from epifuse._patterns.effects import edited_by
from epifuse._patterns.history import RESIDENT
from epifuse._patterns.spelling import changes_metadata, example_of, memories_in, memory_of, shares_memory
from epifuse._torch import OpOverloadPacket, schema_of


def keep(x: Tensor) -> None:
    """The node."""
    x = x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]  # none can write to an expanded tensor
    running.run.kept.append((x, x.clone()))


def _may_be_edited_by(node: fx.Node) -> list[fx.Node] | None:
    """Another library's operator may edit more than its schema says, but hardly a weight, which is dear to copy."""
    if not isinstance(packet := node.target, OpOverloadPacket):
        return edited_by(node)
    is_mutable = any(schema_of(getattr(packet, name)).is_mutable for name in packet.overloads())
    return [each for each in node.all_input_nodes if is_mutable or not _is_of_a_weight(each)]


def _is_of_a_weight(node: fx.Node) -> bool:
    return any(
        each.meta.get(RESIDENT) and shares_memory(node, each) for each in node.graph.find_nodes(op="placeholder")
    )


def make_undoable(graph: fx.Graph) -> bool:
    """Whether it could. Autograd would remember an edit even once it is undone."""
    if torch.is_grad_enabled() or changes_metadata(graph) or graph.find_nodes(op="get_attr"):
        return False
    given = [each for each in graph.find_nodes(op="placeholder") if example_of(each) is not None]
    first_edits: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if (edited := _may_be_edited_by(node)) is None or node.kwargs.get("generator") is not None:
            return False
        memories = set(memories_in(edited))
        first_edits = {each: node for each in given if memory_of(each) in memories} | first_edits
    for tensor, edit in first_edits.items():
        with graph.inserting_before(edit):
            graph.call_function(keep, (tensor,))
    return True
