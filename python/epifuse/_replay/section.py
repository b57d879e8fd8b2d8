"""A part of a block's graph, which is replayed if it has a recording for the call, and else run."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse import _native, _torch
from epifuse._ops import routing
from epifuse._ops.failures import call_native
from epifuse._program.runner import left_to_pytorch
from epifuse._replay import memory, recorder
from epifuse._replay.native import REPLAY
from epifuse._torch import count_dispatch_modes

_numbers = itertools.count()
# Whatever may choose another kernel for the same operands. Autocast's cache decides how eager multiplies.
_SETTINGS: list[Callable[[], object]] = [
    *_torch.BLAS_SETTINGS.values(),
    *_torch.PRECISION_SETTINGS,
    *_torch.CUDNN_SETTINGS,
    *_torch.ATTENTION_SETTINGS,
    torch.are_deterministic_algorithms_enabled,
    torch.is_autocast_cache_enabled,
    torch.is_inference_mode_enabled,
]


class _AlsoReading(threading.local):
    weights: Sequence[Tensor] = ()  # of the blocks inside the link that is running


class _Thread(threading.local):
    is_recording = False  # so that the sections inside this one just run
    settings: tuple[int, int] | None = None  # while they cannot change


also_reading, _thread = _AlsoReading(), _Thread()


def _settings() -> tuple[int, int]:
    return routing.forced.code, hash(tuple([setting() for setting in _SETTINGS]))


def with_settings_read_once(function: Callable[..., Any], *inputs: Any) -> Any:
    """Calls a function that has many sections, and changes no mode."""
    _thread.settings = _settings()
    try:
        return function(*inputs)
    finally:
        _thread.settings = None


class Section:
    def __init__(
        self, function: Callable[..., Sequence[Tensor]], loose: int, copied: int, calls_cudnn: bool, has_blocks: bool
    ) -> None:
        """The function takes the graph's symbols, the `copied` inputs that a replay copies, and then the weights.

        The first `loose` of those inputs may have any alignment.
        """
        self.problem = ""  # why it is no longer recorded
        self._function, self._loose, self._copied = function, loose, copied
        self._calls_cudnn, self._has_blocks = calls_cudnn, has_blocks
        self._number, self._too_many_bytes = next(_numbers), math.inf
        self._left: tuple[str, ...] = ()

    def run(self, lengths: list[int], inputs: list[Tensor], *symbols: int) -> Sequence[Tensor]:
        """`lengths` are those of the symbols that it depends on."""
        if inputs[-1].is_cuda and not (self.problem or count_dispatch_modes() or _thread.is_recording):
            lengths += _thread.settings or _settings()
            numbers = [*lengths, *map(Tensor.data_ptr, also_reading.weights)] if self._has_blocks else lengths
            if results := call_native(REPLAY, (self._number, inputs, self._loose, self._copied, numbers)):
                if self._left:
                    left_to_pytorch.reasons = self._left
                return results
            if self._calls_cudnn:
                memory.note_cudnn_call((self._number, *lengths))
            if _native.library.epifuse_has_draft():
                _thread.is_recording = True
                try:
                    return self._run_and_record(functools.partial(self._function, *symbols), inputs)
                finally:
                    _thread.is_recording = False
        return self._function(*symbols, *inputs)

    def _forbid(self, size: int) -> None:
        self._too_many_bytes = min(self._too_many_bytes, size)

    def _run_and_record(self, function: Callable[..., Sequence[Tensor]], inputs: list[Tensor]) -> Sequence[Tensor]:
        copied, weights = (
            inputs[: self._copied],
            [*inputs[self._copied :], *(also_reading.weights if self._has_blocks else ())],
        )
        size = sum(each.nbytes for each in copied)
        if size >= self._too_many_bytes or not (memory.have_stayed(weights) and recorder.can_record(inputs[-1].device)):
            return function(*inputs)
        direct, forbid = recorder.timed(function, inputs), functools.partial(self._forbid, size)
        self._left = left_to_pytorch.reasons
        try:
            if not memory.is_small([*copied, *direct.results]):
                forbid()
            elif direct.leaves_gpu_waiting():
                if self._calls_cudnn:
                    memory.drop_with_this_thread()
                recorder.record(function, inputs, self._copied, weights, direct, forbid)
        except torch.OutOfMemoryError:
            forbid()
        except Exception as error:
            self.problem = str(error).removeprefix("epifuse: ").partition("\n")[0] or repr(error)
        finally:
            _native.library.epifuse_close_draft(False)
        return direct.results
