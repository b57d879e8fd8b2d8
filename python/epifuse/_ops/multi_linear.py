"""Several linear layers on one input."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse._ops import autocast, checks, definitions, operators
from epifuse._ops.autograd import Gradients, allow_missing_gradients, apply
from epifuse._ops.form import FIRST_BIAS
from epifuse._ops.layout import contiguous
from epifuse._ops.operators import call
from epifuse._ops.routing import as_eager_sees, is_native, needs_grad, product_route, refuse_forced_hopper


def multi_linear(
    x: Tensor, weights: Iterable[Tensor], biases: Iterable[Tensor | None] | None = None
) -> tuple[Tensor, ...]:
    """`F.linear(x, weight, bias)` for each layer, as separate contiguous results, in one launch where that pays."""
    if isinstance(weights, Tensor):
        raise TypeError("weights is a tensor, but must be a list of tensors")
    weights = list(weights)
    biases = [None] * len(weights) if biases is None else list(biases)
    if len(biases) != len(weights):
        raise ValueError(f"biases has {len(biases)} items, but must have one for each of the {len(weights)} weights")
    if not weights:
        return ()
    dtype, native = autocast.dtype_for(x), is_native(x, *weights, *biases) and all(each is not None for each in weights)
    operands: Sequence[Any] = [*weights, *biases]
    parameters = operands
    if dtype is not None:
        x, parameters, operands = autocast.operands_of(x, dtype, operands, native)
        weights, biases = _split(operands)
    if not native:
        checks.tensor("x", x)
        for weight, bias in zip(weights, biases, strict=True):
            checks.layer(x, x.shape[-1], (weight, None, bias, None), False)
        refuse_forced_hopper()
        return definitions.multi_linear(x, weights, biases)
    route = product_route(x, x.dtype, weights)
    if needs_grad(x, *parameters):
        return apply(_MultiLinear, route, () if operands is parameters else operands, x, *parameters)
    return tuple(call(operators.multi_linear, x, weights, biases, route))


class _MultiLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: int, casts: Sequence[Any], x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        """`casts` are the parameters in x's dtype, if they need that."""
        weights, biases = _split(casts or parameters)
        wants_weight, wants_bias = _split(ctx.needs_input_grad[3:])
        ctx.save_for_backward(
            x if any(wants_weight) else None, *weights, *(parameters[: len(weights)] if casts else ())
        )
        # Detached, since F.linear may give views, which could not be edited.
        results = [y.detach() for y in call(operators.multi_linear, x, as_eager_sees(x, weights), biases, route)]
        allow_missing_gradients(ctx)
        if not torch.compiler.is_dynamo_compiling():
            layers = zip(results, wants_weight, wants_bias, strict=True)
            ctx.mark_non_differentiable(*(y for y, *needs in layers if not (ctx.needs_input_grad[2] or any(needs))))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Gradients:
        """In PyTorch's own operators where it must be differentiated again."""
        (x, *weights), (wants_weight, wants_bias) = ctx.saved_tensors, _split(ctx.needs_input_grad[3:])
        if len(weights) > len(grads):  # the casts, which have no history, and then the weights themselves
            casts, own = _split(weights)
            weights = [each.to(casts[0].dtype) for each in own] if torch.is_grad_enabled() else casts
        used = [index for index, grad in enumerate(grads) if grad is not None]
        if not used:
            return (None,) * len(ctx.needs_input_grad)
        grad_x, grad_weights, grad_biases = None, {}, {}
        with autocast.disabled(grads[used[0]]):
            x = _rows(x) if any(wants_weight) else x
            for index in used:
                grad = _rows(grads[index])
                if ctx.needs_input_grad[2]:
                    grad_x = grad @ weights[index] if grad_x is None else grad_x.addmm_(grad, weights[index])
                if wants_weight[index]:
                    grad_weights[index] = grad.t() @ x
                if wants_bias[index]:
                    grad_biases[index] = _column_sums(grad)
        if grad_x is not None:
            grad_x = grad_x.view(*grads[used[0]].shape[:-1], grad_x.shape[1])
        return (
            None,
            None,
            grad_x,
            *(each.get(index) for each in (grad_weights, grad_biases) for index in range(len(grads))),
        )


def _rows(tensor: Tensor) -> Tensor:
    return contiguous(tensor).flatten(0, -2) if tensor.dim() > 2 else torch.atleast_2d(tensor)


def _column_sums(grad: Tensor) -> Tensor:
    """A bias's gradient, as the identity's backward gives it."""
    if needs_grad(grad) or not (torch.compiler.is_dynamo_compiling() or is_native(grad)):
        return grad.sum(0)
    return call(operators.elementwise_backward, grad, grad, None, None, None, 1, 0, math.inf, FIRST_BIAS)[0]


def _split(both: Any) -> tuple[list[Any], list[Any]]:
    return list(both[: len(both) // 2]), list(both[len(both) // 2 :])
