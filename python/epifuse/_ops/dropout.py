"""Eager's dropout in two parts: drawing its mask, and applying that, which a generated kernel can take in."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse._ops import operators, overrides
from epifuse._ops.proofs import unobserved
from epifuse._ops.routing import FLOATS, is_native
from epifuse._torch import dropout_from

_BLOCK, _VECTOR_BYTES = 256, 16  # of eager's kernel


@functools.cache
def _most_blocks(device: torch.device) -> int:
    gpu = torch.cuda.get_device_properties(device)
    return gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // _BLOCK)


def draw_mask(x: Tensor, p: float) -> Tensor:
    """True where dropout keeps an element. It moves the generator on as far as dropout does."""
    size = x.numel()
    is_whole_vectors = x.is_contiguous() and not (x.data_ptr() | size * x.element_size()) % _VECTOR_BYTES
    suits = x.is_cuda and is_whole_vectors and 0 < size < 2**31 and is_native(x)
    if not suits or torch.cuda.is_current_stream_capturing():
        return torch.native_dropout(x.detach(), p, True)[1]
    return _drawn_from(torch.cuda.default_generators[x.get_device()], x, p)


def draw_mask_for_new(shape: Sequence[int], dtype: torch.dtype, device: torch.device, p: float) -> Tensor:
    """For a new, contiguous tensor, which need not have been worked out yet."""
    return draw_mask(torch.empty(shape, dtype=dtype, device=device), p)


def _drawn_from(generator: torch.Generator, x: Tensor, p: float) -> Tensor:
    size, seed, offset = x.numel(), generator.initial_seed(), generator.get_offset()
    blocks = min(-(-size // _BLOCK), _most_blocks(x.device))
    generator.set_offset(offset + 4 * -(-size // (4 * _BLOCK * blocks)))
    signed_seed = seed - 2**64 * (seed >= 2**63)
    return operators.call(operators.dropout_mask, x, 1 - p, signed_seed, offset, blocks).view(torch.bool)


class _Dropped(torch.autograd.Function):
    """Laid out as eager's dropout is, in both directions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.scale = scale
        ctx.set_materialize_grads(False)
        return x * mask * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        return torch.ops.aten.native_dropout_backward(grad, *ctx.saved_tensors, ctx.scale), None, None


def dropped(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return _Dropped.apply(x, mask, scale)


def scale_of(p: float) -> float:
    """Eager rounds the chance of keeping first."""
    return 1 / ctypes.c_float(1 - p).value


@functools.cache
def _matches_eager(dtype: torch.dtype, device: torch.device) -> bool:
    """On generators of our own, since other threads may be drawing from PyTorch's."""
    ours, eagers = (torch.Generator(device).manual_seed(1) for _ in range(2))
    threads, p = _BLOCK * _most_blocks(device), 0.3

    def agree_on(size: int) -> bool:
        x = torch.linspace(1, 2, size, dtype=torch.float32, device=device).to(dtype)
        actual, expected = dropped(x, _drawn_from(ours, x, p), scale_of(p)), dropout_from(x, 1 - p, eagers)[0]
        return actual.equal(expected) and ours.get_offset() == eagers.get_offset()

    with operators.uncounted():
        return all(map(agree_on, [8, 1000, *(rounds * threads + 8 for rounds in (1, 4, 8, 12))]))


def has_eagers_masks(dtype: torch.dtype, device: torch.device) -> bool:
    """Releases differ in how they deal out the draws."""
    if any("dropout" in each for each in overrides.overridden()):
        return False
    with unobserved():
        return dtype in FLOATS and not torch.cuda.is_current_stream_capturing() and _matches_eager(dtype, device)
