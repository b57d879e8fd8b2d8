"""Keeps a block from being slower than its own forward.

On a GPU the two have the same bits, so they are timed. On the CPU they do not, so a fixed rule decides.
"""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epifuse._fuse.refusals import Refusal
from epifuse._ops import routing
from epifuse._pipeline import Optimised
from epifuse._torch import is_any_autocast_on

TOO_SMALL = "on the CPU, so small an input would not repay our guards"
_SLOWER = Refusal("its own forward was timed, and is faster while the GPU waits", tries_children=False)
_LEAST_ON_CPU = 2**15  # elements. It must be a power of two: see `mode_of`
_PATIENCE, _REST = 4, 15  # after so many calls with no graph to run, so many do not look for one
_CALLS_BEFORE_A_RACE = 16  # by when a call that repeats has been recorded, or linked
_OPERATORS_FOR_A_REPLAY = 16  # so many of eager's surely take the host longer than our guards and a replay
_LAPS, _MOST_OWN_LAPS = 3, 12  # the own forward starts cold
_MOST_GPU_TIME = 1.25  # for each unit of the host's. Beyond it the GPU is the limit, and there we win
_TAIL = 1e-4  # seconds by which its last kernel may end after the host, even while the GPU waits
_MARGIN, _CLEAR_WIN = 1.05, 1.5  # its time for each unit of ours. Being cold, it has won at a tie
_FIRST_GAP, _LONGEST_GAP = 128, 4096  # calls between races. Shapes may come to repeat, and cuDNN to have their plans


def is_wanted() -> bool:
    """Whoever forces a route wants our kernels."""
    return routing.forced.code == routing.AUTO


def first_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()), None)


def is_small_for_cpu(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cpu and x.numel() < _LEAST_ON_CPU


def mode_of(is_training: bool, x: Any) -> tuple[Any, ...]:
    """Calls of one mode have one Pace."""
    count = x.numel() if type(x) is Tensor else None  # under `torch.jit.trace` it is a tensor
    size = (x.dtype, x.is_cpu, count.bit_length()) if type(count) is int else None
    return is_training, torch.is_grad_enabled(), is_any_autocast_on(), routing.forced.code, size


class _Lap(NamedTuple):
    """Between two events lies the host's time if the GPU waits, and else the GPU's. So nothing need synchronise."""

    host_seconds: float
    start: torch.cuda.Event
    end: torch.cuda.Event

    def seconds(self) -> float:
        return self.start.elapsed_time(self.end) / 1e3


class _Spared:
    replays = 0  # that resting blocks would have made. A link would still gain by them


spared = _Spared()


class Pace:
    def __init__(self) -> None:
        self.rest = 0  # calls that go straight to the block's own forward
        self.has_lost = self.spares_replay = False  # of those calls
        self.refusal = _SLOWER  # of those calls
        self.is_racing = False
        self._refusals = self._runs = 0
        self._gap, self._runs_to_wait = _FIRST_GAP, _CALLS_BEFORE_A_RACE
        self._laps: list[_Lap] = []

    def call_off_race(self) -> None:
        self.is_racing, self._runs, self._laps = False, 0, []

    def note_refusal(self, refusal: Refusal) -> None:
        self.refusal, self._refusals = refusal, self._refusals + 1 if refusal.is_lasting else 0
        self.call_off_race()
        self.has_lost = self.spares_replay = False
        self.rest = _REST if self._refusals > _PATIENCE else 0

    def note_run(self, optimised: Optimised, is_replay: bool) -> None:
        may_race = optimised.has_eagers_bits and not (is_replay and optimised.operators >= _OPERATORS_FOR_A_REPLAY)
        if not may_race or is_replay != self.spares_replay:  # the times of the two ways must not be mixed
            self.call_off_race()
        self._refusals, self._runs, self.spares_replay = 0, self._runs + may_race, is_replay
        self.is_racing = self._runs >= self._runs_to_wait

    def race(self, fused: Callable[[], Any], own: Callable[[], Any], device: torch.device) -> Any:
        """Runs one of the two. A few calls time the first, and a few more the second."""
        laps = self._laps
        if len(laps) == _LAPS or len(laps) >= 2 * _LAPS:
            if not all(each.end.query() for each in laps):
                return fused()
            if self._decide(laps[:_LAPS], laps[_LAPS:]):
                return fused()
        stream, (start, end) = torch.cuda.current_stream(device), [torch.cuda.Event(True) for _ in range(2)]
        start.record(stream)
        began = time.perf_counter()
        result = fused() if len(laps) < _LAPS else own()
        host_seconds = time.perf_counter() - began
        end.record(stream)
        laps.append(_Lap(host_seconds, start, end))
        return result

    def _decide(self, ours: list[_Lap], own: list[_Lap]) -> bool:
        """Whether the race is over."""
        best = min(each.seconds() for each in ours)
        if not own and best <= _MOST_GPU_TIME * min(each.host_seconds for each in ours) + _TAIL:
            return False
        theirs = min((max(each.seconds(), each.host_seconds) for each in own), default=math.inf)
        has_lost = theirs < _MARGIN * best
        if not has_lost and theirs < _CLEAR_WIN * best and len(own) < _MOST_OWN_LAPS:
            return False
        self.refusal, self.has_lost, self.rest = _SLOWER, has_lost, self._gap * has_lost
        self._runs_to_wait = _CALLS_BEFORE_A_RACE if has_lost else self._gap
        self._gap = min(2 * self._gap, _LONGEST_GAP)
        self.call_off_race()
        return True
