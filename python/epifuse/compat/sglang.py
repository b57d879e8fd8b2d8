"""The elementwise diffusion kernels of SGLang, with its names. These also train, and take float16 and float32.

As there, input that a function does not take raises a `RuntimeError`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

import epifuse
from epifuse._ops import checks
from epifuse._ops.routing import FLOATS

__all__ = [
    "can_use_fused_bias_glu",
    "can_use_fused_bias_silu",
    "can_use_fused_silu_mul",
    "fused_bias_glu",
    "fused_bias_silu",
    "fused_linear_gelu_tanh",
    "fused_packed_silu_mul_bitexact",
    "fused_silu_mul_bitexact",
    "timestep_embedding",
]


class _Refused(RuntimeError, ValueError):
    """What SGLang's callers catch, and what epifuse's do."""


def _run(function: Callable[..., Tensor], *arguments: object, **options: object) -> Tensor:
    try:
        return function(*arguments, **options)
    except (TypeError, ValueError) as error:
        raise _Refused(str(error)) from None


def _takes(x: Tensor, gate: Tensor | None, bias: Tensor | None, dim: int, gated: bool) -> bool:
    try:
        checks.elementwise(x, gate, bias, None, dim, gated)
    except (TypeError, ValueError):
        return False
    return x.dtype in FLOATS


def can_use_fused_bias_silu(x: Tensor, bias: Tensor) -> bool:
    return _takes(x, None, bias, 1, False)


def can_use_fused_bias_glu(x: Tensor, bias: Tensor | None) -> bool:
    return _takes(x, None, bias, 1, True)


def can_use_fused_silu_mul(a: Tensor, b: Tensor) -> bool:
    return b is not None and _takes(a, b, None, -1, True)


def fused_bias_silu(x: Tensor, bias: Tensor) -> Tensor:
    """`silu(x + bias)` on `[B, C, H, W]`, keeping the layout."""
    return _run(epifuse.activate, x, "silu", bias=bias, dim=1)


def fused_bias_glu(x: Tensor, bias: Tensor | None) -> Tensor:
    """`value * silu(gate)` after the bias, split on C with the value first."""
    return _run(epifuse.glu, x, "silu", bias=bias, dim=1)


def fused_silu_mul_bitexact(a: Tensor, b: Tensor) -> Tensor:
    """`silu(a) * b`."""
    return _run(epifuse.glu, (b, a), "silu")


def fused_packed_silu_mul_bitexact(x: Tensor, out: Tensor | None = None) -> Tensor:
    """`silu(a) * b`, where a is the first half of x's last axis."""
    return _run(epifuse.glu, x, "silu", gate_first=True, out=out)


def fused_linear_gelu_tanh(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With eager's bits, unlike SGLang's, so it needs no quality switch."""
    return _run(epifuse.linear, x, weight, bias, activation="gelu_tanh")


def timestep_embedding(
    t: Tensor,
    dim: int,
    flip_sin_to_cos: bool = False,
    downscale_freq_shift: float = 0.0,
    scale: float = 1,
    max_period: float = 10000,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The result is float32, as SGLang's is. `dtype` is accepted and has no effect: t is never rounded."""
    options = {"flip_sin_to_cos": flip_sin_to_cos, "downscale_freq_shift": downscale_freq_shift}
    return _run(epifuse.timestep_embedding, t, dim, scale=scale, max_period=max_period, **options)
