"""Bias, activation and gate in one pass."""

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
from epifuse._ops.form import Form, Operand, OptionalOperand, form_of, gated_operands
from epifuse._ops.layout import as_eager_lays_out
from epifuse._ops.operators import call
from epifuse._ops.proofs import are_proved, in_generated_kernels
from epifuse._ops.routing import is_native, is_pipelined, needs_grad


def activate(x: Tensor, activation: str, *, bias: Tensor | None = None, dim: int = -1) -> Tensor:
    """`activation(x + bias)`, with `bias` along `dim`."""
    form = form_of(activation)
    return run_elementwise(x, None, bias, None, dim, form, None, are_proved((form,), x))


def glu(
    x: Operand,
    activation: str,
    *,
    bias: OptionalOperand = None,
    dim: int = -1,
    gate_first: bool = False,
    value_activation: str = "identity",
    clamp: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`value_activation(value) * activation(gate)`, after the bias and bounded to `±clamp`.

    `x` and `bias` are packed along `dim`, value half first unless `gate_first`, or are `(value, gate)` pairs.
    `out` gets the result, and is refused when a gradient is needed.
    """
    form = form_of(activation, True, gate_first, value_activation, clamp)
    x, gate, bias, gate_bias = gated_operands("x", x, bias, dim, gate_first)
    return run_elementwise(x, gate, bias, gate_bias, dim, form, out, are_proved((form,), x))


def run_elementwise(
    x: Tensor,
    gate: Tensor | None,
    bias: Tensor | None,
    gate_bias: Tensor | None,
    dim: int,
    form: Form,
    out: Tensor | None = None,
    is_proved: bool = True,
) -> Tensor:
    if (bias is not None or gate_bias is not None) and autocast.dtype_for(x) is not None:
        bias, gate_bias = autocast.cast(bias, x.dtype), autocast.cast(gate_bias, x.dtype)
    native = is_proved and is_native(x, gate, bias, gate_bias, out)
    if not native:
        checks.operand("out", out, x, checks.elementwise(x, gate, bias, gate_bias, dim, form.gated))
    trains = needs_grad(x, gate, bias, gate_bias, out)
    if trains and out is not None:
        raise ValueError("out is given, but must be None when a gradient is needed")

    if not native:
        operands = x, gate, bias, gate_bias, dim, form
        result = (
            definitions.elementwise(*operands)
            if is_proved
            else in_generated_kernels(definitions.elementwise, *operands)
        )
        return result if out is None else out.copy_(result)
    if (
        trains
        and is_pipelined()
        and (bias is not None or gate_bias is not None or x.is_leaf or (gate is not None and gate.is_leaf))
    ):
        return definitions.elementwise(x, gate, bias, gate_bias, dim, form)
    if trains:
        return apply(_Elementwise, x, gate, bias, gate_bias, dim, form)
    if out is None:
        return call(operators.elementwise, x, gate, bias, gate_bias, dim, form.code, form.clamp)
    call(operators.elementwise_out, x, gate, bias, gate_bias, dim, form.code, form.clamp, out)
    if not torch.compiler.is_dynamo_compiling():
        torch.autograd.graph.increment_version(out)
    return out


class _Elementwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor | None, bias: Tensor | None, gate_bias: Tensor | None, dim: int, form: Form
    ) -> Tensor:
        ctx.save_for_backward(x, gate, bias, gate_bias)
        ctx.dim, ctx.form = dim, form
        allow_missing_gradients(ctx)
        return call(operators.elementwise, x, gate, bias, gate_bias, dim, form.code, form.clamp)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        if grad is None:
            return (None,) * 6
        saved, needed, dim, form = ctx.saved_tensors, ctx.needs_input_grad[:4], ctx.dim, ctx.form
        if needs_definition(grad):

            def definition(*inputs: Any) -> list[Tensor]:
                return [definitions.elementwise(*inputs, dim=dim, form=form)]  # type: ignore[misc]

            return *through_definition(definition, saved, needed, [grad]), None, None
        grads = call(operators.elementwise_backward, grad, *saved, dim, form.code, form.clamp, mask_of(needed))
        operands = saved[:1] if saved[1] is None else saved[:2]
        return *as_eager_lays_out(spread(grads, needed), grad, operands, dim, form), None, None
