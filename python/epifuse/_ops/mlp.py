"""Runs an MLP. For backward it saves the input and the pre-activations, and no activation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from epifuse._ops import autocast, checks, definitions, operators
from epifuse._ops.autograd import (
    Gradients,
    allow_missing_gradients,
    apply,
    needs_definition,
    recomputing,
    save,
    saved_in,
    spread,
    through_definition,
    with_values,
)
from epifuse._ops.elementwise import run_elementwise
from epifuse._ops.form import Form, layers_of
from epifuse._ops.layout import as_transposed, gets_transposed_gradient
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
from epifuse._torch import is_graph_kept, top_saved_hooks


class Source(NamedTuple):
    """How an MLP's input can be made again, from tensors that are saved anyway."""

    function: Callable[..., Tensor]
    tensors: Sequence[Tensor | None]


def run_mlp(x: Tensor, forms: tuple[Form, ...], *parameters: Tensor | None, source: Source | None = None) -> Tensor:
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
        checks.mlp(x, forms, operands)
        refuse_forced_gemm()
        return definitions.mlp(x, layers_of(operands), forms)

    route = product_route(x, dtype or x.dtype, operands[:2])
    if not trains:
        return call(operators.mlp, x, operands, *_options(forms), route, dtype)
    frozen = 0
    while not needs_grad(x, *weights[4 * frozen : 4 * frozen + 4]):
        frozen += 1
    if frozen > 0:  # these save nothing
        checks.mlp(x, forms, operands)
        x = call(operators.mlp, x, operands[: 4 * frozen], *_options(forms[:frozen]), route, None)
    casts = () if operands is weights else operands[4 * frozen :]
    return apply(_MLP, forms[frozen:], route, casts, None if frozen else source, x, *weights[4 * frozen :])[0]


def run_mlp_between(
    before: Sequence[Tensor], after: Sequence[Tensor], x: Tensor, forms: tuple[Form, ...], *parameters: Tensor | None
) -> Tensor:
    """The MLP's result between others of its dtype along the last axis, written there and not copied."""
    others = (*parameters, *before, *after)
    if not is_native(x, *others) or needs_grad(x, *others) or is_watched():
        return torch.cat([*before, run_mlp(x, forms, *parameters), *after], -1)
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


def _zeros_as(x: Tensor) -> Tensor:
    return x.new_zeros(1).expand(x.shape)


class _MLP(torch.autograd.Function):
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
        kept = x if keeps_x else _zeros_as(x)
        ctx.casts, ctx.sources = len(casts), len(sources)
        ctx.owns_sums = not is_dynamo_compiling() and type(y) is Tensor and top_saved_hooks(False) is None
        ctx.is_transposed = gets_transposed_gradient(x, parameters[0].requires_grad)
        if casts and not any(ctx.needs_input_grad[4:7]):  # each call casts frozen weights anew, and these are not read
            casts = [*(each if each is None else _zeros_as(each) for each in casts[:2]), *casts[2:]]
        unread = _unread(parameters, casts, ctx.needs_input_grad[4])
        save(ctx, (kept, *parameters, *casts, *sources, *sums), [1 + place for place in unread])
        allow_missing_gradients(ctx)
        return (y,) if keeps_x or is_dynamo_compiling() else (y, kept)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_zeros: Tensor | None = None) -> Gradients:
        forms, needed, tensors = ctx.forms, ctx.needs_input_grad[4:], saved_in(ctx)
        x, parameters, rest = tensors[0], tensors[1 : len(needed)], tensors[len(needed) :]
        casts, sources, sums = rest[: ctx.casts], rest[ctx.casts :][: ctx.sources], rest[ctx.casts + ctx.sources :]
        if grad is None:
            grads: Gradients = (None,) * len(needed)
        elif needs_definition(grad):
            with recomputing():
                x = x if ctx.remake is None else x + ctx.remake(*sources)
            with autocast.disabled(grad):
                definition = functools.partial(on_saved_sums, forms, casts, sums)
                grads = through_definition(definition, (x, *parameters), needed, [grad])
        else:
            x = x if ctx.remake is None else ctx.remake(*sources)
            wide = bool(casts) and parameters[0].dtype == torch.float32 and gives_wide_products(grad.dtype, grad.device)
            spends = ctx.owns_sums and not is_dynamo_compiling() and not is_graph_kept()
            options = (*_options(forms), max(forced.code, AUTO), [int(flag) for flag in needed], wide, spends)
            grads = spread(call(operators.mlp_backward, grad, sums, x, casts or parameters, *options), needed)
            if ctx.is_transposed and grads[0] is not None:
                grads = (as_transposed(grads[0]), *grads[1:])
        if grad_zeros is not None and needed[0]:
            grads = (grad_zeros if grads[0] is None else grads[0] + grad_zeros, *grads[1:])
        return None, None, None, None, *grads


def _unread(parameters: Sequence[Any], casts: Sequence[Any], needs_x: bool) -> list[int]:
    """The places, among these and then the casts, of the caller's tensors whose values no gradient depends on."""
    places = []
    for place, parameter in enumerate(parameters):
        is_read = place % 4 < 2 and (place >= 4 or needs_x)
        if parameter is not None and (casts or not is_read):
            places += (
                [place, len(parameters) + place] if casts and casts[place] is parameter and not is_read else [place]
            )
    return places


def on_saved_sums(
    forms: Sequence[Form], casts: Sequence[Any], sums: Sequence[Tensor], x: Tensor, *given: Tensor | None
) -> list[Tensor]:
    """The definition, on the values that were saved. Any other may have changed, and x may be zeros."""
    parameters = [autocast.cast(each, x.dtype) for each in given]
    for place, values in enumerate(casts):
        parameters[place] = None if values is None else with_values(parameters[place], values)  # type: ignore[arg-type]
    left = list(sums)

    def summed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return with_values(F.linear(x, weight, bias), left.pop(0)) if left else F.linear(x, weight, bias)

    for (weight, gate_weight, bias, gate_bias), form in zip(layers_of(parameters), forms, strict=True):
        first = summed(x, weight, bias)
        gate = None if gate_weight is None else summed(x, gate_weight, gate_bias)
        x = definitions.elementwise(first, gate, None, None, -1, form)
    return [x]
