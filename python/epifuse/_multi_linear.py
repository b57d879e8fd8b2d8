"""Several linear layers on one input."""

from collections.abc import Iterable
from typing import Any

import torch
from epifuse import _autocast, _checks, _definitions, _operators
from epifuse._autograd import Gradients
from epifuse._chain import as_eager_sees, column_sums, input_gradient, rows, weight_gradients
from epifuse._operators import call
from epifuse._routing import is_native, needs_grad, product_route, refuse_forced_hopper
from torch import Tensor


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
    dtype = _autocast.dtype_for(x)
    if dtype is not None:
        x = _autocast.cast(x, dtype)
        weights = [_autocast.cast_weight(weight, dtype) for weight in weights]
        biases = [_autocast.cast(bias, dtype) for bias in biases]

    if not is_native(x, *weights, *biases) or any(weight is None for weight in weights):
        _checks.tensor("x", x)
        for weight, bias in zip(weights, biases, strict=True):
            _checks.layer(x, x.shape[-1], (weight, None, bias, None), False)
        refuse_forced_hopper()
        return _definitions.multi_linear(x, weights, biases)
    route = product_route(x, x.dtype, weights)
    if needs_grad(x, *weights, *biases):
        return _MultiLinear.apply(route, x, *weights, *biases)
    return tuple(call(_operators.multi_linear, x, weights, biases, route))


class _MultiLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: int, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = _split(parameters)
        wants_weight, wants_bias = _split(ctx.needs_input_grad[2:])
        ctx.save_for_backward(x if any(wants_weight) else None, *weights)
        # Detached, since F.linear may give views, which could not be edited.
        results = [y.detach() for y in call(_operators.multi_linear, x, as_eager_sees(x, weights), biases, route)]
        if not torch.compiler.is_dynamo_compiling():
            ctx.set_materialize_grads(False)  # an unused layer's gradient stays None
            layers = zip(results, wants_weight, wants_bias, strict=True)
            ctx.mark_non_differentiable(*(y for y, *needs in layers if not (ctx.needs_input_grad[1] or any(needs))))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        """In PyTorch's own operators where it must be differentiated again."""
        (x, *weights), (wants_weight, wants_bias) = ctx.saved_tensors, _split(ctx.needs_input_grad[2:])
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        with _autocast.disabled(given[0]):
            flat = [None if grad is None else rows(grad) for grad in grads]
            shape = (*given[0].shape[:-1], weights[0].shape[1])
            return (
                None,
                input_gradient(flat, weights).view(shape) if ctx.needs_input_grad[1] else None,
                *weight_gradients(flat, None if x is None else rows(x), wants_weight),
                *[column_sums(g) if want and g is not None else None for g, want in zip(flat, wants_bias, strict=True)],
            )


def _split(both: Any) -> tuple[list[Any], list[Any]]:
    return list(both[: len(both) // 2]), list(both[len(both) // 2 :])
