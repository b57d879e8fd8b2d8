"""CUDA fails a wait for the whole device while any stream is captured. So those of other threads wait for us first."""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from unittest import mock

import torch

from epifuse._torch import DEVICE_SYNCS, extension

Result = TypeVar("Result")

_turn = threading.RLock()
_CALLERS = {
    getattr(module, name).__code__
    for module in (torch.cuda, torch.accelerator)
    for name in ("synchronize", "empty_cache")
}


def _in_its_turn(sync: Callable[..., Any]) -> Callable[..., Any]:
    def wait_then_sync(*arguments: Any) -> Any:
        with _turn:
            return sync(*arguments)

    return wait_then_sync


def with_no_device_sync(capture: Callable[[], Result]) -> Result | None:
    """None if another thread is in one now, or is recording."""
    with contextlib.ExitStack() as stack:
        if not _turn.acquire(blocking=False):
            return None
        stack.callback(_turn.release)
        for name in DEVICE_SYNCS:
            stack.enter_context(mock.patch.object(extension, name, _in_its_turn(getattr(extension, name))))
        return None if any(frame.f_code in _CALLERS for frame in sys._current_frames().values()) else capture()
