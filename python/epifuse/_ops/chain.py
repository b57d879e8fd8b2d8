"""Runs a chain of linear layers. For backward it saves the input and the pre-activations, and no activation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from epifuse._ops import autocast, checks, definitions, operators
from epifuse._ops.autograd import Gradients, allow_missing_gradients, apply, spread, through_definition, top_saved_hooks
from epifuse._ops.elementwise import run_elementwise
from epifuse._ops.form import Form, layers_of
from epifuse._ops.operators import call
from epifuse._ops.routing import (
    AUTO,
    FLOATS,
    as_eager_sees,
    forced,
    gives_wide_products,
    is_native,
    is_watched,
    needs_grad,
    product_route,
    refuse_forced_gemm,
)

_is_graph_kept = torch._C._autograd._get_current_graph_task_keep_graph


class Source(NamedTuple):
    """How a chain's input can be made again, from tensors that are saved anyway."""

    function: Callable[..., Tensor]
    tensors: Sequence[Tensor | None]


def run_chain(x: Tensor, forms: tuple[Form, ...], *parameters: Tensor | None, source: Source | None = None) -> Tensor:
    """`parameters` has four entries for each form, as `layers_of` reads them. With a `source`, x is not saved."""
    dtype, native = autocast.dtype_for(x), is_native(x, *parameters)
    if native and is_watched():
        return _with_products_in_view(x, forms, parameters)
    trains = native and needs_grad(x, *parameters)
    operands: Sequence[Any] = parameters
    weights = operands
    # The operator can cast for itself, but knows nothing of how that bears on a strided input's product.
    if dtype is not None and (trains or not native or not x.is_contiguous() or _has_narrow(parameters)):
        (x, weights, operands), dtype = autocast.operands_of(x, dtype, parameters, native), None
    if not native:
        checks.chain(x, forms, operands)
        refuse_forced_gemm()
        return definitions.mlp(x, layers_of(operands), forms)

    route = product_route(x, dtype or x.dtype, operands[:2])
    if not trains:
        return call(operators.mlp, x, operands, *_options(forms), route, dtype)
    frozen = 0
    while not needs_grad(x, *weights[4 * frozen : 4 * frozen + 4]):
        frozen += 1
    if frozen > 0:  # these save nothing
        checks.chain(x, forms, operands)
        x = call(operators.mlp, x, operands[: 4 * frozen], *_options(forms[:frozen]), route, None)
    casts = () if operands is weights else operands[4 * frozen :]
    return apply(_Chain, forms[frozen:], route, casts, None if frozen else source, x, *weights[4 * frozen :])[0]


def run_chain_between(
    before: Sequence[Tensor], after: Sequence[Tensor], x: Tensor, forms: tuple[Form, ...], *parameters: Tensor | None
) -> Tensor:
    """The chain's result between others of its dtype along the last axis, written there and not copied."""
    others = (*parameters, *before, *after)
    if not is_native(x, *others) or needs_grad(x, *others) or is_watched():
        return torch.cat([*before, run_chain(x, forms, *parameters), *after], -1)
    dtype = autocast.dtype_for(x)
    operands: Sequence[Any] = parameters
    if dtype is not None:
        x, _, operands = autocast.operands_of(x, dtype, parameters, True)
    route = product_route(x, x.dtype, operands[:2])
    return call(operators.mlp_between, before, after, x, operands, *_options(forms), route)


def _has_narrow(parameters: Sequence[Tensor | None]) -> bool:
    """Such as float8, which only PyTorch casts."""
    return any([each is not None and each.dtype not in FLOATS for each in parameters])  # noqa: C419


def _with_products_in_view(x: Tensor, forms: Sequence[Form], parameters: Sequence[Tensor | None]) -> Tensor:
    for (weight, gate_weight, bias, gate_bias), form in zip(layers_of(parameters), forms, strict=True):
        gate, x = None if gate_weight is None else F.linear(x, gate_weight, gate_bias), F.linear(x, weight, bias)
        x = x if form.is_identity else run_elementwise(x, gate, None, None, -1, form)
    return x


def _options(forms: Sequence[Form]) -> tuple[list[int], list[float]]:
    return [form.code for form in forms], [form.clamp for form in forms]


class _Chain(torch.autograd.Function):
    """Like eager, it needs x only for the first weight's gradient. Unless it keeps x, it keeps zeros of x's shape,
    which take no memory. They are a second result, so that second derivatives can flow back through them to x.
    """

    @staticmethod
    def forward(
        ctx: Any,
        forms: tuple[Form, ...],
        route: int,
        casts: Sequence[Any],
        source: Source | None,
        x: Tensor,
        *parameters: Any,
    ) -> tuple[Tensor, ...]:
        """`casts` are the parameters in x's dtype, if they need that."""
        y, *sums = call(operators.mlp_saving, x, as_eager_sees(x, casts or parameters), *_options(forms), route)
        ctx.forms, ctx.needs_x = forms, any(ctx.needs_input_grad[5:7])
        ctx.remake, sources = source if source and ctx.needs_x else (None, ())
        keeps_x = ctx.needs_x and ctx.remake is None
        kept = x if keeps_x else x.new_zeros(1).expand(x.shape)
        ctx.casts, ctx.sources = len(casts), len(sources)
        ctx.owns_sums = not is_dynamo_compiling() and type(y) is Tensor and top_saved_hooks(False) is None
        ctx.save_for_backward(kept, *parameters, *casts, *sources, *sums)
        allow_missing_gradients(ctx)
        return (y,) if keeps_x or is_dynamo_compiling() else (y, kept)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_zeros: Tensor | None = None) -> Gradients:
        forms, needed, tensors = ctx.forms, ctx.needs_input_grad[4:], ctx.saved_tensors
        x, parameters, rest = tensors[0], tensors[1 : len(needed)], tensors[len(needed) :]
        casts, sources, sums = rest[: ctx.casts], rest[ctx.casts :][: ctx.sources], rest[ctx.casts + ctx.sources :]
        if grad is None:
            grads: Gradients = (None,) * len(needed)
        elif torch.is_grad_enabled():
            x = x if ctx.remake is None else x + ctx.remake(*sources)
            first = () if ctx.needs_x else sums[: 1 if parameters[1] is None else 2]
            with autocast.disabled(grad):
                grads = through_definition(functools.partial(_again, forms, first), (x, *parameters), needed, [grad])
        else:
            x = x if ctx.remake is None else ctx.remake(*sources)
            wide = bool(casts) and parameters[0].dtype == torch.float32 and gives_wide_products(grad)
            spends = ctx.owns_sums and not is_dynamo_compiling() and not _is_graph_kept()
            options = (*_options(forms), max(forced.code, AUTO), [int(flag) for flag in needed], wide, spends)
            grads = spread(call(operators.mlp_backward, grad, sums, x, casts or parameters, *options), needed)
        if grad_zeros is not None and needed[0]:
            grads = (grad_zeros if grads[0] is None else grads[0] + grad_zeros, *grads[1:])
        return None, None, None, None, *grads


def _again(forms: Sequence[Form], sums: Sequence[Tensor], x: Tensor, *given: Tensor | None) -> list[Tensor]:
    """The definition. With `sums`, x is zeros, and the first layer's pre-activations come in as its biases."""
    parameters = [autocast.cast(each, x.dtype) for each in given]
    for at, value in enumerate(sums, 2):
        bias = parameters[at]
        parameters[at] = value if bias is None else value + (bias - bias.detach())
    return [definitions.mlp(x, layers_of(parameters), forms)]
