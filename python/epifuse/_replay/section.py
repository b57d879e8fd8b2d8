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
from epifuse._program.span import Replayed
from epifuse._replay import memory, recorder
from epifuse._replay.draws import Drawn, Draws, Key
from epifuse._replay.native import REPLAY
from epifuse._torch import count_dispatch_modes

_numbers = itertools.count()
# Autocast's cache decides how eager multiplies.
_SETTINGS: list[Callable[[], object]] = [
    *_torch.KERNEL_SETTINGS,
    *_torch.ATTENTION_SETTINGS,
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
    _thread.settings = _settings() if torch.cuda.is_initialized() else None  # some of them ask the driver
    try:
        return function(*inputs)
    finally:
        _thread.settings = None


class Section:
    share = 1 / 16  # of the limit on memory. With inputs and results that take no more, it is likely to fit
    repeats = True  # whether two plain runs have the same bits
    draws: Draws | None = None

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

    def run(self, lengths: list[int], inputs: list[Tensor], *symbols: Any) -> Sequence[Tensor]:
        """`lengths` are those of the symbols that it depends on."""
        return self.replayed(lengths, inputs, *symbols) or self._function(*symbols, *inputs)

    def replayed(self, lengths: list[int], inputs: list[Tensor], *symbols: Any) -> Sequence[Tensor] | None:
        """None unless it has a recording for this call, or has run in order to make one."""
        if not inputs[-1].is_cuda or self.problem or count_dispatch_modes() or _thread.is_recording:
            return None
        lengths += _thread.settings or _settings()
        numbers = [*lengths, *map(Tensor.data_ptr, also_reading.weights)] if self._has_blocks else lengths
        play = functools.partial(call_native, REPLAY, (self._number, inputs, self._loose, self._copied, numbers))
        if results := self.draws.played(tuple(lengths), play) if self.draws else play():
            if self._left:
                left_to_pytorch.reasons = self._left
            return results
        if self._calls_cudnn:
            memory.note_cudnn_call((self._number, *lengths))
        if not _native.library.epifuse_has_draft():
            return None
        _thread.is_recording = True
        try:
            return self._run_and_record(functools.partial(self._function, *symbols), inputs, tuple(lengths))
        finally:
            _thread.is_recording = False

    def _forbid(self, size: int) -> None:
        self._too_many_bytes = min(self._too_many_bytes, size)

    def _run_and_record(
        self, function: Callable[..., Sequence[Tensor]], inputs: list[Tensor], key: Key
    ) -> Sequence[Tensor] | None:
        copied, weights = (
            inputs[: self._copied],
            [*inputs[self._copied :], *(also_reading.weights if self._has_blocks else ())],
        )
        size = sum(each.nbytes for each in copied)
        most = self.share * memory.limit_on(device := inputs[-1].device)
        if size >= min(self._too_many_bytes, most) or not (memory.have_stayed(weights) and recorder.can_record(device)):
            return None
        if (draws := self.draws) and not draws.can_record(key):
            return None
        start = draws.generator.get_offset() if draws else 0
        direct, forbid = recorder.timed(function, inputs), functools.partial(self._forbid, size)
        drawn = Drawn(draws, key, start, draws.generator.get_offset()) if draws else None
        self._left = left_to_pytorch.reasons
        try:
            if size + sum(each.nbytes for each in direct.results) > most:
                forbid()
            elif direct.leaves_gpu_waiting():
                if self._calls_cudnn:
                    memory.drop_with_this_thread()
                recorder.record(function, inputs, self._copied, weights, direct, forbid, self.repeats, drawn)
        except torch.OutOfMemoryError:
            forbid()
        except Exception as error:
            self.problem = str(error).removeprefix("epifuse: ").partition("\n")[0] or repr(error)
        finally:
            _native.library.epifuse_close_draft(False)
        return direct.results


def section_for_span(way: Replayed) -> Section:
    """Most of what a span works out is saved, and so among its inputs or results."""
    section = Section(way.function, 0, way.copied, calls_cudnn=way.calls_cudnn, has_blocks=False)
    section.share, section.repeats, section.draws = 1 / 4, way.repeats, Draws(way.generator) if way.generator else None
    return section
