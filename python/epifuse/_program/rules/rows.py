"""Rules for norms and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._ops.routing import FLOATS
from epifuse._patterns.runtime import eps_for
from epifuse._patterns.spelling import surely
from epifuse._patterns.symbols import hint_of, value_of
from epifuse._program import orders
from epifuse._program.builder import Builder, Untranslatable, need
from epifuse._program.rules.table import Rule, axis_of, rank_of, rule_for

_LONGEST_ROW = 12000  # as in src/codegen/threads.cpp
_LONGEST_SOFTMAX = 9216  # eager's order for a longer row depends on its alignment
_LONGEST_ODD_ROW = 4096  # for which a team has enough threads, with no vectors


def suits_a_row(width: Any, multiple: int) -> bool:
    return isinstance(width, int) and 1 < width <= _LONGEST_ROW and width % multiple == 0


def _is_row(x: fx.Node, multiple: int) -> bool:
    example = value_of(x)
    return example.dtype in FLOATS and example.dim() > 0 and suits_a_row(example.shape[-1], multiple)


def is_dense(x: Tensor, order: Sequence[int]) -> bool:
    """Surely, with its axes in this order, outermost first."""
    steps = ((axis, math.prod(x.shape[inner] for inner in order[at + 1 :])) for at, axis in enumerate(order))
    return all(surely(x.shape[axis] == 1) or surely(x.stride(axis) == step) for axis, step in steps)


def _is_eagers(order: orders.Order, example: Tensor, shape: Sequence[Any]) -> bool:
    """On the input that was captured. A stage asks again for each other class of input."""
    if not example.is_cuda or torch.cuda.is_current_stream_capturing():
        return True
    try:
        return not orders.difference(order, [*map(hint_of, shape)], example)
    except (RuntimeError, ValueError):  # the stage's proof meets it too, and reports it
        return True


def add_in_eagers_order(
    b: Builder, candidates: list[orders.Order], terms: orders.Terms, inputs: list[int], *sizes: Any
) -> int:
    """With the first that is eager's. With none, PyTorch sums, and what lies round it is still fused."""
    x = value_of(terms.source)
    order = next((each for each in candidates if _is_eagers(each, x, terms.shape_of(x))), None)
    if order is None:
        raise Untranslatable
    step = b.add(order.name, inputs, [*order.sizes, *sizes], order.scalars)
    b.orders[step] = order, terms
    return step


def _add_sum(b: Builder, candidates: list[orders.Order], x: fx.Node, parameters: list[Any], *sizes: Any) -> int:
    return add_in_eagers_order(b, candidates, orders.Terms(x), [b.tensor(each) for each in (x, *parameters)], *sizes)


def _norm(b: Builder, name: str, x: fx.Node, parameters: list[Any], eps: Any, groups: int = 0) -> int:
    need(b.result.dtype in FLOATS and isinstance(eps, (int, float)))
    # Under autocast everything is widened, which changes no value.
    need(all(each is None or b.result.dtype in (value_of(each).dtype, torch.float32) for each in parameters))
    order = orders.Order(name, b.result.dtype, tuple(each is not None for each in parameters), (), (eps,), eps)
    if not groups:
        return _add_sum(b, [order], x, parameters)
    batch, channels, *pixels = b.result.shape
    candidates = orders.group_norm_orders(order._replace(sizes=(groups,)))
    return _add_sum(b, candidates, x, parameters, batch, channels // groups, math.prod(pixels))


@rule_for("layer_norm")
def _layer_norm(
    b: Builder, input: fx.Node, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> int:
    need(len(normalized_shape) == 1 and _is_row(input, 4) and (bias is None or weight is not None))
    return _norm(b, "layer_norm", input, [weight, bias], eps)


@rule_for("rms_norm")
def _rms_norm(b: Builder, input: fx.Node, normalized_shape: Any, weight: Any = None, eps: Any = None) -> int:
    need(len(normalized_shape) == 1 and _is_row(input, 4))
    need(weight is None or value_of(weight).dtype == value_of(input).dtype)
    need(rank_of(input) not in (4, 5) or hint_of(value_of(input).stride(1)) != 1)  # eager spells channels-last out
    return _norm(b, "rms_norm", input, [weight], eps_for(value_of(input), eps))


@rule_for("group_norm")
def _group_norm(
    b: Builder, input: fx.Node, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> int:
    need(rank_of(input) > 2 and isinstance(num_groups, int))
    return _norm(b, "group_norm", input, [weight, bias], eps, num_groups)


def safe_softmax(x: Tensor) -> Tensor:
    """As attention takes it: a row of -inf gives zeros."""
    return x.softmax(-1).masked_fill(x.isneginf().all(-1, keepdim=True), 0)


def _softmax(name: str, is_safe: bool = False) -> Rule:
    def rule(b: Builder, input: fx.Node, dim: Any = None, _stacklevel: Any = 3, dtype: Any = None) -> int:
        need(_is_row(input, 1) and value_of(input).shape[-1] <= _LONGEST_SOFTMAX)
        need(value_of(input).shape[-1] <= _LONGEST_ODD_ROW or _is_row(input, 4))
        need(is_safe or axis_of(dim, rank_of(input)) == rank_of(input) - 1)
        need(b.result.dtype in (value_of(input).dtype, torch.float32))
        return _add_sum(b, [orders.Order(name, b.result.dtype, sizes=(is_safe,))], input, [])

    return rule


for _name in orders.SOFTMAXES:
    rule_for(_name)(_softmax(_name))
rule_for(safe_softmax)(_softmax("softmax", is_safe=True))
