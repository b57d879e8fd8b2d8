"""Makes one recording, and keeps it if it gives the bits that a plain run gave, and is no slower."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse import _native
from epifuse._compare import distance, inexactness, span_of
from epifuse._ops import autocast, overrides
from epifuse._ops.failures import call_native
from epifuse._ops.proofs import unobserved
from epifuse._replay import memory, native
from epifuse._replay.draws import Drawn
from epifuse._replay.threads import with_no_device_sync
from epifuse._torch import is_view

_ALIGNMENT = 256  # as in src/torch/replay.cpp
_MOST_GPU_TIME = 2  # of a plain run, for each unit of the host's. Beyond it the GPU is the limit
_MOST_BACKLOG = 6e-4  # seconds of work that it may leave queued: what the host spends between two sections at most
_MOST_REPLAY_TIME = 1.1  # of a plain run's, both from an idle GPU. At a tie a replay still frees the host
_ANY_ORDER = 2**-7  # the share of its norm by which a result may move, if it is summed in any order


class Timed(NamedTuple):
    results: Sequence[Tensor]
    host_seconds: float
    seconds: float

    def leaves_gpu_waiting(self) -> bool:
        return self.seconds <= min(_MOST_GPU_TIME * self.host_seconds, self.host_seconds + _MOST_BACKLOG)


def timed(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Timed:
    stream = torch.cuda.current_stream(inputs[-1].device)
    stream.synchronize()
    start = time.perf_counter()
    results = function(*inputs)
    queued = time.perf_counter()
    stream.synchronize()
    return Timed(results, queued - start, time.perf_counter() - start)


def can_record(device: torch.device) -> bool:
    """A kernel that someone has overridden may do anything on the host."""
    is_usual = torch.cuda.current_device() == device.index and not torch.cuda.get_sync_debug_mode()
    return is_usual and not overrides.overridden() and memory.has_room(device)


def _stand_in(x: Tensor) -> Tensor:
    lead = x.data_ptr() % _ALIGNMENT // x.element_size()
    # `empty` may launch a kernel to fill it.
    storage = torch.UntypedStorage((lead + span_of(x)) * x.element_size(), device=x.device)
    return x.new_empty(0).set_(storage, lead, x.shape, x.stride()).requires_grad_(x.requires_grad)


def _give_cublas_a_workspace(stream: torch.cuda.Stream) -> None:
    """PyTorch makes one for each thread and stream, and frees it when others ask. Its pool here is never given back."""
    with unobserved(), memory.workspace_pool(stream).allocating(), native.capturing(stream):
        x = torch.empty(16, 16, dtype=torch.float16, device=stream.device)
        F.linear(x @ x, x, x[0])


def _capture(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], copied: int) -> list[int]:
    """Returns the addresses that it was given."""
    given = [*map(_stand_in, inputs[:copied]), *inputs[copied:]]
    with autocast.uncached(), native.capturing(torch.cuda.current_stream()):
        results = list(function(*given))
    bases = [each.untyped_storage().data_ptr() for each in results]
    if any(x.requires_grad or (is_view(x) and bases.count(base) > 1) for x, base in zip(results, bases, strict=True)):
        raise RuntimeError("a result is a view that autograd knows of")
    call_native(native.DESCRIBE_DRAFT, (given, copied, results))
    return [each.data_ptr() for each in (*given[:copied], *results) if each.numel()]


def _play(*inputs: Tensor) -> Sequence[Tensor]:
    return call_native(native.PLAY_DRAFT, (inputs,))


def _compare(replayed: Sequence[Tensor], direct: Sequence[Tensor], repeats: bool) -> None:
    difference = inexactness if repeats else functools.partial(distance, share=_ANY_ORDER)
    for ours, theirs in zip(replayed, direct, strict=True):
        if problem := "it has other strides" if ours.stride() != theirs.stride() else difference(ours, theirs):
            raise RuntimeError(f"a replay does not give what a plain run gives: {problem}")


def record(
    function: Callable[..., Sequence[Tensor]],
    inputs: list[Tensor],
    copied: int,
    weights: Sequence[Tensor],
    direct: Timed,
    forbid: Callable[[], None],
    repeats: bool,
    drawn: Drawn | None,
) -> None:
    """Raises why the section cannot be recorded. `forbid` is called, perhaps later, if it takes too much memory."""
    device = inputs[-1].device
    pool, stream = memory.pool_of(torch.cuda.current_stream()), native.capture_stream(device)
    memory.drop_with(weights)

    def capture() -> bool:
        with torch.cuda.stream(stream):
            _give_cublas_a_workspace(stream)
            with drawn.capturing() if drawn else contextlib.nullcontext(), pool.allocating():
                addresses = _capture(function, inputs, copied)
        return memory.accepts(pool, addresses, forbid)

    if not with_no_device_sync(capture):
        return
    play = functools.partial(timed, functools.partial(drawn.again, _play) if drawn else _play, inputs)
    if first := play().results:  # which also uploads the graph
        with unobserved():
            _compare(first, direct.results, repeats)
        del first
        _native.library.epifuse_close_draft(play().seconds <= _MOST_REPLAY_TIME * direct.seconds)
