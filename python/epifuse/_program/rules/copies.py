"""Rules for casts, concatenations and other copies."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._patterns.spelling import surely, surely_equal
from epifuse._patterns.symbols import value_of
from epifuse._program.builder import WRITABLE, Builder, need
from epifuse._program.rules.table import Rule, axis_of, move_for, rank_of, view_for
from epifuse._program.rules.views import bounds_of, spelt_out


@view_for("contiguous")
def _contiguous(
    b: Builder, input: fx.Node, *, memory_format: Any = torch.contiguous_format, always: bool = False
) -> int:
    return b.add("contiguous", [b.tensor(input)], [memory_format != torch.contiguous_format, always])


@move_for("clone")
def _clone(b: Builder, input: fx.Node, *, memory_format: Any = torch.preserve_format) -> int:
    if memory_format == torch.preserve_format:
        return b.add("copy", [b.tensor(input)] * 2)
    return _contiguous(b, input, memory_format=memory_format, always=True)


def snapshot(x: Tensor) -> Tensor:
    """A copy that nobody else can reach, for backward to read."""
    return x.clone()


@move_for(snapshot)
def _snapshot(b: Builder, x: fx.Node) -> int:
    return b.add("copy", [b.tensor(x)] * 2, [True])


@view_for("to", "type", "type_as", "float", "half", "bfloat16", "double", "bool", "int", "long")
def _to(
    b: Builder,
    input: fx.Node,
    *args: Any,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
) -> int:
    need(not any(isinstance(each, bool) for each in args))
    if value_of(input).dtype == b.result.dtype and not copy:
        return b.tensor(input)
    need(b.result.dtype in WRITABLE)
    return _clone(b, input)


def restrided(values: Tensor, like: Tensor) -> Tensor:
    """What `like.copy_(values)` would leave in it."""
    return torch.empty_like(like).copy_(values)


@move_for(restrided)
def _restrided(b: Builder, values: fx.Node, like: fx.Node) -> int:
    need(rank_of(values) <= rank_of(like))
    return b.add("copy", [b.tensor(values), b.tensor(like)])


class _Kept(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kept: Tensor, worked_out: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return kept.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        return None, grad


def with_kept_value(kept: Tensor | None, worked_out: Tensor) -> Tensor:
    """The value that a forward pass gave, with the history of one that is worked out otherwise, as from stand-ins."""
    return worked_out if kept is None else _Kept.apply(kept.detach(), worked_out)


@move_for(with_kept_value)
def _given(b: Builder, kept: fx.Node, worked_out: fx.Node) -> int:
    return b.add("given", [b.tensor(kept), b.tensor(worked_out)])


def folded(x: Tensor) -> Tensor:
    """What `F.linear` multiplies, if its weight needs a gradient."""
    return x if x.is_contiguous() else x.flatten(0, -2)


@view_for(folded)
def _folded(b: Builder, x: fx.Node) -> int:
    return b.add("folded", [b.tensor(x)])


def _filled(number: float) -> Rule:
    def rule(b: Builder, input: fx.Node, *, dtype: Any = None, device: Any = None) -> int:
        return b.add("copy", [b.constant(number), b.tensor(input)])

    return rule


move_for("empty_like", "zeros_like")(_filled(0))
move_for("ones_like")(_filled(1))


def _new(number: Any) -> Rule:
    """With no number, that is the last argument."""

    def rule(b: Builder, *args: Any, dtype: Any = None, device: Any = None, size: Any = None) -> int:
        filled = b.constant(args[-1] if number is None else number, b.result.dtype)
        spread = b.add("expand", [b.add("copy", [filled] * 2)], b.result.shape)
        return b.add("contiguous", [spread], [False, True])

    return rule


for _name, _number in ("zeros", 0), ("ones", 1), ("full", None):
    # Not as FRESH, or each part that is then filled in would copy the whole.
    move_for(_name, f"new_{_name}", kind=set())(_new(_number))


@move_for("tensor")
def _scalar(b: Builder, data: Any, *, dtype: Any = None, device: Any = None) -> int:
    return b.add("copy", [b.constant(data)] * 2)


def _repeated(b: Builder, input: fx.Node, pairs: Sequence[tuple[Any, Any]], first: bool) -> int:
    """Each axis has a size and a count, of the whole if that comes `first`, and else of each element."""
    order = slice(None, None, -1 if first else 1)
    apart = b.add("reshape", [b.tensor(input)], [each for size, _ in pairs for each in [size, 1][order]])
    spread = b.add("expand", [apart], [each for pair in pairs for each in pair[order]])
    return b.add("reshape", [b.add("contiguous", [spread], [False, True])], b.result.shape)


@move_for("repeat")
def _repeat(b: Builder, input: fx.Node, *given: Any) -> int:
    counts = given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given
    shape = [1] * (len(counts) - rank_of(input)) + [*value_of(input).shape]
    return _repeated(b, input, [*zip(shape, counts, strict=True)], first=True)


@move_for("repeat_interleave")
def _repeat_each(b: Builder, input: fx.Node, repeats: Any, dim: Any, *, output_size: Any = None) -> int:
    axis = axis_of(dim, rank_of(input))
    pairs = [(size, repeats if at == axis else 1) for at, size in enumerate(value_of(input).shape)]
    return _repeated(b, input, pairs, first=False)


_MOST_PARTS = 8  # a thread works every part out


@move_for("cat")
def _cat(b: Builder, tensors: Any, dim: Any = 0) -> int:
    need(isinstance(tensors, (tuple, list)) and len(tensors) <= _MOST_PARTS)
    parts = [each for each in tensors if not surely_equal(value_of(each).shape, (0,))]
    return b.add("cat", [b.tensor(each) for each in parts], [axis_of(dim, b.result.dim()), len(parts) == len(tensors)])


@move_for("stack")
def _stack(b: Builder, tensors: Any, dim: Any = 0) -> int:
    need(isinstance(tensors, (tuple, list)) and len(tensors) <= _MOST_PARTS)
    need(all(value_of(each).dtype == b.result.dtype for each in tensors))
    axis = axis_of(dim, b.result.dim())
    if axis == b.result.dim() - 1:
        return b.add("cat", [b.add("unsqueeze", [b.tensor(each)], [axis]) for each in tensors], [axis, True])
    return b.add("reshape", [b.add("cat", [b.tensor(each) for each in tensors], [axis, True])], b.result.shape)


@move_for("pad")
def _pad(b: Builder, input: fx.Node, pad: Any, mode: str = "constant", value: Any = None) -> int:
    need(mode == "constant" and all(surely(value_of(each) >= 0) for each in pad))
    need(any(surely(value_of(each) > 0) for each in pad))
    return b.add("pad", [b.tensor(input), b.constant(0 if value is None else value, b.result.dtype)], pad)


def assigned(tensor: Tensor, index: Any, values: Any) -> Tensor:
    """What `tensor[index] = values` would leave in it."""
    result = tensor.clone()
    result[index] = values
    return result


@move_for(assigned)
def _assigned(b: Builder, tensor: fx.Node, index: Any, values: Any) -> int:
    entries = spelt_out(index, rank_of(tensor))
    need(all(isinstance(each, slice) for each in entries) and getattr(value_of(values), "ndim", 0) <= rank_of(tensor))
    return b.add("scatter", [b.tensor(tensor), b.operand(values)], list(itertools.chain(*map(bounds_of, entries))))
