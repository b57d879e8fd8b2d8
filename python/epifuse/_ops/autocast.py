"""Autocast, which our operators know nothing of: operands are cast before they get there."""

import contextlib
from typing import TypeVar

import torch
from torch import Tensor

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)
_CACHES_WITH_GRADIENT = torch.__version__ >= "2.11"


def dtype_for(x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would cast x for a linear layer, if it is on."""
    if not isinstance(x, Tensor):
        return None
    device = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    is_on = (device in ("cuda", "cpu") or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on and x.dtype != torch.float64 else None


def cast(tensor: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    if isinstance(tensor, Tensor) and tensor.dtype not in (dtype, torch.float64) and tensor.is_floating_point():
        return tensor.to(dtype)
    return tensor


def cast_weight(weight: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    """A cast that autocast would cache needs a gradient even under no_grad, and that decides how eager multiplies."""
    if (
        torch.is_grad_enabled()
        or not _CACHES_WITH_GRADIENT
        or torch.compiler.is_dynamo_compiling()
        or not isinstance(weight, Tensor)
    ):
        return cast(weight, dtype)
    is_cached = (
        weight.dtype == torch.float32 and weight.is_leaf and not weight._is_view() and torch.is_autocast_cache_enabled()
    )
    with torch.set_grad_enabled(is_cached and not torch.is_inference_mode_enabled()):
        return cast(weight, dtype)


def disabled(x: Tensor) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if dtype_for(x) is None else torch.autocast(x.device.type, enabled=False)
