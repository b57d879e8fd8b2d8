"""The memory that recordings work in: a private pool of PyTorch's for each stream, within a limit for each GPU."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from epifuse import _native, _torch

_SHARE, _MOST_BYTES = 1 / 32, 2**30
_MOST_SHAPES = 256  # each of which may make dozens of plans


class Pool:
    def __init__(self, device: torch.device) -> None:
        self.device, self.id, self.bytes = device, torch.cuda.graph_pool_handle(), 0
        _torch.begin_pool(device.index, self.id)  # PyTorch counts these, and keeps the pool until each has a release
        _torch.end_pool(device.index, self.id)
        weakref.finalize(self, _torch.release_pool, device.index, self.id).atexit = False

    @contextlib.contextmanager
    def allocating(self) -> Iterator[None]:
        _torch.begin_pool(self.device.index, self.id)
        try:
            yield
        finally:
            _torch.end_pool(self.device.index, self.id)
            _torch.release_pool(self.device.index, self.id)


class _Held:
    """All that recordings stand on. Another thread may drop it at any time, so it is replaced and never emptied."""

    def __init__(self, follows_others: bool = False) -> None:
        self.follows_others = follows_others
        self.pools: dict[torch.cuda.Stream, Pool] = {}
        self.growths: list[tuple[int, Callable[[], None]]] = []  # of the pools, each with a way to forbid its cause
        self.watches: dict[int, weakref.ref[object]] = {}


_held, _thread, _process = _Held(), threading.local(), os.getpid()
_cudnn_shapes: set[tuple[int, ...]] = set()
_seen = weakref.WeakValueDictionary[int, torch.UntypedStorage]()


def drop_all(*_: object) -> None:
    """The pools become PyTorch's to free, like any memory that it has cached."""
    global _held
    if _held.pools and os.getpid() == _process:
        before, _held = _held, _Held(follows_others=True)
        _drop_recordings()
        del before


def _drop_recordings() -> None:
    if os.getpid() == _process:
        _native.library.epifuse_drop_recordings()


def drop_with(weights: Sequence[Tensor]) -> None:
    """When one of these is freed, as by `.to()` or `del`."""
    for storage in (each.untyped_storage() for each in weights):
        _held.watches.setdefault(id(storage), weakref.ref(storage, drop_all))


def drop_with_this_thread() -> None:
    """PyTorch frees cuDNN's plans, and so their code, with the thread that made them."""
    if not vars(_thread):
        _thread.token = threading.Event()  # any object
        weakref.finalize(_thread.token, _drop_recordings).atexit = False


def note_cudnn_call(shape: tuple[int, ...]) -> None:
    """It also frees those that it has not used for 10,000 plans, and a replay is no use to it."""
    _cudnn_shapes.add(shape)
    if len(_cudnn_shapes) > _MOST_SHAPES:
        _cudnn_shapes.clear()
        _drop_recordings()


def have_stayed(weights: Sequence[Tensor]) -> bool:
    """Whether they were here before. Under offloading, new weights keep coming to the same addresses."""
    storages = {id(each): each for each in (weight.untyped_storage() for weight in weights)}
    answer = all(key in _seen for key in storages)
    _seen.update(storages)
    return answer


@functools.cache
def limit_on(device: torch.device) -> int:
    return min(int(torch.cuda.get_device_properties(device).total_memory * _SHARE), _MOST_BYTES)


def has_room(device: torch.device) -> bool:
    return torch.cuda.mem_get_info(device)[0] >= limit_on(device)


@functools.cache
def _drop_when_memory_runs_out() -> None:
    _torch.on_out_of_memory(drop_all)


def pool_of(stream: torch.cuda.Stream) -> Pool:
    _drop_when_memory_runs_out()
    held = _held
    if held.follows_others and not held.pools:  # else PyTorch would free their pools only once memory ran short
        torch.cuda.empty_cache()
    return held.pools.get(stream) or held.pools.setdefault(stream, Pool(stream.device))


@functools.cache
def workspace_pool(stream: torch.cuda.Stream) -> Pool:
    return Pool(stream.device)


def bytes_on(device: torch.device) -> int:
    return sum(pool.bytes for pool in list(_held.pools.values()) if pool.device == device)


def accepts(pool: Pool, addresses: Sequence[int], forbid: Callable[[], None]) -> bool:
    """After a capture, which was given these addresses. `forbid` keeps it from being made again."""
    segments = [each for each in torch.cuda.memory_snapshot(pool.id) if each["segment_pool_id"] == pool.id]
    before, pool.bytes = pool.bytes, sum(each["total_size"] for each in segments)
    spans = [range(each["address"], each["address"] + each["total_size"]) for each in segments]
    if not all(any(address in span for span in spans) for address in addresses):
        raise RuntimeError("PyTorch does not keep its memory in our pool")
    if any(each["allocated_size"] for each in segments):
        raise RuntimeError("an operator has kept some of the recording's memory")
    _held.growths += [(pool.bytes - before, forbid)] * (pool.bytes > before)
    if bytes_on(pool.device) > limit_on(pool.device):
        _start_afresh(limit_on(pool.device) // 2)
    return pool in _held.pools.values()


def _start_afresh(spared_bytes: int) -> None:
    """A pool can shrink only as a whole. The recordings that took the most are not made again."""
    for growth, forbid in sorted(_held.growths, key=lambda each: -each[0]):
        if spared_bytes > 0:
            forbid()
        spared_bytes -= growth
    drop_all()
