"""Copies that PyTorch makes slowly."""

import torch
from torch import Tensor

from epifuse._ops import operators
from epifuse._ops.operators import call
from epifuse._ops.routing import is_native, needs_grad


def contiguous(tensor: Tensor) -> Tensor:
    """A transposed sequence is copied several times faster than PyTorch does it."""
    if torch.compiler.is_dynamo_compiling() or tensor.is_contiguous() or needs_grad(tensor) or not is_native(tensor):
        return tensor.contiguous()
    return call(operators.contiguous, tensor)
