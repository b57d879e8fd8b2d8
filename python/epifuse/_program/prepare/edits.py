"""Turns an edit in place, of a tensor that nothing else sees, into a copy."""

import operator
from typing import Any

import torch.nn.functional as F
from torch import fx

from epifuse._ops.convolution import depthwise
from epifuse._ops.mlp import run_mlp, run_mlp_between
from epifuse._ops.multi_linear import multi_linear
from epifuse._patterns.editing import insert, replace
from epifuse._patterns.history import needs_gradient
from epifuse._patterns.spelling import (
    example_of,
    has_inplace_flag,
    is_barrier,
    name_of,
)
from epifuse._patterns.symbols import value_of
from epifuse._program.rules import FRESH, VIEWS, assigned, is_indexing, restrided

# Autocast leaves these alone, as it does everything that edits in place.
_EDITS = {
    **{f"i{name}": getattr(operator, name) for name in ("add", "sub", "mul", "truediv")},
    **{
        f"{name}_": name
        for name in ("add", "sub", "mul", "div", "addcmul", "neg", "relu", "sigmoid", "tanh", "clamp", "masked_fill")
    },
}
_FLAGGED = (F.relu, F.silu, F.leaky_relu, F.hardswish, F.hardsigmoid, F.mish, F.elu, F.hardtanh, F.relu6)
_PRODUCTS = (
    *("linear", "conv1d", "conv2d", "conv3d", "matmul", "bmm", "scaled_dot_product_attention"),
    *(run_mlp, run_mlp_between, multi_linear, depthwise),
)


def _is_fresh(node: Any) -> bool:
    """Whether its result surely shares no memory."""
    if not isinstance(node, fx.Node):
        return False
    name, result, source = name_of(node), example_of(node), example_of(node.args[0] if node.args else None)
    if name in ("to", "float", "half", "bfloat16", "int", "long", "type_as"):
        return result is not None and source is not None and result.dtype != source.dtype
    if name == "getitem" and name_of(node.args[0]) in ("sort", "topk"):
        items = [each.args[1] if name_of(each) == "getitem" else None for each in node.all_input_nodes[0].users]
        return None not in items and len({*items}) == len(items) and all(each in (0, 1) for each in items)
    is_known = is_indexing(node) or (name or node.target) in (*FRESH, *_PRODUCTS)
    return is_known and not is_barrier(node) and not has_inplace_flag(node)


def _is_done_with(value: fx.Node, by: fx.Node) -> bool:
    """Whether nothing after `by` can see this value's memory through one of its earlier readers."""

    def is_done(user: fx.Node) -> bool:
        return _is_fresh(user) or (
            name_of(user) in VIEWS and all(each <= by for each in user.users) and _is_done_with(user, by)
        )

    return all(is_done(user) for user in value.users if user < by)


def _had_history(target: Any) -> bool:
    """Its example shows only how it ended."""
    return not str(name_of(target)).endswith("_like") and any(map(needs_gradient, target.all_input_nodes))


def _as_copy(node: fx.Node) -> fx.Node | None:
    """What the edited tensor would hold, as a new tensor."""
    name, (target, *rest) = name_of(node), node.args
    if node.target is operator.setitem:
        return insert(node, assigned, *node.args, example=value_of(target))
    if name == "copy_" and _had_history(target):
        return None  # what it overwrites still gets a gradient, of zeros
    if name == "copy_" and example_of(rest[0]) is not None and value_of(rest[0]).device == value_of(target).device:
        result: Any = rest[0]
    elif name in _EDITS:
        result = insert(node, _EDITS[name], *node.args, **node.kwargs)
    elif node.target in _FLAGGED and has_inplace_flag(node):
        options = {key: value for key, value in node.kwargs.items() if key != "inplace"}
        result = insert(node, node.target, *(each for each in node.args if each is not True), **options)
    else:
        return None
    return insert(node, restrided, result, target, example=value_of(target))


def copy_instead_of_editing(node: fx.Node) -> None:
    target: Any = node.args[0] if node.args else None
    if not (is_barrier(node) or has_inplace_flag(node)) or not _is_fresh(target) or not _is_done_with(target, node):
        return
    new = _as_copy(node)
    if new is not None:
        target.replace_all_uses_with(new, delete_user_cb=lambda user: user > node)
        replace(node, new)
