"""The sinusoidal embedding of diffusion models."""

import torch
from torch import Tensor

from epifuse._ops import definitions, operators
from epifuse._ops.operators import call
from epifuse._ops.proofs import EMBEDDING, has_eagers_bits
from epifuse._ops.routing import FLOATS, is_native, needs_grad

_TIME_DTYPES = (*FLOATS, torch.int64, torch.int32, torch.float64, torch.uint8)


def timestep_embedding(
    t: Tensor,
    dim: int,
    *,
    flip_sin_to_cos: bool = False,
    downscale_freq_shift: float = 1.0,
    scale: float = 1.0,
    max_period: float = 10000,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """diffusers' `get_timestep_embedding`, of shape `t.shape + (dim,)`. Only the result is rounded to `dtype`."""
    if not isinstance(t, Tensor):
        raise TypeError(f"t is a {type(t).__name__}, but must be a tensor")
    if not isinstance(dim, int) or dim < 0:
        raise ValueError(f"dim is {dim!r}, but must be an integer from 0 up")
    if dim > 1 and dim // 2 == downscale_freq_shift:
        raise ValueError(f"downscale_freq_shift is {downscale_freq_shift}, but must differ from dim // 2")
    if not max_period > 0:
        raise ValueError(f"max_period is {max_period}, but must be positive")
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype is {dtype}, but must be a floating dtype")

    options = (dim, bool(flip_sin_to_cos), downscale_freq_shift, scale, max_period, dtype)
    if (
        dtype not in FLOATS
        or not is_native(t, dtypes=_TIME_DTYPES)
        or needs_grad(t)
        or not has_eagers_bits(EMBEDDING, torch.float32, t.get_device())
    ):
        return definitions.timestep_embedding(t, *options)
    if t.dim() == 1:
        return call(operators.timestep_embedding, t, *options)
    return call(operators.timestep_embedding, t.reshape(-1), *options).view(*t.shape, dim)
