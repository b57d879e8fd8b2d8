"""Which inputs give the same bits wherever they lie. A sampler's `timesteps[i]` lies elsewhere at each step."""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import fx

from epifuse._patterns.runtime import embedded
from epifuse._patterns.spelling import example_of, name_of, shares_memory
from epifuse._program.nodes import splits
from epifuse._program.orders import SUMS
from epifuse._program.rules import RULES

BLOCK = "epifuse_block"  # in the meta of a node that runs a block's own graph
_OTHERS = ("outer", embedded)  # that add nothing up


class Block(NamedTuple):
    calls_cudnn: bool
    aligned: Collection[Any]  # those of its arguments whose alignment matters


def _minds(user: fx.Node, operand: fx.Node) -> bool:
    if BLOCK in user.meta:
        return operand in user.meta[BLOCK].aligned
    name = name_of(user) or user.target
    if user.op == "output" or name == "size":
        return False
    if name in SUMS or not (name in RULES or name in _OTHERS) or splits(user):
        return True
    return shares_memory(user, operand) and minds_alignment(user)


def minds_alignment(node: fx.Node) -> bool:
    """A product's or a sum's kernel, and so its order, is chosen by its operands' alignment."""
    return example_of(node) is None or any(_minds(user, node) for user in node.users)
