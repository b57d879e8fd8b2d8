"""Forward and backward of a chain of linear layers. It saves the input and the pre-activations, and nothing else."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse import _autocast, _definitions, _operators
from epifuse._autograd import Gradients, mask_of, spread, through_definition
from epifuse._definitions import Parameters
from epifuse._form import Form
from epifuse._operators import call
from epifuse._routing import AUTO, HOPPER, forced, product_route


def run_layer(x: Tensor, layer: Parameters, form: Form, route: int) -> Tensor:
    if form.is_identity and route < HOPPER:  # no epilogue, so cuBLAS is as good
        return F.linear(x, layer[0], layer[2])
    return call(_operators.linear, x, *layer, form.code, form.clamp, route)


def rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.unsqueeze(0)


def input_gradient(grads: Sequence[Tensor | None], weights: Sequence[Tensor | None]) -> Tensor:
    """The sum of grad @ weight, over the pairs that are there."""
    pairs = [(grad, weight) for grad, weight in zip(grads, weights, strict=True) if grad is not None and weight is not None]
    total = pairs[0][0] @ pairs[0][1]
    for grad, weight in pairs[1:]:
        total.addmm_(grad, weight)
    return total


class Chain(torch.autograd.Function):
    """Takes the forms, the first layer's route, x, and four parameters for each layer."""

    @staticmethod
    def layers_of(flat: Sequence[Any]) -> list[Any]:
        return [tuple(flat[first : first + 4]) for first in range(0, len(flat), 4)]

    @staticmethod
    def forward(ctx: Any, forms: tuple[Form, ...], route: int, x: Tensor, *parameters: Tensor | None) -> Tensor:
        sums: list[Tensor | None] = []
        y = x
        for index, layer in enumerate(Chain.layers_of(parameters)):
            form = forms[index]
            if index > 0:
                route = product_route(y, layer[0])
            if form.is_identity:
                y = run_layer(y, layer, form, route)
                sums += [y if index + 1 < len(forms) else None, None]
            else:
                y, *saved = call(_operators.linear_saving, y, *layer, form.code, form.clamp, route)
                sums += [*saved, None][:2]
        ctx.save_for_backward(x, *parameters, *sums)
        ctx.forms = forms
        return y.detach() if forms[-1].is_identity else y  # F.linear may give a view, which could not be edited

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        forms, needed = ctx.forms, ctx.needs_input_grad[2:]
        saved = ctx.saved_tensors
        inputs, sums = saved[: len(needed)], saved[len(needed) :]
        with _autocast.disabled(grad):
            if torch.is_grad_enabled():

                def definition(x: Tensor, *parameters: Tensor | None) -> list[Tensor]:
                    return [_definitions.mlp(x, Chain.layers_of(parameters), forms)]

                return None, None, *through_definition(definition, inputs, needed, [grad])
            return None, None, *_backward(rows(grad), forms, inputs, sums, needed)


def _backward(
    grad: Tensor, forms: Sequence[Form], inputs: Sequence[Any], sums: Sequence[Any], needed: Sequence[bool]
) -> Gradients:
    x, layers, wants = inputs[0], Chain.layers_of(inputs[1:]), Chain.layers_of(needed[1:])

    def through_epilogue(index: int, grads: Sequence[Any], weights: Sequence[Any], wants_result: bool) -> Gradients:
        """The gradients of a layer's two sums and two biases, and its result again.

        The gradient of that result is `grads` times the next layer's `weights`, or `grads[0]` if there are none.
        """
        form, want = forms[index], wants[index]
        first, second = (None if each is None else rows(each) for each in sums[2 * index : 2 * index + 2])
        goes_on = index > 0 or needed[0]
        flags = [goes_on or want[0], second is not None and (goes_on or want[1]), want[2], want[3], wants_result]
        if weights and weights[1] is None:
            route = max(forced.code, AUTO)
            arguments = (grads[0].contiguous(), weights[0], first, second, form.code, form.clamp, route)
            return spread(call(_operators.linear_backward, *arguments, mask_of(flags)), flags)
        arguments = (input_gradient(grads, weights) if weights else grads[0], first, second, None, None, 1, form.code)
        return spread(call(_operators.elementwise_backward, *arguments, form.clamp, mask_of(flags)), flags)

    last = len(forms) - 1
    if forms[last].is_identity:
        grad = grad.contiguous()
        current: Gradients = (grad, None, grad.sum(0) if wants[last][2] else None, None)
    else:
        current = through_epilogue(last, [grad], [], False)

    results: Gradients = ()
    for index in range(last, -1, -1):
        want, weights = wants[index], layers[index][:2]
        trains = want[0] or want[1]
        if index > 0:
            before = through_epilogue(index - 1, current[:2], weights, trains)
        else:
            grad_x = input_gradient(current[:2], weights).view(x.shape) if needed[0] else None
            before = (grad_x, rows(x) if trains else None)
        grad_weights = [of.t() @ before[-1] if flag and of is not None else None for of, flag in zip(current[:2], want[:2], strict=True)]
        results = (*grad_weights, *current[2:4], *results)
        current = before[:-1]
        del before  # frees the recomputed activation
    return current[0], *results
