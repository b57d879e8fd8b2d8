"""What autograd's graph is like in eager, so that a node of ours can be made to pass for the nodes that it replaces."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, fx

from epifuse._patterns.effects import edited_by
from epifuse._patterns.spelling import is_barrier, memories_in, memory_of, name_of
from epifuse._torch import saved_by, tree_leaves

SHARES_TENSORS = "epifuse_shares_tensors"  # in the meta of a call that hands its tensors to other people's code
RESIDENT = "epifuse_resident"  # in that of a tensor that stays where it is from call to call, as a weight does
STAYS_IN_PYTHON = "epifuse_stays_in_python"  # in that of a call that would gain nothing inside a program
_SAVES, _ENDS = "epifuse_saves", "epifuse_ends"
# These read nothing of their later tensors but the shape, dtype or device.
TAKE_MODELS = ("view_as", "reshape_as", "expand_as", "type_as", "to")


def _tensors_of(node: fx.Node) -> list[Tensor]:
    return [each for each in tree_leaves(node.meta.get("example_value")) if isinstance(each, Tensor)]


def is_resident(node: fx.Node) -> bool:
    return node.op == "get_attr" or bool(node.meta.get(RESIDENT))


def needs_gradient(node: Any) -> bool:
    return isinstance(node, fx.Node) and any(each.requires_grad for each in _tensors_of(node))


def _last_step_of(example: Tensor) -> Any:
    try:
        return example.grad_fn
    except RuntimeError:  # a part of a split whose base has been edited since
        return None


def note_what_eager_saves(graph: fx.Graph) -> None:
    """From the history of Dynamo's examples. It must come before any rewrite."""
    seen = set()
    for node in graph.nodes:
        saved, open_ = [], [*map(_last_step_of, _tensors_of(node))]
        while open_:
            if (function := open_.pop()) is not None and function not in seen:
                seen.add(function)
                saved += [each for each in saved_by(function) if isinstance(each, Tensor)]
                open_ += [each for each, _ in function.next_functions]
        node.meta[_SAVES] = [] if node.op == "placeholder" else saved


def as_saving_like(new: fx.Node, old: fx.Node) -> fx.Node:
    new.meta[_SAVES] = old.meta.get(_SAVES, ())
    return new


def note_ends(graph: fx.Graph) -> None:
    """See `ends_of`."""
    for node in reversed(graph.nodes):
        ends: set[Any] = set()
        for user in node.users if needs_gradient(node) else ():
            if user.op == "output" or is_barrier(user) or user.meta.get(SHARES_TENSORS):
                ends.add(node)
            if name_of(user) not in TAKE_MODELS or user.args[0] is node:
                ends |= ends_of(user)
        node.meta[_ENDS] = frozenset(ends)


def ends_of(node: fx.Node) -> frozenset[fx.Node]:
    """The values that others get hold of, and from which a backward pass would come to this one.

    Only values with the same ends may come from one node. Else a pass would run, and free, what eager's leaves alone.
    """
    return node.meta.get(_ENDS, frozenset())


class Exposure:
    """Knows the memory that may be edited before backward: by the graph, or by whoever else can reach it."""

    def __init__(self, graph: fx.Graph) -> None:
        end = graph.output_node()
        self._until: dict[int, fx.Node] = {}
        for node in graph.nodes:
            edited = edited_by(node)
            if node.op in ("placeholder", "get_attr", "output") or edited is None or node.meta.get(SHARES_TENSORS):
                self._until |= dict.fromkeys(memories_in([node, *node.all_input_nodes]), end)
            for memory in memories_in(edited or ()):
                self._until[memory] = max(node, self._until.get(memory, node))

    def reaches(self, value: Any, after: fx.Node) -> bool:
        memory = memory_of(value)
        return memory in self._until and self._until[memory] >= after

    def endangers(self, value: Any, nodes: Iterable[fx.Node], after: fx.Node) -> bool:
        """Whether a node in place of `nodes` must not save this value: it may be edited, and eager would not mind."""
        saved = (each for node in nodes for each in node.meta.get(_SAVES, ()))
        return self.reaches(value, after) and memory_of(value) not in map(memory_of, saved)
