"""Rules for batch norms, whose statistics are given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._ops.routing import FLOATS
from epifuse._patterns.symbols import value_of
from epifuse._program.builder import Builder, need
from epifuse._program.rules.rows import is_dense
from epifuse._program.rules.table import rank_of, rule_for


def suits_our_kernel(x: Tensor, parameters: Sequence[Tensor | None]) -> bool:
    dtypes = {each.dtype for each in parameters if each is not None}
    is_packed = is_dense(x, range(x.dim())) or (x.dim() in (4, 5) and is_dense(x, (0, *range(2, x.dim()), 1)))
    return x.dtype in FLOATS and dtypes in ({x.dtype}, {torch.float32}) and is_packed


def is_cudnns(x: Tensor, parameters: Sequence[Tensor | None]) -> bool:
    suits = x.is_cuda and x.dim() > 2 and x.dtype != torch.bfloat16 and torch.backends.cudnn.enabled
    return suits and all(each is not None and each.dtype == torch.float32 for each in parameters)


@rule_for("batch_norm")
def _batch_norm(
    b: Builder,
    input: fx.Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> int:
    operands = input, running_mean, running_var, weight, bias
    x, *parameters = map(value_of, operands)
    need(training is False and isinstance(eps, float) and None not in operands[1:3] and x.dtype == b.result.dtype)
    need(suits_our_kernel(x, parameters))
    return b.add("batch_norm", [*map(b.tensor, operands)], [is_cudnns(x, parameters), x.dim(), False], [eps])


def _widened(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.float()


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
        ctx.save_for_backward(x, mean, variance, weight)
        ctx.eps = eps
        ctx.set_materialize_grads(False)
        return torch.native_batch_norm(x, _widened(weight), _widened(bias), mean, variance, False, 0.0, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        (x, mean, variance, weight), needed = ctx.saved_tensors, [ctx.needs_input_grad[place] for place in (0, 3, 4)]
        statistics = mean, (variance + ctx.eps).rsqrt()
        found = torch.ops.aten.native_batch_norm_backward(
            grad, x, _widened(weight), None, None, *statistics, True, ctx.eps, needed
        )
        grad_x, *others = (each if is_needed else None for each, is_needed in zip(found, needed, strict=True))
        return grad_x, None, None, *others, None


def normalised(x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    """By x's own statistics, which its gradient therefore goes through."""
    return _Normalised.apply(x, mean, variance, weight, bias, eps)


@rule_for(normalised)
def _normalised(b: Builder, *arguments: Any) -> int:
    return b.add("batch_norm", [*map(b.tensor, arguments[:5])], [False, rank_of(arguments[0]), True], arguments[5:])
