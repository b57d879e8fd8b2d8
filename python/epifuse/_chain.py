"""Forward and backward of a chain of linear layers. It saves the input and the pre-activations, and nothing else."""

import math
from collections.abc import Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling

import torch
from epifuse import _autocast, _definitions, _operators
from epifuse._autograd import Gradients, mask_of, spread, through_definition
from epifuse._form import FIRST_BIAS, WIDE_BIASES, Form, layers_of
from epifuse._operators import call
from epifuse._routing import AUTO, forced, is_native, is_strided_batch, needs_grad, sums_in_half
from torch import Tensor


def run_layers(
    x: Tensor, forms: Sequence[Form], parameters: Sequence[Tensor | None], route: int, dtype: torch.dtype | None = None
) -> Tensor:
    """With no gradient."""
    return call(
        _operators.mlp, x, parameters, [form.code for form in forms], [form.clamp for form in forms], route, dtype
    )


def as_eager_sees(x: Tensor, parameters: Sequence[Any]) -> Sequence[Any]:
    """Inside a Function, a view needs a gradient only if its base does, which would change how x is multiplied."""
    if is_dynamo_compiling() or not is_strided_batch(x):
        return parameters
    return [each if each is None else each.detach().requires_grad_(each.requires_grad) for each in parameters]


def contiguous(tensor: Tensor) -> Tensor:
    """A transposed sequence is copied several times faster than PyTorch does it."""
    if is_dynamo_compiling() or tensor.is_contiguous() or needs_grad(tensor) or not is_native(tensor):
        return tensor.contiguous()
    return call(_operators.contiguous, tensor)


def rows(tensor: Tensor) -> Tensor:
    return contiguous(tensor).flatten(0, -2) if tensor.dim() > 2 else torch.atleast_2d(tensor)


def column_sums(grad: Tensor, wide: bool = False) -> Tensor:
    """A bias's gradient, as the identity's backward gives it."""
    if needs_grad(grad) or not (is_dynamo_compiling() or is_native(grad)):
        return grad.sum(0)
    wanted = FIRST_BIAS | WIDE_BIASES * wide
    return call(_operators.elementwise_backward, grad, grad, None, None, None, 1, 0, math.inf, wanted)[0]


def input_gradient(grads: Sequence[Tensor | None], weights: Sequence[Tensor | None]) -> Tensor:
    """The sum of grad @ weight, over the pairs that are there."""
    pairs = [
        (grad, weight) for grad, weight in zip(grads, weights, strict=True) if grad is not None and weight is not None
    ]
    total = pairs[0][0] @ pairs[0][1]
    for grad, weight in pairs[1:]:
        total.addmm_(grad, weight)
    return total


def weight_gradients(grads: Sequence[Any], x: Any, wanted: Sequence[bool], wide: bool = False) -> list[Tensor | None]:
    def product(grad: Tensor) -> Tensor:
        return torch.mm(grad.t(), x, out_dtype=torch.float32) if wide and grad.is_cuda else grad.t() @ x

    return [product(grad) if want and grad is not None else None for grad, want in zip(grads, wanted, strict=True)]


class Chain(torch.autograd.Function):
    """Takes the forms, the route, x, and four parameters for each layer.

    The parameters have x's dtype, or are all float32. Casting those here takes one launch, and in float16 their
    gradients need none, which matters since a step of a small model waits on the host.
    """

    @staticmethod
    def forward(ctx: Any, forms: tuple[Form, ...], route: int, x: Tensor, *parameters: Any) -> Tensor:
        operands, ctx.casts = as_eager_sees(x, parameters), parameters[0].dtype != x.dtype
        if ctx.casts:
            present = [each is not None for each in parameters]
            operands = spread(
                call(_operators.cast_all, [each for each in parameters if each is not None], x.dtype), present
            )
        sums: list[Tensor | None] = []
        y = x
        for index, layer in enumerate(layers_of(operands)):
            form = forms[index]
            if form.is_identity:
                y = run_layers(y, [form], layer, route)
                sums += [y if index + 1 < len(forms) else None, None]
            else:
                y, *saved = call(_operators.linear_saving, y, *layer, form.code, form.clamp, route)
                sums += [*saved, None][:2]
        ctx.save_for_backward(x, *parameters, *sums, *(operands if ctx.casts else ()))
        ctx.forms = forms
        return y.detach() if forms[-1].is_identity else y  # F.linear may give a view, which could not be edited

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        forms, needed, saved = ctx.forms, ctx.needs_input_grad[2:], ctx.saved_tensors
        inputs, sums = saved[: len(needed)], saved[len(needed) :][: 2 * len(forms)]
        with _autocast.disabled(grad):
            if torch.is_grad_enabled():

                def definition(x: Tensor, *parameters: Tensor | None) -> list[Tensor]:
                    return [
                        _definitions.mlp(x, layers_of([_autocast.cast(each, x.dtype) for each in parameters]), forms)
                    ]

                return None, None, *through_definition(definition, inputs, needed, [grad])
            operands = saved[-4 * len(forms) :] if ctx.casts else inputs[1:]
            wide = ctx.casts and grad.dtype == torch.float16 and not sums_in_half()
            return None, None, *_backward(rows(grad), forms, inputs[0], layers_of(operands), sums, needed, wide)


def _backward(
    grad: Tensor,
    forms: Sequence[Form],
    x: Tensor,
    layers: list[Any],
    sums: Sequence[Any],
    needed: Sequence[bool],
    wide: bool,
) -> Gradients:
    """With `wide`, the parameters' gradients are float32."""
    wants = layers_of(needed[1:])

    def through_epilogue(index: int, grads: Sequence[Any], weights: Sequence[Any], wants_result: bool) -> Gradients:
        """The gradients of a layer's two sums and two biases, and its result again.

        The gradient of that result is `grads` times the next layer's `weights`, or `grads[0]` if there are none.
        """
        form, want = forms[index], wants[index]
        saved = [None if each is None else rows(each) for each in sums[2 * index : 2 * index + 2]]
        goes_on = index > 0 or needed[0]
        flags = [goes_on or want[0], saved[1] is not None and (goes_on or want[1]), want[2], want[3], wants_result]
        wanted = mask_of(flags) | WIDE_BIASES * wide
        if weights and weights[1] is None:
            options = (form.code, form.clamp, max(forced.code, AUTO), wanted)
            return spread(call(_operators.linear_backward, grads[0].contiguous(), weights[0], *saved, *options), flags)
        grad = input_gradient(grads, weights) if weights else grads[0]
        return spread(
            call(_operators.elementwise_backward, grad, *saved, None, None, 1, form.code, form.clamp, wanted), flags
        )

    last = len(forms) - 1
    if forms[last].is_identity:
        grad = grad.contiguous()
        current: Gradients = (grad, None, column_sums(grad, wide) if wants[last][2] else None, None)
    else:
        current = through_epilogue(last, [grad], [], False)

    results: Gradients = ()
    for index in range(last, -1, -1):
        want, weights = wants[index], layers[index][:2]
        trains = want[0] or want[1]
        grad_sums, grad_biases = current[:2], current[2:4]
        if index > 0:
            current = through_epilogue(index - 1, grad_sums, weights, trains)
        else:
            grad_x = input_gradient(grad_sums, weights).view(x.shape) if needed[0] else None
            current = (grad_x, rows(x) if trains else None)
        results = (*weight_gradients(grad_sums, current[-1], want[:2], wide), *grad_biases, *results)
        current = current[:-1]  # frees the recomputed activation
    return current[0], *results
