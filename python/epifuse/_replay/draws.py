"""Replay of a section that draws at random, with the draws that a plain run would make.

While PyTorch captures a graph, its kernels read the generator's seed and offset from the GPU's memory. So an empty
graph is captured beside ours. Replaying that one writes them there, and moves the generator on.
"""

import contextlib
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epifuse._replay import native
from epifuse._torch import raw_stream

Key = tuple[int, ...]
Play = Callable[[], Sequence[Tensor]]

_ARE_SHARED_BY_GRAPHS = torch.__version__ < "2.12"  # later, each capture has a seed and offset of its own
_MOST_KEYS = 64
_NEVER_DRAW = (*(f"{name}." for name in sys.stdlib_module_names), "torch.utils.data.", "torch._inductor.", "tqdm.")
_streams: dict[int, int] = {}  # for each GPU, the one that may use its seed and offset


def _is_alone() -> bool:
    """Another thread's draw would fail during the capture."""
    others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    modules = (each.f_globals.get("__name__") for frame in others for each, _ in traceback.walk_stack(frame))
    return all(f"{name}.".startswith(_NEVER_DRAW) for name in modules)


class _Prologue(NamedTuple):
    graph: torch.cuda.CUDAGraph
    advance: int  # of the offset


class Draws:
    """Of one section. A key has all that decides how many they are."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        self._prologues: dict[Key, _Prologue] = {}  # none is dropped, since a recording may need it

    def can_record(self, key: Key) -> bool:
        has_room = key in self._prologues or len(self._prologues) < _MOST_KEYS
        return _ARE_SHARED_BY_GRAPHS and has_room and _is_alone() and self._is_on_its_stream()

    def _is_on_its_stream(self) -> bool:
        index = self.generator.device.index
        stream = raw_stream(index)
        return _streams.setdefault(index, stream) == stream

    def played(self, key: Key, play: Play) -> Sequence[Tensor]:
        """If nothing is played, the generator stays where it was."""
        if key not in self._prologues or not self._is_on_its_stream():
            return play()  # which finds no recording
        (graph, advance), start = self._prologues[key], self.generator.get_offset()
        results: Sequence[Tensor] = ()
        try:
            graph.replay()
            if self.generator.get_offset() == start + advance:  # else it has been given another state
                results = play()
            return results
        finally:
            if not results:
                self.generator.set_offset(start)

    @contextlib.contextmanager
    def capturing(self, key: Key, advance: int) -> Iterator[None]:
        graph, stream = torch.cuda.CUDAGraph(), native.capture_stream(self.generator.device, for_pytorch=True)
        with torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="relaxed")
        try:
            yield
        finally:
            with torch.cuda.stream(stream), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that it is empty
                graph.capture_end()
        stream.synchronize()  # PyTorch has reset the seed and offset there
        self._prologues.setdefault(key, _Prologue(graph, advance))


class Drawn(NamedTuple):
    """What a plain run has just drawn."""

    draws: Draws
    key: Key
    start: int
    end: int

    def capturing(self) -> contextlib.AbstractContextManager[None]:
        return self.draws.capturing(self.key, self.end - self.start)

    def again(self, play: Callable[..., Sequence[Tensor]], *inputs: Any) -> Sequence[Tensor]:
        try:
            self.draws.generator.set_offset(self.start)
            return self.draws.played(self.key, lambda: play(*inputs))
        finally:
            self.draws.generator.set_offset(self.end)
