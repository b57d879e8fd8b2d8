"""What our autograd functions share."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from epifuse._ops.routing import PLAIN_TYPES
from epifuse._torch import are_transforms_active, is_batched, is_forward_ad_on, without_transforms

Gradients = tuple[Tensor | None, ...]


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


def are_plain(grads: Sequence[Tensor | None]) -> bool:
    """Whether our kernels can take these gradients, and not a batch of them, a subclass or a dual number."""
    if is_dynamo_compiling():
        return True
    for grad in grads:
        if grad is not None and (type(grad) not in PLAIN_TYPES or is_batched(grad) or grad.layout != torch.strided):
            return False
    return not (are_transforms_active() or is_forward_ad_on())


def needs_definition(*grads: Tensor | None) -> bool:
    """Inside a backward. Grad mode is on there for `create_graph=True`."""
    return torch.is_grad_enabled() or not are_plain(grads)


@contextlib.contextmanager
def recomputing() -> Iterator[None]:
    """For a forward pass that a backward runs again. It is no part of a `vmap` round that backward."""
    with without_transforms() if are_transforms_active() else contextlib.nullcontext(), torch.enable_grad():
        yield


def with_values(history: Tensor, values: Tensor) -> Tensor:
    """The values that the forward pass had, with a gradient that goes on to `history`."""
    result = history.clone()
    result.detach().copy_(values.detach())
    return result


def through_definition(
    definition: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> Gradients:
    """Gradients by PyTorch's own operators, which can be batched, or differentiated again."""
    with recomputing():
        # Fresh views, so that a tensor passed twice, or made from another, gets only its own share.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        pairs = zip(definition(*views), grads, strict=True)
    outputs, given = zip(*((y, grad) for y, grad in pairs if grad is not None and y.requires_grad), strict=True)
    wanted = [view for view, flag in zip(views, needed, strict=True) if flag and view is not None]
    found = torch.autograd.grad(outputs, wanted, given, create_graph=torch.is_grad_enabled(), allow_unused=True)
    return spread(found, needed)


def save(ctx: Any, tensors: Sequence[Tensor | None], unread: Sequence[int]) -> None:
    """Those at the places `unread` are only held. Eager would not have saved them, and so lets them be edited."""
    saved = list(tensors)
    ctx.unread = [] if is_dynamo_compiling() else [(place, tensors[place]) for place in unread]
    for place, _ in ctx.unread:
        saved[place] = None
    ctx.save_for_backward(*saved)


def saved_in(ctx: Any) -> list[Any]:
    tensors = list(ctx.saved_tensors)
    for place, tensor in ctx.unread:
        tensors[place] = tensor
    return tensors
