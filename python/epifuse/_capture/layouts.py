"""A block may ask a result for its strides. The trace answers from an example, so each run checks the real one."""

from typing import Any

from torch import Tensor

from epifuse._capture.children import Surprise
from epifuse._capture.flag import Uncapturable
from epifuse._patterns.editing import insert
from epifuse._patterns.spelling import shares_memory
from epifuse._patterns.symbols import hint_of, value_of

QUESTIONS = ("stride", "is_contiguous", "dim_order")


def _expect_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    if not x.permute(order).is_contiguous():
        raise Surprise("it asks for the strides of a result, and they are not what the trace took them to be")
    return x


def check_layout(node: Any) -> bool:
    """Puts a check after the tensor that this is a view of. Returns False for an input, which has a guard."""
    while node.args and shares_memory(node, node.args[0]):
        node = node.args[0]
    if node.op == "placeholder":
        return False
    x = value_of(node)
    order, step = sorted(range(x.dim()), key=lambda axis: -hint_of(x.stride(axis))), 1
    for axis in reversed(order):
        if hint_of(x.shape[axis]) != 1 and hint_of(x.stride(axis)) != step:
            raise Uncapturable("it asks for the strides of a result that has gaps")
        step *= hint_of(x.shape[axis])
    insert(node.next, _expect_order, node, tuple(order), example=x)
    return True
