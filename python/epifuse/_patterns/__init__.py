"""The one matcher: it finds, in Dynamo's graph, what the prebuilt kernels compute."""

import torch
from torch import fx

from epifuse._patterns.concatenations import write_into_concatenations
from epifuse._patterns.convolutions import rewrite_convolutions, save_no_convolutions
from epifuse._patterns.editor import Backend, Editor
from epifuse._patterns.embeddings import rewrite_embeddings
from epifuse._patterns.functions import open_functions
from epifuse._patterns.history import note_ends, note_what_eager_saves
from epifuse._patterns.linears import join_layers, merge_linears, rewrite_epilogues
from epifuse._patterns.losses import rewrite_cross_entropies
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


def _rewrite_checkpointed(editor: Editor) -> None:
    backend = Backend.INDUCTOR if editor.backend is Backend.INDUCTOR else Backend.NONE
    for node in editor.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
        body = getattr(editor.graph.owning_module, node.args[0].target)
        inner = rewrite(body.graph, editor.exact, backend)
        body.recompile()
        editor.rewrites |= inner.rewrites
        editor.misses += inner.misses


def rewrite(graph: fx.Graph, exact: bool, backend: Backend) -> Editor:
    """Rewrites in place."""
    editor = Editor(graph, exact, backend)
    if changes_metadata(graph):
        return editor
    note_what_eager_saves(graph)
    _rewrite_checkpointed(editor)
    _remove_idle_steps(graph)
    open_functions(editor)
    rewrite_rescaled_swiglus(editor)
    note_ends(graph)
    rewrite_embeddings(editor)
    rewrite_convolutions(editor)
    rewrite_epilogues(editor)
    join_layers(editor)
    write_into_concatenations(editor)
    merge_linears(editor)
    if backend is not Backend.INDUCTOR:
        save_no_convolutions(editor)
        rewrite_cross_entropies(editor)
    return editor
