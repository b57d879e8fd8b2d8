"""Eager's dropout in two parts: drawing its mask, and applying that, which a generated kernel can take in."""

import ctypes
import functools

import torch
from torch import Tensor

from epifuse._ops import operators
from epifuse._ops.proofs import unobserved
from epifuse._ops.routing import FLOATS, is_native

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
    generator = torch.cuda.default_generators[x.get_device()]
    seed, offset = generator.initial_seed(), generator.get_offset()
    blocks = min(-(-size // _BLOCK), _most_blocks(x.device))
    generator.set_offset(offset + 4 * -(-size // (4 * _BLOCK * blocks)))
    signed_seed = seed - 2**64 * (seed >= 2**63)
    return operators.call(operators.dropout_mask, x, 1 - p, signed_seed, offset, blocks).view(torch.bool)


def dropped(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return torch.ops.aten.native_dropout_backward(x, mask, scale)


def scale_of(p: float) -> float:
    """Eager rounds the chance of keeping first."""
    return 1 / ctypes.c_float(1 - p).value


@functools.cache
def _matches_eager(dtype: torch.dtype, device: torch.device) -> bool:
    generator, threads, p = torch.cuda.default_generators[device.index], _BLOCK * _most_blocks(device), 0.3
    start = generator.get_offset()

    def agree_on(size: int) -> bool:
        x = torch.linspace(1, 2, size, dtype=torch.float32, device=device).to(dtype)
        generator.set_offset(start)
        expected, end = torch.dropout(x, p, True), generator.get_offset()
        generator.set_offset(start)
        return dropped(x, draw_mask(x, p), scale_of(p)).equal(expected) and generator.get_offset() == end

    try:
        with operators.uncounted():
            return all(map(agree_on, [8, 1000, *(rounds * threads + 8 for rounds in (1, 4, 8, 12))]))
    finally:
        generator.set_offset(start)


def has_eagers_masks(dtype: torch.dtype, device: torch.device) -> bool:
    """Releases differ in how they deal out the draws."""
    with unobserved():
        return dtype in FLOATS and not torch.cuda.is_current_stream_capturing() and _matches_eager(dtype, device)
