"""The rules by operator. A rule takes the builder and the call's arguments."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from epifuse._patterns.history import TAKE_MODELS
from epifuse._patterns.spelling import example_of, name_of
from epifuse._patterns.symbols import value_of
from epifuse._program.builder import COMPUTED, Builder, need
from epifuse._torch import tree_leaves

Rule = Callable[..., int]
RULES: dict[Any, Rule] = {}
SPLITS = ("chunk", "split", "split_with_sizes", "unbind")
VIEWS: set[Any] = {*SPLITS}  # whose result may share its input's memory
FRESH: set[Any] = set()


def rule_for(*names: Any, kind: set[Any] = FRESH) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        kind.update(names)
        return rule

    return register


view_for = functools.partial(rule_for, kind=VIEWS)


def has_tensor_for_size(node: fx.Node) -> bool:
    """The rules for these go by their result's shape, and would never read such a tensor."""
    name = name_of(node)
    if name == "getitem" and name_of(node.args[0]) in SPLITS:
        return has_tensor_for_size(node.args[0])  # type: ignore[arg-type]
    options = (
        node.args[1:2] if name in ("layer_norm", "rms_norm") else (node.args[1:], node.kwargs) if name in VIEWS else ()
    )
    return name not in TAKE_MODELS and any(example_of(each) is not None for each in tree_leaves(options))


def translate(b: Builder, node: fx.Node) -> int:
    """Raises Untranslatable, or TypeError for an argument that the rule does not know."""
    name, args = name_of(node) or node.target, node.args
    need(name in RULES and b.suits(b.result) and (name in VIEWS or b.result.dtype in (*COMPUTED, torch.bool)))
    need(not has_tensor_for_size(node))
    if name == "where" and node.op == "call_method":
        args = (*args[1::-1], *args[2:])
    if name == "div" and not isinstance(args[0], fx.Node):  # Python's operator takes a reciprocal first
        need(node.target is operator.truediv)
        return b.add("mul", [b.add("reciprocal", [b.tensor(args[1])]), b.constant(args[0])])
    return RULES[name](b, *args, **node.kwargs)


def axis_of(dim: Any, rank: int) -> int:
    need(isinstance(dim, int) and rank > 0)
    return dim % rank


def rank_of(x: fx.Node) -> int:
    return value_of(x).dim()
