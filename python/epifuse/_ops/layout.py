"""Copies between layouts. A gradient needs eager's: cuDNN's attention misreads one that has other strides."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from epifuse._ops import definitions, operators
from epifuse._ops.autograd import Gradients, are_plain, saving_plainly
from epifuse._ops.form import Form
from epifuse._ops.operators import call
from epifuse._ops.proofs import unobserved
from epifuse._ops.routing import is_native, needs_grad

Pattern = tuple[tuple[int, ...], tuple[int, ...]]


def contiguous(tensor: Tensor) -> Tensor:
    """A transposed sequence is copied several times faster than PyTorch does it."""
    if torch.compiler.is_dynamo_compiling() or tensor.is_contiguous() or needs_grad(tensor) or not is_native(tensor):
        return tensor.contiguous()
    return call(operators.contiguous, tensor)


def gets_transposed_gradient(x: Tensor, is_one_product: bool) -> bool:
    """Whether eager's linear layer would lay x's gradient out as x, which lies column by column."""
    if torch.compiler.is_dynamo_compiling() or x.is_contiguous():
        return False
    return (x.dim() == 2 or is_one_product) and x.movedim(-1, 0).is_contiguous()


def as_transposed(grad: Tensor) -> Tensor:
    return grad.movedim(-1, 0).contiguous().movedim(0, -1)


def with_planar_gradient(x: Tensor, is_transposed: bool) -> Tensor:
    """x, whose gradient will lie as a convolution's does in eager: contiguous, with time last."""
    if not needs_grad(x):
        return x

    def lay_out(grad: Tensor | None) -> Tensor | None:
        if grad is None or not are_plain([grad]):
            return grad
        return contiguous(grad.mT).mT if is_transposed else contiguous(grad)

    alias = x[...]
    alias.register_hook(lay_out)
    return alias


def _pattern_of(x: Tensor) -> Pattern:
    """The sizes and strides of a small tensor with its order of axes."""
    sizes, strides, step = [min(size, 2) for size in x.shape], [0] * x.dim(), 1
    for axis in sorted(range(x.dim()), key=lambda axis: (x.stride(axis), x.shape[axis])):
        if x.stride(axis):
            strides[axis], step = step, step * sizes[axis]
    return tuple(sizes), tuple(strides)


@functools.lru_cache(256)
def _eagers_orders(form: Form, dim: int, grad: Pattern, *operands: Pattern) -> list[list[int]]:
    """The axes of each operand's gradient, outermost first."""

    def small(sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
        return torch.ones(2 ** (len(sizes) + 1), dtype=torch.float32, device="cpu").as_strided(sizes, strides)

    if form.gated and len(operands) == 1:  # packed
        sizes, strides = map(list, operands[0])
        strides = [stride * 2 if stride > strides[dim] else stride for stride in strides]
        sizes[dim] = 2 * grad[0][dim]
        operands = ((tuple(sizes), tuple(strides)),)
    with unobserved(), saving_plainly(), torch.enable_grad():
        inputs = [small(*each).requires_grad_() for each in operands]
        y = definitions.elementwise(inputs[0], inputs[1] if inputs[1:] else None, None, None, dim, form)
        found = torch.autograd.grad(y, inputs, small(*grad))
    return [sorted(range(each.dim()), key=each.stride().__getitem__, reverse=True) for each in found]


def as_eager_lays_out(found: Gradients, grad: Tensor, operands: Sequence[Tensor], dim: int, form: Form) -> Gradients:
    """`found` are the gradients of an epilogue's operands, each laid out as that operand."""
    if torch.compiler.is_dynamo_compiling() or all([each.is_contiguous() for each in (grad, *operands)]):  # noqa: C419
        return found
    orders = _eagers_orders(form, dim, *map(_pattern_of, (grad, *operands))) if grad.numel() else ()
    laid_out = list(found)
    for place, order in enumerate(orders):
        if (each := found[place]) is not None and not each.permute(order).is_contiguous():
            laid_out[place] = contiguous(each.permute(order)).permute([order.index(axis) for axis in sorted(order)])
    return tuple(laid_out)
