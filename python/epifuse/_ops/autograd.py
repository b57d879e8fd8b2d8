"""What our autograd functions share."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

Gradients = tuple[Tensor | None, ...]
top_saved_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def saving_plainly() -> contextlib.AbstractContextManager[None]:
    """What is saved inside is hidden from a checkpoint's hooks, which count it."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def apply(function: Any, *arguments: Any) -> Any:
    """`function.apply`. Given one tensor twice, Dynamo drops a gradient in PyTorch 2.11, and later breaks the graph."""
    if not is_dynamo_compiling():
        # Past its Python half, which only sees to function transforms. Those never get here.
        return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]
    distinct: list[Any] = []
    for each in arguments:
        is_repeat = isinstance(each, Tensor) and any(each is earlier for earlier in distinct)
        distinct.append(each[...] if is_repeat else each)
    return function.apply(*distinct)


def allow_missing_gradients(ctx: Any) -> None:
    """For a result that gets no gradient, backward is given None and not zeros. It passes on None, as eager does."""
    if not is_dynamo_compiling():
        ctx.set_materialize_grads(False)


def mask_of(flags: Sequence[bool]) -> int:
    return sum(1 << bit for bit, flag in enumerate(flags) if flag)


def spread(results: Sequence[Tensor], flags: Sequence[bool]) -> Gradients:
    """A backward operator's results, with None for each that was not asked for."""
    left = list(results)
    return tuple([left.pop(0) if flag else None for flag in flags])


def through_definition(
    definition: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> Gradients:
    """Gradients that can be differentiated again, for `create_graph=True`."""
    # Fresh views, so that a tensor passed twice, or made from another, gets only its own share.
    views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    pairs = zip(definition(*views), grads, strict=True)
    outputs, given = zip(*((y, grad) for y, grad in pairs if grad is not None and y.requires_grad), strict=True)
    wanted = [view for view, flag in zip(views, needed, strict=True) if flag and view is not None]
    return spread(torch.autograd.grad(outputs, wanted, given, create_graph=True, allow_unused=True), needed)
