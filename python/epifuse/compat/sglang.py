"""The elementwise diffusion kernels of SGLang, with its names. These also train, and take float16 and float32.

As there, input that a function does not take raises a `RuntimeError`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import epifuse
from epifuse._ops import checks
from epifuse._ops.routing import FLOATS, HALVES

__all__ = [
    "can_use_fused_bias_glu",
    "can_use_fused_bias_silu",
    "can_use_fused_silu_mul",
    "can_use_linear_gelu",
    "can_use_linear_gelu_static",
    "fused_bias_glu",
    "fused_bias_silu",
    "fused_gelu_active",
    "fused_linear_gelu_tanh",
    "fused_packed_silu_mul_bitexact",
    "fused_silu_mul_bitexact",
    "mark_fused_gelu_site",
    "mount_fused_linear_gelu",
    "timestep_embedding",
    "unmount_fused_linear_gelu",
]

# Those that SGLang's own helpers set, so that the two can be mixed.
_LINEAR, _IS_MOUNTED = "_sgl_fused_gelu_linear_attr", "_sgl_fused_gelu_enabled"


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


def can_use_linear_gelu_static(linear: Any) -> bool:
    """Whether the layer's result is no more than its 16-bit weight's product plus its bias, wherever those are."""
    weight, bias, method = (getattr(linear, name, None) for name in ("weight", "bias", "quant_method"))
    is_quantised = getattr(linear, "quant_config", None) is not None or not (
        method is None or any(kind.__name__ == "UnquantizedLinearMethod" for kind in type(method).__mro__)
    )
    gathers = getattr(linear, "gather_output", False) and getattr(linear, "tp_size", 1) > 1
    if is_quantised or gathers or getattr(linear, "skip_bias_add", False) or weight is None or bias is None:
        return False
    return weight.dim() == 2 and weight.dtype in HALVES and bias.dtype == weight.dtype


def can_use_linear_gelu(linear: Any, x: Tensor) -> bool:
    """And whether x is on a GPU, in the weight's dtype. Unlike SGLang's, it says yes on RTX 50 cards too."""
    return isinstance(x, Tensor) and x.is_cuda and can_use_linear_gelu_static(linear) and x.dtype == linear.weight.dtype


def mark_fused_gelu_site(module: nn.Module, linear_attr: str) -> None:
    """Says that the module's layer of this name is followed by tanh GELU. The site starts unmounted."""
    setattr(module, _LINEAR, linear_attr)
    setattr(module, _IS_MOUNTED, False)


def fused_gelu_active(module: nn.Module) -> bool:
    return bool(getattr(module, _IS_MOUNTED, False))


def _sites_in(root: nn.Module) -> list[nn.Module]:
    return [module for module in root.modules() if hasattr(module, _LINEAR)]


def mount_fused_linear_gelu(root: nn.Module) -> bool:
    """Mounts every marked site, or if one cannot be fused unmounts them all. Returns whether any is now mounted."""
    sites = _sites_in(root)
    are_fit = all(can_use_linear_gelu_static(getattr(site, getattr(site, _LINEAR), None)) for site in sites)
    for site in sites:
        setattr(site, _IS_MOUNTED, are_fit)
    return are_fit and bool(sites)


def unmount_fused_linear_gelu(root: nn.Module) -> None:
    for site in _sites_in(root):
        setattr(site, _IS_MOUNTED, False)


def timestep_embedding(
    t: Tensor,
    dim: int,
    flip_sin_to_cos: bool = False,
    downscale_freq_shift: float = 0.0,
    scale: float = 1,
    max_period: float = 10000,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The result is float32, as SGLang's is. Unless t is float32 or 16-bit floats, it is first cast to `dtype`."""
    t = t.to(dtype) if isinstance(t, Tensor) and t.dtype not in FLOATS else t
    options = {"flip_sin_to_cos": flip_sin_to_cos, "downscale_freq_shift": downscale_freq_shift}
    return _run(epifuse.timestep_embedding, t, dim, scale=scale, max_period=max_period, **options)
