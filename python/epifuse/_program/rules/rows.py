"""Rules for norms and sums."""

from typing import Any

import torch
from torch import fx

from epifuse._ops.routing import FLOATS
from epifuse._program import orders
from epifuse._program.builder import Builder, Untranslatable, need
from epifuse._program.rules.table import Rule, axis_of, rank_of, rule_for
from epifuse._program.symbols import hint_of, value_of

_LONGEST_ROW = 12000  # as in src/codegen/threads.cpp


def _is_row(x: fx.Node, multiple: int) -> bool:
    example = value_of(x)
    width = example.shape[-1] if example.dim() else 0
    return example.dtype in FLOATS and isinstance(width, int) and 1 < width <= _LONGEST_ROW and width % multiple == 0


def _is_eagers(order: orders.Order, x: fx.Node) -> bool:
    """On the input that was captured. A stage asks again for each other class of input."""
    example = value_of(x)
    if not example.is_cuda or torch.cuda.is_current_stream_capturing():
        return True
    try:
        return not orders.difference(order, [*map(hint_of, example.shape)], example)
    except (RuntimeError, ValueError):  # the stage's proof meets it too, and reports it
        return True


def _add_sum(b: Builder, candidates: list[orders.Order], x: fx.Node, parameters: list[Any]) -> int:
    """With the first order that is eager's. With none, PyTorch sums, and what lies round it is still fused."""
    inputs = [b.tensor(each) for each in (x, *parameters)]
    order = next((each for each in candidates if _is_eagers(each, x)), None)
    if order is None:
        raise Untranslatable
    step = b.add(order.name, inputs, order.sizes, order.scalars)
    b.orders[step] = order
    return step


def _norm(b: Builder, name: str, x: fx.Node, parameters: list[Any], eps: Any, sizes: tuple[int, ...] = ()) -> int:
    need(b.result.dtype in FLOATS and isinstance(eps, (int, float)))
    # Under autocast everything is widened, which changes no value.
    need(all(each is None or b.result.dtype in (value_of(each).dtype, torch.float32) for each in parameters))
    order = orders.Order(name, b.result.dtype, tuple(each is not None for each in parameters), sizes, (eps,), eps)
    return _add_sum(b, orders.group_norm_orders(order) if name == "group_norm" else [order], x, parameters)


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
    return _norm(b, "group_norm", input, [weight, bias], eps, (num_groups,))


def _reduction(name: str) -> Rule:
    def rule(b: Builder, input: fx.Node, dim: Any, keepdim: bool = False) -> int:
        dims = dim if isinstance(dim, (tuple, list)) else [dim]
        need(_is_row(input, 1) and [axis_of(each, rank_of(input)) for each in dims] == [rank_of(input) - 1])
        need(value_of(input).shape[-1] < 128 or _is_row(input, 16 // value_of(input).element_size()))
        rows = _add_sum(b, [orders.Order(name, b.result.dtype)], input, [])
        return rows if keepdim else b.add("reshape", [rows], b.result.shape)

    return rule


rule_for("mean")(_reduction("mean"))
rule_for("sum")(_reduction("sum"))
