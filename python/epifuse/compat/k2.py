"""The Swoosh functions of k2 that Zipformer and ZipVoice call. They compute and return float32, whatever comes in."""

import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor

from epifuse._activations import ACTIVATIONS, SWOOSH_LEAK, SWOOSH_SHIFTS
from epifuse._ops import operators
from epifuse._ops.autograd import Gradients, allow_missing_gradients, apply, are_plain
from epifuse._ops.elementwise import activate
from epifuse._ops.operators import call
from epifuse._ops.routing import is_native, needs_grad

__all__ = [
    "install",
    "swoosh",
    "swoosh_l",
    "swoosh_l_forward",
    "swoosh_l_forward_and_deriv",
    "swoosh_r",
    "swoosh_r_forward",
    "swoosh_r_forward_and_deriv",
]

_NAMES = {"SwooshL": "swoosh_l", "SwooshR": "swoosh_r"}


def install() -> None:
    """Registers this module as `k2`, which is how ZipVoice finds it. Refuses if the real k2 is installed."""
    this = sys.modules[__name__]
    if sys.modules.get("k2") is this:
        return
    if sys.modules.get("k2") is not None or importlib.util.find_spec("k2") is not None:
        raise RuntimeError("k2 is installed, and epifuse's stand-in would hide the rest of it: use one or the other")
    sys.modules["k2"] = this


def swoosh(x: Tensor, name: str) -> Tensor:
    """`"SwooshL"` or `"SwooshR"`, in x's own dtype."""
    if name not in _NAMES:
        raise ValueError(f"name is {name!r}, but must be 'SwooshL' or 'SwooshR'")
    return activate(x, _NAMES[name])


def swoosh_l(x: Tensor, dropout_prob: float = 0.0) -> Tensor:
    """Differentiable, saving one byte an element. Dropout applies only if x needs a gradient."""
    return _differentiable(x, "swoosh_l", dropout_prob)


def swoosh_r(x: Tensor, dropout_prob: float = 0.0) -> Tensor:
    """Differentiable, saving one byte an element. Dropout applies only if x needs a gradient."""
    return _differentiable(x, "swoosh_r", dropout_prob)


def swoosh_l_forward(x: Tensor) -> Tensor:
    """With no backward."""
    return _forward(x, "swoosh_l", False)[0]


def swoosh_r_forward(x: Tensor) -> Tensor:
    """With no backward."""
    return _forward(x, "swoosh_r", False)[0]


def swoosh_l_forward_and_deriv(x: Tensor) -> tuple[Tensor, ...]:
    """The result and its unquantised derivative."""
    return _forward(x, "swoosh_l", True)


def swoosh_r_forward_and_deriv(x: Tensor) -> tuple[Tensor, ...]:
    """The result and its unquantised derivative."""
    return _forward(x, "swoosh_r", True)


def _has_kernel(x: Tensor) -> bool:
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}, but must be a tensor")
    return x.dim() > 0 and is_native(x)


def _forward(x: Tensor, activation: str, with_derivative: bool) -> tuple[Tensor, ...]:
    if _has_kernel(x):
        return tuple(call(operators.k2_swoosh, x.detach(), None, activation == "swoosh_r", 0.0, with_derivative))
    x = x.detach().float()
    y = ACTIVATIONS[activation](x)
    return (y, torch.sigmoid(x - SWOOSH_SHIFTS[activation]) - SWOOSH_LEAK) if with_derivative else (y,)


def _differentiable(x: Tensor, activation: str, dropout: float) -> Tensor:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout_prob is {dropout}, but must be from 0 to 1")
    if not _has_kernel(x):
        return torch.nn.functional.dropout(ACTIVATIONS[activation](x.float()), dropout, x.requires_grad)
    # Reentrant checkpointing runs its first forward under no_grad, so grad mode must not decide whether to drop.
    if not (needs_grad(x) or (x.requires_grad and dropout > 0)):
        return _forward(x, activation, False)[0]
    # Drawn on the device, it follows torch.manual_seed, checkpointing and CUDA graphs, with no host sync.
    seed = torch.randint(2**62, (1,), device=x.device)
    return apply(_Swoosh, x, seed, activation == "swoosh_r", dropout)


class _Swoosh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seed: Tensor, right: bool, dropout: float) -> Tensor:
        y, codes = call(operators.k2_swoosh, x, seed, right, dropout, False)
        ctx.save_for_backward(codes)
        ctx.dropout, ctx.dtype = dropout, x.dtype
        allow_missing_gradients(ctx)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        if grad is None:
            return (None,) * 4
        if torch.is_grad_enabled():
            raise RuntimeError(
                "k2's Swoosh saves only its first derivative: use swoosh(x, name) with create_graph=True"
            )
        seed = grad if are_plain([grad]) else torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
        found = call(operators.k2_swoosh_backward, seed, *ctx.saved_tensors, ctx.dropout, ctx.dtype)
        return found if seed is grad else (grad * found).to(ctx.dtype), None, None, None
