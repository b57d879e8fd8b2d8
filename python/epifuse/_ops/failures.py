"""Raises what an operator has left behind as a value: see src/torch/failure.hpp."""

import ctypes
import re
from collections.abc import Callable

import torch

from epifuse import _native

pending = ctypes.c_int.from_address(_native.library.epifuse_failures_left()) if _native.library else ctypes.c_int()


def raise_failure(in_pytorch: Callable[[], object] | None = None) -> None:
    """This thread's, if it has one. PyTorch's C interface hides its errors, so Python does the same to meet them."""
    text = _native.ask("take_failure")
    if text is None:
        return
    if text.startswith("epifuse: "):  # see src/core/errors.hpp
        raise ValueError(text)
    if request := re.fullmatch(r"out of memory on (\S+) for (\d+) bytes", text):
        torch.empty(int(request[2]), dtype=torch.uint8, device=request[1])
    if in_pytorch is not None:
        in_pytorch()
    raise torch.OutOfMemoryError(f"epifuse ran {text}") if request else RuntimeError(text)
