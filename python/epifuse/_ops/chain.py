"""Runs a chain of linear layers. For backward it saves the input and the pre-activations, and no activation."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from epifuse._ops import autocast, checks, definitions, operators
from epifuse._ops.autograd import Gradients, allow_missing_gradients, apply, spread, through_definition
from epifuse._ops.form import Form, layers_of
from epifuse._ops.operators import call
from epifuse._ops.routing import (
    AUTO,
    as_eager_sees,
    forced,
    is_native,
    needs_grad,
    product_route,
    refuse_forced_hopper,
    sums_in_half,
)


def run_chain(x: Tensor, forms: tuple[Form, ...], *parameters: Tensor | None) -> Tensor:
    """`parameters` has four entries for each form, as `layers_of` reads them."""
    dtype, native = autocast.dtype_for(x), is_native(x, *parameters)
    trains = native and needs_grad(x, *parameters)
    if dtype is not None:
        # Our operators cast every weight in one launch, but know nothing of how that bears on a strided input's
        # product. A compiler that traces a backward pass fuses the casts itself.
        is_traced = trains and (is_dynamo_compiling() or type(x) is not Tensor)
        if not native or is_traced or not x.is_contiguous():
            (x, parameters), dtype = _cast(x, parameters, dtype), None
        elif trains:
            x = autocast.cast(x, dtype)
    if not native:
        _check(x, forms, parameters, False)
        refuse_forced_hopper()
        return definitions.mlp(x, layers_of(parameters), forms)

    route = product_route(x, dtype or x.dtype, parameters[:2])
    if not trains:
        return call(operators.mlp, x, parameters, *_options(forms), route, dtype)
    frozen = 0
    while not needs_grad(x, *parameters[4 * frozen : 4 * frozen + 4]):
        frozen += 1
    if frozen > 0:  # these save nothing
        _check(x, forms, parameters, dtype is not None)
        x = call(operators.mlp, x, parameters[: 4 * frozen], *_options(forms[:frozen]), route, dtype)
    return apply(_Chain, forms[frozen:], route, dtype, x, *parameters[4 * frozen :])[0]


def run_chain_between(
    before: Sequence[Tensor], after: Sequence[Tensor], x: Tensor, forms: tuple[Form, ...], *parameters: Tensor | None
) -> Tensor:
    """The chain's result between others of its dtype along the last axis, written there and not copied."""
    others = (*parameters, *before, *after)
    if not is_native(x, *others) or needs_grad(x, *others):
        return torch.cat([*before, run_chain(x, forms, *parameters), *after], -1)
    dtype = autocast.dtype_for(x)
    if dtype is not None:
        x, parameters = _cast(x, parameters, dtype)
    route = product_route(x, x.dtype, parameters[:2])
    return call(operators.mlp_between, before, after, x, parameters, *_options(forms), route)


def _cast(x: Tensor, parameters: Sequence[Any], dtype: torch.dtype) -> tuple[Tensor, tuple[Any, ...]]:
    return autocast.cast(x, dtype), tuple([autocast.cast_weight(parameter, dtype) for parameter in parameters])


def _options(forms: Sequence[Form]) -> tuple[list[int], list[float]]:
    return [form.code for form in forms], [form.clamp for form in forms]


def _check(x: Tensor, forms: Sequence[Form], parameters: Sequence[Tensor | None], any_float: bool) -> None:
    checks.tensor("x", x)
    depth = x.shape[-1]
    for form, layer in zip(forms, layers_of(parameters), strict=True):
        depth = checks.layer(x, depth, layer, form.gated, any_float)


class _Chain(torch.autograd.Function):
    """Like eager, it keeps x only for the first weight's gradient. Else it keeps zeros of x's shape, which take no
    memory. They are a second result, so that second derivatives can flow back through them to x.
    """

    @staticmethod
    def forward(
        ctx: Any, forms: tuple[Form, ...], route: int, dtype: torch.dtype | None, x: Tensor, *parameters: Any
    ) -> tuple[Tensor, ...]:
        y, *saved = call(operators.mlp_saving, x, as_eager_sees(x, parameters), *_options(forms), route, dtype)
        ctx.forms, ctx.keeps_x = forms, any(ctx.needs_input_grad[4:6])
        kept = x if ctx.keeps_x else x.new_zeros(1).expand(x.shape)
        ctx.save_for_backward(kept, *parameters, *saved)
        allow_missing_gradients(ctx)
        return (y,) if ctx.keeps_x or is_dynamo_compiling() else (y, kept)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_zeros: Tensor | None = None) -> Gradients:
        forms, needed, tensors = ctx.forms, ctx.needs_input_grad[3:], ctx.saved_tensors
        x, parameters, saved = tensors[0], tensors[1 : len(needed)], tensors[len(needed) :]
        if grad is None:
            grads: Gradients = (None,) * len(needed)
        elif torch.is_grad_enabled():
            sums = () if ctx.keeps_x else _first_sums(x, parameters, saved)
            with autocast.disabled(grad):
                grads = through_definition(functools.partial(_again, forms, sums), (x, *parameters), needed, [grad])
        else:
            # cuBLAS can give a float32 weight's gradient with no cast after it.
            wide = grad.dtype == torch.float16 and not sums_in_half()
            options = (*_options(forms), max(forced.code, AUTO), [int(flag) for flag in needed], wide)
            grads = spread(call(operators.mlp_backward, grad, saved, x, parameters, *options), needed)
        if grad_zeros is not None and needed[0]:
            grads = (grad_zeros if grads[0] is None else grads[0] + grad_zeros, *grads[1:])
        return None, None, None, *grads


def _first_sums(x: Tensor, parameters: Sequence[Tensor | None], saved: Sequence[Tensor]) -> Sequence[Tensor]:
    """The first layer's pre-activations, which follow those of its weights that were cast."""
    weights = [weight for weight in parameters[:2] if weight is not None]
    return saved[sum(weight.dtype != x.dtype for weight in weights) :][: len(weights)]


def _again(forms: Sequence[Form], sums: Sequence[Tensor], x: Tensor, *given: Tensor | None) -> list[Tensor]:
    """The definition. With `sums`, x is zeros, and the first layer's pre-activations come in as its biases."""
    parameters = [autocast.cast(each, x.dtype) for each in given]
    for at, value in enumerate(sums, 2):
        bias = parameters[at]
        parameters[at] = value if bias is None else value + (bias - bias.detach())
    return [definitions.mlp(x, layers_of(parameters), forms)]
