"""Rules for views."""

import sys
from typing import Any

import torch
from torch import fx

from epifuse._patterns.spelling import name_of, surely
from epifuse._patterns.symbols import value_of
from epifuse._program.builder import Builder, need
from epifuse._program.rules.table import SPLITS, axis_of, rank_of, view_for


@view_for("reshape", "reshape_as", "unflatten")
def _reshape(b: Builder, input: fx.Node, *_: Any, **__: Any) -> int:
    return b.add("reshape", [b.tensor(input)], b.result.shape)


@view_for("view", "view_as")
def _view(b: Builder, input: fx.Node, *_: Any, **__: Any) -> int:
    need(value_of(input).dtype == b.result.dtype)
    return b.add("reshape", [b.tensor(input)], b.result.shape, [True])


@view_for("flatten")
def _flatten(b: Builder, input: fx.Node, *_: Any, **__: Any) -> int:
    return b.tensor(input) if rank_of(input) == b.result.dim() else _reshape(b, input)


@view_for("expand", "expand_as", "broadcast_to")
def _expand(b: Builder, input: fx.Node, *_: Any, **__: Any) -> int:
    return b.add("expand", [b.tensor(input)], b.result.shape)


@view_for("permute")
def _permute(b: Builder, input: fx.Node, *order: Any, dims: Any = None) -> int:
    axes = dims or (order[0] if isinstance(order[0], (tuple, list)) else order)
    return b.add("permute", [b.tensor(input)], [axis_of(each, rank_of(input)) for each in axes])


@view_for("transpose", "swapaxes")
def _transpose(b: Builder, input: fx.Node, dim0: Any, dim1: Any) -> int:
    first, second = axis_of(dim0, rank_of(input)), axis_of(dim1, rank_of(input))
    return _permute(b, input, [{first: second, second: first}.get(axis, axis) for axis in range(rank_of(input))])


@view_for("movedim", "moveaxis")
def _movedim(b: Builder, input: fx.Node, source: Any, destination: Any) -> int:
    order = [*range(rank_of(input))]
    order.insert(axis_of(destination, rank_of(input)), order.pop(axis_of(source, rank_of(input))))
    return _permute(b, input, order)


@view_for("getattr", "t")
def _transposed(b: Builder, input: fx.Node, name: str = "T") -> int:
    need(rank_of(input) >= 2 if name == "mT" else name == "T" and rank_of(input) == 2)
    return _transpose(b, input, -1, -2)


@view_for("mT")
def _last_two_swapped(b: Builder, input: fx.Node) -> int:
    return _transposed(b, input, "mT")


@view_for("unsqueeze")
def _unsqueeze(b: Builder, input: fx.Node, dim: Any) -> int:
    return b.add("unsqueeze", [b.tensor(input)], [axis_of(dim, b.result.dim())])


@view_for("select")
def _select(b: Builder, input: fx.Node, dim: Any, index: Any) -> int:
    return b.add("select", [b.tensor(input)], [axis_of(dim, rank_of(input)), index])


@view_for("narrow")
def _narrow(b: Builder, input: fx.Node, dim: Any, start: Any, length: Any) -> int:
    need(surely(value_of(start) >= 0))
    return b.add(
        "slice", [b.tensor(input)], [axis_of(dim, rank_of(input)), start, value_of(start) + value_of(length), 1]
    )


@view_for("squeeze")
def _squeeze(b: Builder, input: fx.Node, dim: Any) -> int:
    need(rank_of(input) == b.result.dim() + 1)
    return _select(b, input, dim, 0)


def bounds_of(cut: slice) -> list[Any]:
    return [
        default if given is None else given
        for given, default in ((cut.start, 0), (cut.stop, sys.maxsize), (cut.step, 1))
    ]


def spelt_out(index: Any, rank: int) -> list[Any]:
    """With an entry for every axis, and no Ellipsis."""
    entries = list(index) if isinstance(index, tuple) else [index]
    need(all(each is None or each is ... or type(value_of(each)) in (slice, int, torch.SymInt) for each in entries))
    rest = [slice(None)] * (rank - sum(each is not None and each is not ... for each in entries))
    place = next((place for place, each in enumerate(entries) if each is ...), len(entries))
    return entries[:place] + rest + entries[place + 1 :]


def _part(b: Builder, parts: fx.Node, index: int) -> int:
    whole, name = parts.args[0], name_of(parts)
    need(name in SPLITS)
    dim = parts.kwargs.get("dim", (*parts.args, 0)[min(1 if name == "unbind" else 2, len(parts.args))])
    if name == "unbind":
        return _select(b, whole, dim, index)
    axis = axis_of(dim, b.result.dim())
    start = sum(each.shape[axis] for each in value_of(parts)[:index])
    return b.add("slice", [b.tensor(whole)], [axis, start, start + b.result.shape[axis], 1])


@view_for("getitem")
def _getitem(b: Builder, input: fx.Node, index: Any) -> int:
    if isinstance(value_of(input), (tuple, list)):
        return _part(b, input, index)
    value, axis = b.tensor(input), 0
    for entry in spelt_out(index, rank_of(input)):
        if entry is None:
            value = b.add("unsqueeze", [value], [axis])
        elif not isinstance(entry, slice):
            value, axis = b.add("select", [value], [axis, entry]), axis - 1
        elif entry != slice(None):
            value = b.add("slice", [value], [axis, *bounds_of(entry)])
        axis += 1
    return value


@view_for("detach")
def _detach(b: Builder, input: fx.Node) -> int:
    return b.add("detach", [b.tensor(input)])
