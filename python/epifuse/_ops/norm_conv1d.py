"""A norm over channels, then a depthwise convolution along time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse._ops import autocast, checks, definitions, operators
from epifuse._ops.autograd import (
    Gradients,
    allow_missing_gradients,
    apply,
    mask_of,
    needs_definition,
    spread,
    through_definition,
)
from epifuse._ops.operators import call
from epifuse._ops.routing import FLOATS, is_native, is_watched, needs_grad

NORMS = (None, "layer", "rms")
MAX_TAPS = 31


def norm_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: str | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """A `"layer"` or `"rms"` norm, or none, then a depthwise convolution along T with zero padding of k // 2.

    `x` and the result are `[B, T, C]`, and `weight` is `[C, 1, k]` with k odd.
    """
    return run_norm_conv1d(x, weight, bias, norm_weight, norm_bias, norm, eps)[0]


def run_norm_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    norm: str | None,
    eps: float,
    with_residual: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the result and x. With `with_residual`, what reaches that x in backward is added inside our kernel."""
    cast_to = autocast.dtype_for(x)
    parameters = (weight, bias, norm_weight, norm_bias)
    has_kernel = (
        is_native(x, *parameters)
        and x.is_cuda
        and not is_watched()
        and suits_the_kernel(x, parameters, norm, cast_to is not None)
    )
    if not has_kernel:
        _check(x, *parameters, norm, cast_to is not None)
        return definitions.norm_conv1d(x, *parameters, norm, eps, cast_to or x.dtype), x

    dtype = cast_to or x.dtype
    fits = x.dtype in (dtype, torch.float32)
    arguments = (x if fits else x.float(), *parameters, NORMS.index(norm), eps, dtype)
    if not needs_grad(x, *parameters):
        return call(operators.norm_conv1d, *arguments)[0], x
    if with_residual and fits and x.requires_grad and not torch.compiler.is_dynamo_compiling():
        return apply(_NormConv1d, *arguments, True)
    return apply(_NormConv1d, *arguments, False)[0], x


def suits_the_kernel(x: Tensor, parameters: Sequence[Any], norm: str | None, any_float: bool) -> bool:
    """The operator checks the shapes."""
    weight, bias = parameters[:2]
    if norm not in NORMS or weight is None or weight.ndim != 3 or weight.shape[2] > MAX_TAPS:
        return False
    for parameter in parameters:
        if parameter is not None and parameter.dtype not in FLOATS:
            return False
    return any_float or (weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype))


def _check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    norm: str | None,
    any_float: bool,
) -> None:
    if norm not in NORMS:
        raise ValueError(f"norm is {norm!r}, but must be None, 'layer' or 'rms'")
    if norm is None and not (norm_weight is None and norm_bias is None):
        raise ValueError("norm_weight or norm_bias is given, but norm is None")
    checks.tensor("x", x, 3)
    checks.tensor("weight", weight, 3)
    channels, taps = x.shape[2], weight.shape[2]
    if not torch.jit.is_tracing() and taps % 2 == 0:
        raise ValueError(f"weight has {taps} taps, but must have an odd number")
    checks.operand("weight", weight, x, [channels, 1, taps], any_float)
    checks.operand("bias", bias, x, [channels], any_float)
    checks.operand("norm_weight", norm_weight, x, [channels], True)
    checks.operand("norm_bias", norm_bias, x, [channels], True)


class _NormConv1d(torch.autograd.Function):
    """Takes the operator's arguments, then whether to return x as well."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        y, statistics = call(operators.norm_conv1d, *arguments[:8])
        ctx.save_for_backward(statistics, *arguments[:5])
        ctx.norm, ctx.eps, ctx.dtype = arguments[5:8]
        allow_missing_gradients(ctx)
        return (y, arguments[0]) if arguments[8] else (y,)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_residual: Tensor | None = None) -> Gradients:
        if grad is None:
            return grad_residual, *[None] * 8
        (statistics, *inputs), needed = ctx.saved_tensors, ctx.needs_input_grad[:5]
        if needs_definition(grad, grad_residual):

            def definition(*operands: Any) -> list[Tensor]:
                y = definitions.norm_conv1d(*operands, norm=NORMS[ctx.norm], eps=ctx.eps, dtype=ctx.dtype)  # type: ignore[misc]
                return [y, operands[0]]

            with autocast.disabled(grad):
                return *through_definition(definition, inputs, needed, [grad, grad_residual]), None, None, None, None
        grads = call(
            operators.norm_conv1d_backward, grad, grad_residual, statistics, *inputs, ctx.norm, mask_of(needed)
        )
        return *spread(grads, needed), None, None, None, None
