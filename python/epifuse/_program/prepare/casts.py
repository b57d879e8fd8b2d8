"""What src/passes/casts.cpp asks of PyTorch, as it spells out autocast's casts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._ops.autocast import cast_weight, cast_weights
from epifuse._patterns.editing import insert, insert_items
from epifuse._patterns.history import STAYS_IN_PYTHON
from epifuse._patterns.passes import Answers, run_pass
from epifuse._patterns.spelling import has_inplace_flag, name_of
from epifuse._patterns.symbols import value_of
from epifuse._program.rules import RULES
from epifuse._torch import is_any_autocast_on

_MOST_HELD = 2**24  # elements of weights cast at once. Eager may hold only one layer's
_OFF_FOR = "epifuse_autocast_is_off_for"


def _cast_weights(before: fx.Node, weights: Sequence[fx.Node], name: str) -> list[fx.Node]:
    dtype = getattr(torch, name)
    examples = tuple(cast_weight(value_of(each), dtype) for each in weights)
    call = insert(before, cast_weights, dtype, list(weights), example=examples)
    call.meta[STAYS_IN_PYTHON] = True
    return [call, *insert_items(before, call)]


_ANSWERS: Answers = {
    "is_arithmetic": lambda node: (name_of(node) or node.target) in RULES and not has_inplace_flag(node),
    "note_autocast_off": lambda device, nodes: [each.meta.update({_OFF_FOR: device}) for each in nodes],
    "cast": lambda before, x, name: insert(before, "to", x, getattr(torch, name)),
    "cast_weights": _cast_weights,
}


def remove_idle_casts(graph: fx.Graph) -> None:
    run_pass("remove_idle_casts", graph, is_any_autocast_on(), answers={})


def spell_out_casts(graph: fx.Graph, trains: bool) -> None:
    run_pass("spell_out_casts", graph, trains, _MOST_HELD, answers=_ANSWERS)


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
