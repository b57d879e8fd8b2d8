"""Readies Dynamo's graph for the one matcher, which finds what the prebuilt kernels compute."""

import torch
from torch import fx

from epifuse import _native
from epifuse._patterns.functions import open_functions
from epifuse._patterns.history import note_what_eager_saves
from epifuse._patterns.matching import Backend, Findings, match
from epifuse._patterns.spelling import changes_metadata, name_of, read
from epifuse._patterns.swiglu import rewrite_rescaled_swiglus


def _remove_idle_steps(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        dropout = read(node, "dropout")
        if dropout and (dropout["p"] == 0 or dropout["training"] is False):
            node.replace_all_uses_with(dropout["input"])
            graph.erase_node(node)
        elif name_of(node) == "_log_api_usage_once":
            graph.erase_node(node)
        elif node.target is torch.cuda.get_device_capability and not any(
            each.users or each.op == "output" for each in node.users
        ):
            for each in (*node.users, node):  # Dynamo has taken its answer as a constant
                graph.erase_node(each)


def _rewrite_checkpointed(graph: fx.Graph, exact: bool, backend: Backend, found: Findings) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
        body = getattr(graph.owning_module, node.args[0].target)
        inner = rewrite(body.graph, exact, backend if backend is Backend.INDUCTOR else Backend.NONE)
        body.recompile()
        found.rewrites += inner.rewrites
        found.misses += inner.misses


def rewrite(graph: fx.Graph, exact: bool, backend: Backend) -> Findings:
    """Rewrites in place."""
    found = Findings()
    if _native.library and not changes_metadata(graph):
        note_what_eager_saves(graph)
        _rewrite_checkpointed(graph, exact, backend, found)
        _remove_idle_steps(graph)
        open_functions(graph)
        rewrite_rescaled_swiglus(graph, exact, found)
        match(graph, exact, backend, found)
    return found
