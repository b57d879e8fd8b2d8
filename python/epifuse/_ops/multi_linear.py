"""Several linear layers on one input."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse._ops import autocast, checks, definitions, operators
from epifuse._ops.autograd import (
    Gradients,
    allow_missing_gradients,
    apply,
    needs_definition,
    save,
    saved_in,
    spread,
    with_values,
)
from epifuse._ops.layout import as_transposed, gets_transposed_gradient
from epifuse._ops.operators import call
from epifuse._ops.routing import (
    as_eager_sees,
    gives_wide_products,
    is_native,
    is_watched,
    needs_grad,
    product_route,
    refuse_forced_gemm,
)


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
    if native and is_watched():
        return definitions.multi_linear(x, weights, biases)
    operands: Sequence[Any] = [*weights, *biases]
    parameters = operands
    if dtype is not None:
        x, parameters, operands = autocast.operands_of(x, dtype, operands, native)
        weights, biases = _split(operands)
    if not native:
        checks.tensor("x", x)
        for weight, bias in zip(weights, biases, strict=True):
            checks.layer(x, x.shape[-1], (weight, None, bias, None), False)
        refuse_forced_gemm()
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
        count = len(weights)
        ctx.shape, ctx.is_transposed = x.shape, gets_transposed_gradient(x, wants_weight[-1])
        saved = (x if any(wants_weight) else None, *parameters[:count], *casts[:count])
        # The last ones are the weights that were multiplied by, and only x's gradient reads those.
        save(ctx, saved, range(1, len(saved) - count if ctx.needs_input_grad[2] else len(saved)))
        # Detached, since F.linear may give views, which could not be edited.
        results = [y.detach() for y in call(operators.multi_linear, x, as_eager_sees(x, weights), biases, route)]
        allow_missing_gradients(ctx)
        if not torch.compiler.is_dynamo_compiling():
            layers = zip(results, wants_weight, wants_bias, strict=True)
            ctx.mark_non_differentiable(*(y for y, *needs in layers if not (ctx.needs_input_grad[2] or any(needs))))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Gradients:
        (x, *saved), count, needs = saved_in(ctx), len(grads), ctx.needs_input_grad[2:]
        used = [index for index, grad in enumerate(grads) if grad is not None]
        if not used:
            return (None,) * len(ctx.needs_input_grad)
        given, places = (
            [grads[index] for index in used],
            [0, *(1 + half + index for half in (0, count) for index in used)],
        )
        needed = [needs[place] for place in places]
        x = given[0].new_empty(1).expand(ctx.shape) if x is None else x
        if needs_definition(*given):
            with autocast.disabled(x):
                weights = [with_values(saved[index].to(x.dtype), saved[index - count]) for index in used]
                found = _backward(given, x, weights, needed)
        else:
            wide = len(saved) > count and saved[0].dtype == torch.float32 and gives_wide_products(x.dtype, x.device)
            weights = [saved[index - count] for index in used]  # the casts, if there are any
            found = call(operators.multi_linear_backward, given, x, weights, [int(flag) for flag in needed], wide)
            if ctx.is_transposed and needed[0]:
                found[0] = as_transposed(found[0])
        by_place = dict(zip(places, spread(found, needed), strict=True))
        return None, None, *[by_place.get(place) for place in range(len(needs))]


def _backward(grads: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
    """The operator's results, in a form that can be differentiated again."""
    rows, *matrices = (each.reshape(each.shape[:-1].numel(), each.shape[-1]) for each in (x, *grads))
    wants_weight, wants_bias = _split(needed[1:])
    return [
        *(
            [torch.stack([grad @ weight for grad, weight in zip(grads, weights, strict=True)]).sum(0)]
            if needed[0]
            else []
        ),
        *(grad.t() @ rows for grad in itertools.compress(matrices, wants_weight)),
        *(grad.sum(0) for grad in itertools.compress(matrices, wants_bias)),
    ]


def _split(both: Any) -> tuple[list[Any], list[Any]]:
    return list(both[: len(both) // 2]), list(both[len(both) // 2 :])
