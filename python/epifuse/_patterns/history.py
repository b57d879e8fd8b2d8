"""What eager's autograd holds of a graph, and what others do. src/passes/history.hpp draws the conclusions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from epifuse._torch import saved_by, tree_leaves

SHARES_TENSORS = "epifuse_shares_tensors"  # in the meta of a call that hands its tensors to other people's code
RESIDENT = "epifuse_resident"  # in that of a tensor that stays where it is from call to call, as a weight does
STAYS_IN_PYTHON = "epifuse_stays_in_python"  # in that of a call that would gain nothing inside a program
_SAVES = "epifuse_saves"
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
    new.meta[_SAVES] = saved_in_eager(old)
    return new


def saved_in_eager(node: fx.Node) -> Sequence[Tensor]:
    return node.meta.get(_SAVES, ())
