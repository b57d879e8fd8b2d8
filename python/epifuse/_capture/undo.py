"""Lets a graph that edits what it was given start again: it keeps a copy before the first edit of each such tensor."""

import torch
from torch import Tensor, fx

from epifuse._capture.children import running
from epifuse._patterns.effects import edited_by
from epifuse._patterns.spelling import changes_metadata, example_of, memories_in, memory_of
from epifuse._torch import OpOverloadPacket


def keep(x: Tensor) -> None:
    """The node."""
    running.run.kept.append((x, x.clone()))


def make_undoable(graph: fx.Graph) -> bool:
    """Whether it could. Autograd would remember an edit even once it is undone."""
    if torch.is_grad_enabled() or changes_metadata(graph) or graph.find_nodes(op="get_attr"):
        return False
    given = [each for each in graph.find_nodes(op="placeholder") if example_of(each) is not None]
    first_edits: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        # Another library's operator may edit more than its schema says, but no more than it is given.
        edited = node.all_input_nodes if isinstance(node.target, OpOverloadPacket) else edited_by(node)
        if edited is None or node.kwargs.get("generator") is not None:
            return False
        memories = set(memories_in(edited))
        first_edits = {each: node for each in given if memory_of(each) in memories} | first_edits
    for tensor, edit in first_edits.items():
        with graph.inserting_before(edit):
            graph.call_function(keep, (tensor,))
    return True
