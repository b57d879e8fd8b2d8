"""Autocast, which our operators know nothing of: operands are cast before they get there."""

import contextlib
from typing import TypeVar

import torch
from torch import Tensor

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)


def dtype_for(x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would cast x for a linear layer, if it is on."""
    if not torch._C._is_any_autocast_enabled() or not isinstance(x, Tensor):
        return None
    device = x.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on and x.dtype != torch.float64 else None


def cast(tensor: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    if isinstance(tensor, Tensor) and tensor.dtype not in (dtype, torch.float64) and tensor.is_floating_point():
        return tensor.to(dtype)
    return tensor


def disabled(x: Tensor) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if dtype_for(x) is None else torch.autocast(x.device.type, enabled=False)
