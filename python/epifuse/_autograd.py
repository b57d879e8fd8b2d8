"""What our autograd functions share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, ...]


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
