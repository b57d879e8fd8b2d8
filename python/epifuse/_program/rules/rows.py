"""Rules for norms and sums."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._ops.routing import FLOATS
from epifuse._patterns.spelling import surely
from epifuse._patterns.symbols import hint_of, value_of
from epifuse._program import orders
from epifuse._program.builder import Builder, Untranslatable, need
from epifuse._program.rules.table import Rule, axis_of, rank_of, rule_for

_LONGEST_ROW = 12000  # as in src/codegen/threads.cpp
_LONGEST_SOFTMAX = 2048  # eager sums a longer row with many warps
_MOST_TERMS = 15  # of a sum that eager surely gives to one thread


def _is_row(x: fx.Node, multiple: int) -> bool:
    example = value_of(x)
    width = example.shape[-1] if example.dim() else 0
    return example.dtype in FLOATS and isinstance(width, int) and 1 < width <= _LONGEST_ROW and width % multiple == 0


def is_dense(x: Tensor, order: Sequence[int]) -> bool:
    """Surely, with its axes in this order, outermost first."""
    steps = ((axis, math.prod(x.shape[inner] for inner in order[at + 1 :])) for at, axis in enumerate(order))
    return all(surely(x.shape[axis] == 1) or surely(x.stride(axis) == step) for axis, step in steps)


def _is_eagers(order: orders.Order, x: fx.Node) -> bool:
    """On the input that was captured. A stage asks again for each other class of input."""
    example = value_of(x)
    if not example.is_cuda or torch.cuda.is_current_stream_capturing():
        return True
    try:
        return not orders.difference(order, [*map(hint_of, example.shape)], example)
    except (RuntimeError, ValueError):  # the stage's proof meets it too, and reports it
        return True


def _add_sum(b: Builder, candidates: list[orders.Order], x: fx.Node, parameters: list[Any], *sizes: Any) -> int:
    """With the first order that is eager's. With none, PyTorch sums, and what lies round it is still fused."""
    inputs = [b.tensor(each) for each in (x, *parameters)]
    order = next((each for each in candidates if _is_eagers(each, x)), None)
    if order is None:
        raise Untranslatable
    step = b.add(order.name, inputs, [*order.sizes, *sizes], order.scalars)
    b.orders[step] = order
    return step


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
    return _norm(b, "rms_norm", input, [weight], torch.finfo(torch.float32).eps if eps is None else eps)


@rule_for("group_norm")
def _group_norm(
    b: Builder, input: fx.Node, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> int:
    need(rank_of(input) > 2 and isinstance(num_groups, int))
    return _norm(b, "group_norm", input, [weight, bias], eps, num_groups)


def _short_sum(b: Builder, input: fx.Node, axis: int) -> int:
    """Over an axis that is not the innermost, such as that of experts. Eager's thread deals its terms to four sums."""
    x = value_of(input)
    count, outer, inner = x.shape[axis], math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    need(x.dtype in FLOATS and isinstance(count, int) and 1 < count <= _MOST_TERMS and not b.result.requires_grad)
    need(surely(inner > 1) and is_dense(x, range(x.dim())))
    flat = b.add("reshape", [b.tensor(input)], [outer * count * inner], [True], x.dtype)  # which checks that
    whole = b.add("reshape", [flat], [outer, count, inner], dtype=x.dtype)
    terms = [b.add("select", [whole], [1, place], dtype=x.dtype) for place in range(count)]

    def total(parts: Sequence[int]) -> int:
        return functools.reduce(lambda a, c: b.add("add", [a, c], dtype=torch.float32), parts)

    wide = total([total([b.constant(0.0), *terms[first::4]]) for first in range(min(count, 4))])
    return b.add("reshape", [b.add("copy", [wide] * 2)], b.result.shape)


def _reduction(name: str) -> Rule:
    def rule(b: Builder, input: fx.Node, dim: Any, keepdim: bool = False) -> int:
        dims = dim if isinstance(dim, (tuple, list)) else [dim]
        if name == "sum" and len(dims) == 1 and (axis := axis_of(dims[0], rank_of(input))) < rank_of(input) - 1:
            return _short_sum(b, input, axis)
        need(_is_row(input, 1) and [axis_of(each, rank_of(input)) for each in dims] == [rank_of(input) - 1])
        need(value_of(input).shape[-1] < 128 or _is_row(input, 16 // value_of(input).element_size()))
        rows = _add_sum(b, [orders.Order(name, b.result.dtype)], input, [])
        return rows if keepdim else b.add("reshape", [rows], b.result.shape)

    return rule


rule_for("mean")(_reduction("mean"))
rule_for("sum")(_reduction("sum"))


def safe_softmax(x: Tensor) -> Tensor:
    """As attention takes it: a row of -inf gives zeros."""
    return x.softmax(-1).masked_fill(x.isneginf().all(-1, keepdim=True), 0)


def _softmax(name: str, is_safe: bool = False) -> Rule:
    def rule(b: Builder, input: fx.Node, dim: Any = None, _stacklevel: Any = 3, dtype: Any = None) -> int:
        need(_is_row(input, 1) and value_of(input).shape[-1] <= _LONGEST_SOFTMAX)
        need(is_safe or axis_of(dim, rank_of(input)) == rank_of(input) - 1)
        need(b.result.dtype in (value_of(input).dtype, torch.float32))
        return _add_sum(b, [orders.Order(name, b.result.dtype, sizes=(is_safe,))], input, [])

    return rule


for _name in orders.SOFTMAXES:
    rule_for(_name)(_softmax(_name))
rule_for(safe_softmax)(_softmax("softmax", is_safe=True))


@rule_for("batch_norm")
def _batch_norm(
    b: Builder,
    input: fx.Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> int:
    x, parameters = value_of(input), [running_mean, running_var, weight, bias]
    need(training is False and isinstance(eps, float) and None not in parameters[:2] and x.dtype == b.result.dtype)
    dtypes = {value_of(each).dtype for each in parameters if each is not None}
    need(x.dtype in FLOATS and dtypes in ({x.dtype}, {torch.float32}))
    need(is_dense(x, range(x.dim())) or (x.dim() in (4, 5) and is_dense(x, (0, *range(2, x.dim()), 1))))
    suits_cudnn = x.is_cuda and x.dim() > 2 and x.dtype != torch.bfloat16 and dtypes == {torch.float32}
    is_cudnns = suits_cudnn and None not in parameters and torch.backends.cudnn.enabled
    return b.add("batch_norm", [b.tensor(each) for each in (input, *parameters)], [is_cudnns, x.dim()], [eps])
