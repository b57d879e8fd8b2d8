"""Calls native operators, and raises what one has left behind as a value: see src/torch/failure.hpp."""

import ctypes
import re
import threading
from collections.abc import Callable
from typing import Any

import torch

from epifuse import _native
from epifuse._torch import call_boxed

_pending, _is_only_thread = ctypes.c_int(), ctypes.c_bool()
if _native.library:
    _pending = ctypes.c_int.from_address(_native.library.epifuse_failures_left())
    _is_only_thread = ctypes.c_bool.from_address(_native.library.epifuse_is_only_thread())
_has_process_group = torch.distributed.is_initialized if torch.distributed.is_available() else bool


class _Carried(threading.local):
    error: BaseException | None = None  # of Python that an operator called. C++ could not carry it whole


carried = _Carried()


def call_native(handle: Any, arguments: tuple[Any, ...], in_pytorch: Callable[[Any], object] | None = None) -> Any:
    """PyTorch's C interface hides its errors, so `in_pytorch` may do the same with the arguments to meet them."""
    _is_only_thread.value = threading.active_count() == 1 and not _has_process_group()  # which has threads of its own
    result = call_boxed(handle, *arguments)
    if _pending.value or carried.error is not None:
        _raise_failure(arguments, in_pytorch)
    return result


def _raise_failure(arguments: tuple[Any, ...], in_pytorch: Callable[[Any], object] | None) -> None:
    """This thread's, if it has one."""
    text = _native.ask("take_failure")
    if carried.error is not None:
        raise vars(carried).pop("error")
    if text is None:
        return
    if text == "interrupted":  # see src/torch/failure.hpp
        raise KeyboardInterrupt
    if text.startswith("epifuse: "):  # see src/core/errors.hpp
        raise ValueError(text)
    if request := re.fullmatch(r"out of memory on (\S+) for (\d+) bytes", text):
        torch.empty(int(request[2]), dtype=torch.uint8, device=request[1])
    if in_pytorch is not None:
        in_pytorch(arguments)
    raise torch.OutOfMemoryError(f"epifuse ran {text}") if request else RuntimeError(text)
