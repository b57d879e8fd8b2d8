"""The memory that recordings work in: a private pool of PyTorch's for each stream, within a limit for each GPU."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from epifuse import _native, _torch

_SHARE, _MOST_BYTES = 1 / 32, 2**30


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
        self.watches: dict[int, weakref.ref[object]] = {}


_held, _thread, _process = _Held(), threading.local(), os.getpid()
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


def drop_with(weights: Sequence[Tensor], this_thread: bool) -> None:
    """When one of these is freed, as by `.to()` or `del`. cuDNN's plans, with their code, are freed with a thread."""
    for storage in (each.untyped_storage() for each in weights):
        _held.watches.setdefault(id(storage), weakref.ref(storage, drop_all))
    if this_thread and not vars(_thread):
        _thread.token = threading.Event()  # any object
        weakref.finalize(_thread.token, _drop_recordings).atexit = False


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


def accepts(pool: Pool, addresses: Sequence[int]) -> bool:
    """After a capture, which was given these addresses. Past the limit, every recording goes, so that it can shrink."""
    segments = [each for each in torch.cuda.memory_snapshot(pool.id) if each["segment_pool_id"] == pool.id]
    before, pool.bytes = pool.bytes, sum(each["total_size"] for each in segments)
    spans = [range(each["address"], each["address"] + each["total_size"]) for each in segments]
    if not all(any(address in span for span in spans) for address in addresses):
        raise RuntimeError("PyTorch does not keep its memory in our pool")
    if any(each["allocated_size"] for each in segments):
        raise RuntimeError("an operator has kept some of the recording's memory")
    if bytes_on(pool.device) <= limit_on(pool.device):
        return pool in _held.pools.values()
    drop_all()
    if pool.bytes - before > limit_on(pool.device) // 4:
        raise torch.OutOfMemoryError
    return False
