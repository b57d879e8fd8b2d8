"""Rules for sums and means, over any axes that lie side by side in memory."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from epifuse._ops.routing import FLOATS
from epifuse._patterns.spelling import name_of, surely
from epifuse._patterns.symbols import hint_of, value_of
from epifuse._program import orders
from epifuse._program.builder import Builder, need
from epifuse._program.rules.rows import add_in_eagers_order, is_dense, suits_a_row
from epifuse._program.rules.table import FRESH, Derivation, Rule, as_one_operator, axis_of, rank_of, rule_for

# As src/ir/region.cpp lays columns out: in one kernel; with one thread for each; and with no second block for any.
_SHORT_COLUMN, _ONE_THREADS_COLUMN, _LONGEST_COLUMN, _MANY_COLUMNS = 16, 63, 1020, 128


def _suits_a_sum(width: Any, x: Tensor) -> bool:
    return suits_a_row(width, 1) and (width < 128 or suits_a_row(width, 16 // x.element_size()))


def _suits_columns(input: fx.Node, outer: Any, length: Any, inner: Any) -> bool:
    """Long ones take a second kernel, which pays only if the first makes the terms too."""
    if not (isinstance(length, int) and length <= _LONGEST_COLUMN and surely(inner > 1)):
        return False
    are_enough = length <= _ONE_THREADS_COLUMN or hint_of(outer * inner) >= _MANY_COLUMNS
    return length <= _SHORT_COLUMN or (are_enough and name_of(input) in FRESH)


def _sizes_in(groups: Sequence[Sequence[int]], x: Tensor) -> list[Any]:
    return [math.prod(x.shape[axis] for axis in each) for each in groups]


def _over(b: Builder, name: str, input: fx.Node, axes: set[int]) -> int:
    """The axes stay, and the result is contiguous."""
    x = value_of(input)
    order = sorted(range(x.dim()), key=lambda axis: -hint_of(x.stride(axis)))
    long = [axis for axis in order if not surely(x.shape[axis] == 1)]
    places = [place for place, axis in enumerate(long) if axis in axes]
    need(places and is_dense(x, order))
    outer, summed, inner = long[: places[0]], long[places[0] : places[-1] + 1], long[places[-1] + 1 :]
    need(len(summed) == len(places) and outer + inner == sorted(outer + inner))
    terms = orders.Terms(input, functools.partial(_sizes_in, [outer, summed, inner][: 2 + bool(inner)]))
    shape = terms.shape_of(x)
    need(_suits_columns(input, *shape) if inner else _suits_a_sum(shape[1], x))
    in_order = b.add("permute", [b.tensor(input)], order, dtype=x.dtype)
    flat = b.add("reshape", [in_order], [x.numel()], [True], x.dtype)  # which checks that order
    candidate = orders.Order(name, b.result.dtype, sizes=(1,) * bool(inner))
    sums = add_in_eagers_order(b, [candidate], terms, [b.add("reshape", [flat], shape, dtype=x.dtype)])
    kept = b.add("reshape", [sums], [1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return as_one_operator(b, kept, Derivation[name.upper()], input)


def _reduction(name: str) -> Rule:
    def rule(b: Builder, input: fx.Node, dim: Any = None, keepdim: bool = False) -> int:
        x, dims = value_of(input), dim if isinstance(dim, (tuple, list)) else [dim] * (dim is not None)
        axes = {axis_of(each, rank_of(input)) for each in dims or range(x.dim())}
        need(x.dtype in FLOATS and b.result.dtype in FLOATS)
        if axes != {x.dim() - 1} or hint_of(x.stride(-1)) != 1:
            return b.add("reshape", [_over(b, name, input, axes)], b.result.shape)
        need(_suits_a_sum(x.shape[-1], x))
        rows = add_in_eagers_order(b, [orders.Order(name, b.result.dtype)], orders.Terms(input), [b.tensor(input)])
        return rows if keepdim else b.add("reshape", [rows], b.result.shape)

    return rule


rule_for("mean")(_reduction("mean"))
rule_for("sum")(_reduction("sum"))


@rule_for("adaptive_avg_pool2d")
def _over_pixels(b: Builder, input: fx.Node, output_size: Any) -> int:
    """To eager too it is a mean, whose result keeps its channels last."""
    x = value_of(input)
    need(output_size in (1, (1, 1), [1, 1]) and x.dim() == 4 and x.dtype == b.result.dtype in FLOATS)
    need(all(type(size) is int and size > 1 for size in x.shape[1:]))
    means = _over(b, "mean", input, {2, 3})
    if is_dense(x, range(4)):
        return means
    need(is_dense(x, (0, 2, 3, 1)))
    return b.add("permute", [b.add("reshape", [means], [x.shape[0], 1, 1, x.shape[1]])], [0, 3, 1, 2])
