"""A batch norm in training, in two steps: PyTorch takes the statistics, and a chain can then hold the rest."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse._compare import inexactness
from epifuse._ops.autograd import Gradients
from epifuse._ops.proofs import unobserved


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight, mean, var)
        ctx.eps = eps
        return torch.native_batch_norm(x, weight, bias, mean, var, False, 0, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight, mean, var = ctx.saved_tensors
        options = mean, (var + ctx.eps).rsqrt(), True, ctx.eps, ctx.needs_input_grad[:3]
        return *torch.ops.aten.native_batch_norm_backward(grad, x, weight, None, None, *options), None, None, None


def normalised(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """The statistics are those of x, and its gradient allows for that."""
    return _Normalised.apply(x, weight.float(), bias.float(), mean, variance, eps)


@functools.cache
def has_eagers_steps(dtypes: tuple[torch.dtype, ...], device: torch.device, rank: int, *key: object) -> bool:
    """For the dtypes of x and the parameters. It has not wherever cuDNN takes the norm, whose order is its own."""
    generator, outcomes = torch.Generator(device).manual_seed(0), []
    with unobserved():
        planar = torch.randn(64, 64, *[8] * (rank - 2), generator=generator, dtype=dtypes[0], device=device)
        for x in planar, planar.movedim(1, -1).contiguous().movedim(-1, 1):
            weight, bias, *running = torch.rand(4, 64, generator=generator, dtype=dtypes[1], device=device)
            ours = [each.clone() for each in running]
            mean, variance = torch.batch_norm_update_stats(x, ours[0], ours[1], 0.1)
            actual = normalised(x, mean, variance, weight, bias, 1e-5)
            expected = F.batch_norm(x, running[0], running[1], weight, bias, True, 0.1, 1e-5)
            outcomes += map(inexactness, (actual, *ours), (expected, *running))
    return not any(outcomes)
