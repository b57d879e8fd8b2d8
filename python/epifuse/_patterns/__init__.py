"""The patterns that `fuse` and the compiler pass both find, in a graph of torch-level calls."""

from torch import fx

from epifuse._patterns.concatenations import write_into_concatenations
from epifuse._patterns.convolutions import rewrite_convolutions
from epifuse._patterns.editor import Editor
from epifuse._patterns.linears import join_chains, merge_linears, rewrite_epilogues
from epifuse._patterns.spelling import read


def remove_idle_dropout(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        dropout = read(node, "dropout")
        if dropout and (dropout["p"] == 0 or dropout["training"] is False):
            node.replace_all_uses_with(dropout["input"])
            graph.erase_node(node)


def rewrite(graph: fx.Graph, exact: bool, whole_graph: bool) -> Editor:
    """Rewrites in place. `whole_graph` is for a compiler's graph, in which every value has an example."""
    editor = Editor(graph, exact, whole_graph)
    remove_idle_dropout(graph)
    rewrite_convolutions(editor)
    rewrite_epilogues(editor)
    join_chains(editor)
    if whole_graph:
        write_into_concatenations(editor)
        merge_linears(editor)
    return editor
