"""The rules by operator. A rule takes the builder and the call's arguments."""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from epifuse._patterns.history import TAKE_MODELS
from epifuse._patterns.spelling import example_of, name_of
from epifuse._patterns.symbols import value_of
from epifuse._program.builder import WHOLE, WRITABLE, Builder, need
from epifuse._torch import tree_leaves

Rule = Callable[..., int]
RULES: dict[Any, Rule] = {}
WHOLE_RULES: dict[Any, Rule] = {}  # for results that are integers
SPLITS = ("chunk", "split", "split_with_sizes", "unbind")
VIEWS: set[Any] = {*SPLITS}  # whose result may share its input's memory
FRESH: set[Any] = set()
_FACTORIES = ("arange", "zeros", "ones", "full")
_GO_BY_SHAPE = (*_FACTORIES, "new_zeros", "new_ones", "new_full", "repeat", "repeat_interleave", "roll")
CONVOLUTION_RULES: dict[Any, Rule] = {}  # apart, since the readers of `RULES` take those for mere arithmetic
INDEXING = "getitem, by a tensor"


def rule_for(*names: Any, kind: set[Any] = FRESH, tables: Sequence[Any] = (RULES,)) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for table in tables:
            table.update(dict.fromkeys(names, rule))
        kind.update(names)
        return rule

    return register


whole_rule_for = functools.partial(rule_for, tables=[WHOLE_RULES])
move_for = functools.partial(rule_for, tables=[RULES, WHOLE_RULES])  # which is the same for any dtype
view_for = functools.partial(move_for, kind=VIEWS)


def has_tensor_for_size(node: fx.Node) -> bool:
    """The rules for these go by their result's shape, and would never read such a tensor."""
    name = name_of(node)
    if name == "getitem" and name_of(node.args[0]) in SPLITS:
        return has_tensor_for_size(node.args[0])  # type: ignore[arg-type]
    options: Any = node.args[1:2] if name in ("layer_norm", "rms_norm") else ()
    if name in VIEWS or name in _GO_BY_SHAPE:
        options = node.args[name not in _FACTORIES :], node.kwargs
    return name not in TAKE_MODELS and any(example_of(each) is not None for each in tree_leaves(options))


def is_indexing(node: fx.Node) -> bool:
    """By tensors that have axes, so that its result is new."""
    indices = [example_of(each) for each in tree_leaves(node.args[1:])] if name_of(node) == "getitem" else []
    return any(each is not None and each.dim() for each in indices)


def translate(b: Builder, node: fx.Node) -> int:
    """Raises Untranslatable, or TypeError for an argument that the rule does not know."""
    name, args = name_of(node) or node.target, node.args
    need(b.suits(b.result) and (name in VIEWS or b.result.dtype in WRITABLE))
    rules = CONVOLUTION_RULES if name in CONVOLUTION_RULES else WHOLE_RULES if b.result.dtype in WHOLE else RULES
    if is_indexing(node):
        return rules[INDEXING](b, *args)
    need(name in rules and not has_tensor_for_size(node))
    if name == "where" and node.op == "call_method":
        args = (*args[1::-1], *args[2:])
    if name == "div" and not isinstance(args[0], fx.Node):  # Python's operator takes a reciprocal first
        need(node.target is operator.truediv)
        return b.add("mul", [b.add("reciprocal", [b.tensor(args[1])]), b.constant(args[0])])
    return rules[name](b, *args, **node.kwargs)


class Derivation(enum.IntEnum):
    """As in src/ir/program.hpp."""

    CONTIGUOUS, POOLING, UPSAMPLING, SUM, MEAN = range(5)


def as_one_operator(b: Builder, result: int, derivation: Derivation, *operands: Any, overlaps: bool = False) -> int:
    """So that the operands' gradients have eager's strides, whatever steps have led to the result."""
    if not b.result.requires_grad:
        return result
    return b.add("composite", [result, *(b.tensor(x) for x in operands if x is not None)], [int(derivation), overlaps])


def axis_of(dim: Any, rank: int) -> int:
    need(isinstance(dim, int) and rank > 0)
    return dim % rank


def rank_of(x: fx.Node) -> int:
    return value_of(x).dim()
