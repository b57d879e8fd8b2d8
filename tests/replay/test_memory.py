"""Recordings hold little memory, give it back, and never use any that has gone."""

import gc
import math
import os
import random
from pathlib import Path

import pytest
import torch

import epifuse
from epifuse import _native
from epifuse._replay import memory
from epifuse._replay.section import Section
from models import module_of
from recordings import Block, assert_as_own_forward, assert_replayed, on_a_waiting_gpu, replays, warm
from support import randn, run_python

pytestmark = pytest.mark.gpu


def data(length=50):
    return randn(2, length, 128, device="cuda", dtype=torch.bfloat16)


def recorded():
    block, x = Block().cuda().bfloat16(), data()
    report = epifuse.fuse(block)
    warm(lambda: block(x))
    assert_replayed(lambda: block(x), 1, report)
    return block, report


def run_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**42, device="cuda")


EVENTS = {
    "unfuse": lambda blocks: epifuse.unfuse(blocks[0]),
    "to": lambda blocks: blocks[0].float(),
    "del": lambda blocks: (blocks.clear(), gc.collect()),
    "running out": lambda blocks: run_out_of_memory(),
}


@pytest.mark.parametrize("event", EVENTS)
def test_the_pool_is_given_back(event):
    *blocks, _report = recorded()
    (pool,) = (each.id for each in memory._held.pools.values())
    assert any(each["segment_pool_id"] == pool for each in torch.cuda.memory_snapshot())
    EVENTS[event](blocks)
    torch.cuda.empty_cache()
    assert not any(each["segment_pool_id"] == pool for each in torch.cuda.memory_snapshot())


def test_a_caller_who_runs_out_of_memory_and_goes_on():
    (block, report), x = recorded(), data()
    queued = [block(x) for _ in range(50)]
    run_out_of_memory()
    assert_as_own_forward([*queued, block(x)], lambda: [block(x)] * 51)
    warm(lambda: block(x))
    assert_replayed(lambda: block(-x), 1, report)


def test_recordings_share_their_memory_and_keep_to_the_limit(monkeypatch):
    block, report = recorded()
    device, sizes = torch.device("cuda", 0), []
    monkeypatch.setattr(memory, "limit_on", lambda _: 2**24)
    monkeypatch.setattr(Section, "share", math.inf)
    for length in 49, 48, 47, 8000, 46:
        x = data(length)
        warm(lambda: block(x))  # noqa: B023
        assert_replayed(lambda: block(x), length < 8000, report)  # noqa: B023
        sizes.append(memory.bytes_on(device))
    assert 0 < sizes[0] == sizes[2]
    assert (sizes[3], sizes[4]) == (0, sizes[0])


def test_cublas_keeps_its_workspace():
    block = module_of(
        lambda s, x: (x.tanh() @ s.deep).tanh() * 2, deep=torch.nn.Parameter(torch.randn(32768, 64) / 200)
    )
    x, report = randn(16, 32768, device="cuda", dtype=torch.float16), epifuse.fuse(block.cuda().half())
    warm(lambda: block(x))
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    others = [torch.ones(2**power, dtype=torch.uint8, device="cuda") for power in (20, 25, 25, 25)]
    assert_replayed(lambda: block(-x), 1, report)
    assert all(each.eq(1).all() for each in others)


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="it reads /proc")
def test_requests_at_random_lengths_leave_memory_flat():
    block = module_of(lambda s, x: s.out(s.out(x).tanh() * 2 + x).sin() * 2).cuda()
    epifuse.fuse(block)
    chance, held = random.Random(0), []
    for _ in range(2):
        with on_a_waiting_gpu(), replays(0):
            for _ in range(1000):
                block(torch.ones(chance.randrange(2, 2000), 32, device="cuda"))
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        held.append((torch.cuda.memory_reserved(), pages * os.sysconf("SC_PAGE_SIZE")))
    assert held[1][0] <= held[0][0]
    assert held[1][1] <= held[0][1] + 2**23


def test_a_shape_that_comes_back_only_after_many_others_is_not_recorded():
    (block, _), before = recorded(), _native.replays()
    warm(lambda: [block(data(length)) for length in range(2, 8)])
    assert _native.replays() == before


def test_a_recording_goes_before_cudnn_can_evict_its_plans(monkeypatch):
    block, _ = recorded()
    monkeypatch.setattr(memory, "_cudnn_shapes", set())
    monkeypatch.setattr(memory, "_MOST_SHAPES", 3)
    for length in range(2, 6):
        block(data(length))
    x = data()
    assert_replayed(lambda: block(x), 0)


UNDER_AN_ALLOCATOR = """
import sys, torch, epifuse
from recordings import Block, assert_replayed, warm

block, x = Block().cuda().half(), torch.randn(2, 50, 128).cuda().half()
report = epifuse.fuse(block)
with torch.no_grad():
    warm(lambda: block(x))
    assert_replayed(lambda: block(-x), int(sys.argv[1]), report)
    queued = [block(x) for _ in range(50)]
    epifuse.unfuse(block)
    torch.cuda.empty_cache()
    assert all(torch.equal(each, block(x)) for each in queued)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "value", "count"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", 1),
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync", 0),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", 0),
    ],
)
def test_other_allocators(variable, value, count):
    result = run_python("-c", UNDER_AN_ALLOCATOR, str(count), cwd=Path(__file__).parents[1], **{variable: value})
    assert result.stderr == ""
