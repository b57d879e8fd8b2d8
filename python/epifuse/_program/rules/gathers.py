"""Rules for what reads a tensor at the places that another holds."""

from typing import Any

from torch import Tensor, fx

from epifuse._patterns.symbols import elements_of, value_of
from epifuse._program.builder import WHOLE, WRITABLE, Builder, need
from epifuse._program.rules.rows import is_dense
from epifuse._program.rules.table import INDEXING, axis_of, move_for, rank_of

_MOST_ELEMENTS = 2**30


def _need_plain(b: Builder, x: fx.Node, index: Any) -> None:
    need(getattr(value_of(index), "dtype", None) in WHOLE and elements_of(x) <= _MOST_ELEMENTS)
    need(value_of(x).dtype == b.result.dtype in WRITABLE and not b.result.requires_grad)


def _selected(b: Builder, x: fx.Node, source: int, axis: int, index: fx.Node, places: int, wraps: bool) -> int:
    """Whole slices. `source` and `places` are the values of x and `index`."""
    shape, count, dtype = [*value_of(x).shape], value_of(index).numel(), value_of(index).dtype
    along = b.add("reshape", [places], [count, *[1] * (len(shape) - axis - 1)], dtype=dtype)
    everywhere = b.add("expand", [along], [*shape[:axis], count, *shape[axis + 1 :]], dtype=dtype)
    return b.add("reshape", [b.add("gather", [source, everywhere], [axis, wraps])], b.result.shape)


@move_for("gather")
def _gather(b: Builder, input: fx.Node, dim: Any, index: fx.Node) -> int:
    _need_plain(b, input, index)
    need(rank_of(input) == rank_of(index))
    return b.add("gather", [b.tensor(input), b.tensor(index)], [axis_of(dim, rank_of(input)), False])


@move_for("index_select")
def _index_select(b: Builder, input: fx.Node, dim: Any, index: fx.Node) -> int:
    _need_plain(b, input, index)
    return _selected(b, input, b.tensor(input), axis_of(dim, rank_of(input)), index, b.tensor(index), False)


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


@move_for(INDEXING)
def _indexed(b: Builder, input: fx.Node, index: Any) -> int:
    """Along one axis."""
    entries = [*index] if isinstance(index, tuple) else [index]
    (axis, chosen), *others = ((at, each) for at, each in enumerate(entries) if each != slice(None) and each is not ...)
    need(not others and isinstance(value_of(input), Tensor))
    _need_plain(b, input, chosen)
    axis += (rank_of(input) - len(entries)) * (... in entries[:axis])
    return _selected(b, input, _in_order(b, input), axis, chosen, _in_order(b, chosen), True)
