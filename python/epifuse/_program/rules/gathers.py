"""Rules for what reads a tensor at the places that another holds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._patterns.symbols import elements_of, value_of
from epifuse._program.builder import WHOLE, WRITABLE, Builder, need
from epifuse._program.rules.rows import is_dense
from epifuse._program.rules.table import INDEXING, axis_of, move_for, rank_of

_MOST_ELEMENTS = 2**30


def _need_plain(b: Builder, x: fx.Node, *indices: Any) -> None:
    """With a gradient for x, a gather by other people's indices is a call of a span."""
    need(all(getattr(value_of(each), "dtype", None) in WHOLE for each in indices) and elements_of(x) <= _MOST_ELEMENTS)
    need(value_of(x).dtype == b.result.dtype in WRITABLE and not (indices and b.result.requires_grad))


def everywhere(b: Builder, places: int, shape: Sequence[Any], axis: int, count: Any) -> int:
    dtype = b.steps[places].dtype
    along = b.add("reshape", [places], [count, *[1] * (len(shape) - axis - 1)], dtype=dtype)
    return b.add("expand", [along], [*shape[:axis], count, *shape[axis + 1 :]], dtype=dtype)


def _selected(b: Builder, source: int, shape: Sequence[Any], axis: int, places: int, count: Any, wraps: bool) -> int:
    """So many whole slices of the source, which has this shape."""
    gathered = b.add("gather", [source, everywhere(b, places, shape, axis, count)], [axis, wraps])
    return b.add("reshape", [gathered], b.result.shape)


@move_for("gather")
def _gather(b: Builder, input: fx.Node, dim: Any, index: fx.Node) -> int:
    _need_plain(b, input, index)
    need(rank_of(input) == rank_of(index))
    return b.add("gather", [b.tensor(input), b.tensor(index)], [axis_of(dim, rank_of(input)), False])


@move_for("index_select")
def _index_select(b: Builder, input: fx.Node, dim: Any, index: fx.Node) -> int:
    _need_plain(b, input, index)
    axis, count = axis_of(dim, rank_of(input)), value_of(index).numel()
    return _selected(b, b.tensor(input), value_of(input).shape, axis, b.tensor(index), count, False)


@move_for("embedding")
def _embedding(
    b: Builder, input: fx.Node, weight: fx.Node, padding_idx: Any = None, max_norm: Any = None, *_: Any
) -> int:
    """The other options bear only on its gradient. `torch.embedding` takes the weight first."""
    need(max_norm is None and value_of(weight).is_floating_point())
    return _index_select(b, weight, 0, input)


def _in_order(b: Builder, node: fx.Node) -> int:
    """With its axes in any other, so would eager's result be."""
    x = value_of(node)
    need(is_dense(x, range(x.dim())))
    flat = b.add("reshape", [b.tensor(node)], [x.numel()], [True], x.dtype)  # which checks that
    return b.add("reshape", [flat], x.shape, dtype=x.dtype)


def axis_and_indices(input: fx.Node, index: Any) -> tuple[int, Any]:
    """Of `input[index]`, which must pick along one axis."""
    entries = [*index] if isinstance(index, tuple) else [index]
    (axis, chosen), *others = ((at, each) for at, each in enumerate(entries) if each != slice(None) and each is not ...)
    need(not others and isinstance(value_of(input), Tensor))
    return axis + (rank_of(input) - len(entries)) * (... in entries[:axis]), chosen


@move_for(INDEXING)
def _indexed(b: Builder, input: fx.Node, index: Any) -> int:
    axis, chosen = axis_and_indices(input, index)
    _need_plain(b, input, chosen)
    source, places = _in_order(b, input), _in_order(b, chosen)
    return _selected(b, source, value_of(input).shape, axis, places, value_of(chosen).numel(), True)


@move_for("roll")
def _roll(b: Builder, input: fx.Node, shifts: Any, dims: Any) -> int:
    _need_plain(b, input)
    value, shape = b.tensor(input), b.result.shape
    need(is_dense(b.result, range(len(shape))))
    for shift, dim in zip(
        *(each if isinstance(each, (tuple, list)) else [each] for each in (shifts, dims)), strict=True
    ):
        axis = axis_of(dim, len(shape))
        need(type(shift) is int)
        places = b.add("arange", sizes=[shape[axis]], dtype=torch.int64)
        ways = (
            b.add("whole_sub", [places, b.integer(each % shape[axis])], dtype=torch.int64)
            for each in (shift, -shift)[: 1 + b.result.requires_grad]
        )
        value = b.add(
            "gather", [value, *(everywhere(b, each, shape, axis, shape[axis]) for each in ways)], [axis, True]
        )
    return value
