"""A block that would lose to its own forward runs that. What is timed here is made to differ by a hundred times."""

import time
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import epifuse
from epifuse import _native
from epifuse._fuse import pace, site, trial
from models import GatedMLP, sequential
from recordings import linking_on, on_a_waiting_gpu, with_no_links
from support import assert_exact


@pytest.fixture(autouse=True)
def wanting_gains(monkeypatch):
    monkeypatch.setattr(pace, "is_wanted", pace.is_wanted.__wrapped__)


def kernels_of(call):
    with _native.launches() as ran:
        call()
    return set(ran)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_on_the_cpu_the_size_decides_at_every_call(mode):
    block, small, large = GatedMLP(), torch.randn(100, 32), torch.randn(1024, 32)
    report = epifuse.fuse(block)
    with mode():
        for turn in range(40):
            assert not kernels_of(lambda: block(small))
            assert [each.reason for each in report.skipped] == [pace.TOO_SMALL]
            assert pace.TOO_SMALL in report.plan("")
            assert turn % 9 or kernels_of(lambda: block(large)) == {"elementwise"}


@pytest.mark.parametrize(("dtype", "kernels"), [(torch.float32, set()), (torch.bfloat16, {"elementwise"})])
def test_on_the_cpu_so_does_the_activation(dtype, kernels):
    block, x = sequential().to(dtype), torch.randn(1024, 32).to(dtype)
    epifuse.fuse(block)
    assert all(kernels_of(lambda: block(x)) == kernels for _ in range(20))


def test_a_forced_route_gets_our_kernels_all_the_same():
    block, x = sequential(), torch.randn(4, 32)
    epifuse.fuse(block)
    assert not any(kernels_of(lambda: block(x)) for _ in range(8))
    with epifuse.route("portable"):
        assert kernels_of(lambda: block(x)) == {"elementwise"}


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return F.glu(self.linear(x)).sin() * 2 + 1


def slowed(function):
    return lambda *args, **kwargs: (time.sleep(0.03), function(*args, **kwargs))[1]


def fused_calls(block, count):
    x, found = torch.randn(50, 64, device="cuda"), []
    for _ in range(count):
        with _native.launches() as ran:
            actual = block(x)
        assert_exact(actual, trial.as_eager(lambda: block(x)))
        found.append(bool(ran))
    return found


@pytest.mark.gpu
@torch.no_grad()
def test_on_a_gpu_the_loser_of_a_race_rests_and_tries_again(monkeypatch):
    block = Small().cuda()
    report = epifuse.fuse(block, replay=False)
    monkeypatch.setattr(site, "attempt", slowed(site.attempt))
    monkeypatch.setattr(pace, "_MOST_GPU_TIME", 1e3)
    found = fused_calls(block, 40)
    assert all(found[:19])
    assert not any(found[24:])
    assert "was timed" in report.skipped[0].reason
    x, graph = torch.randn(50, 64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert kernels_of(lambda: block(x))
    assert any(fused_calls(block, 128))


@pytest.mark.gpu
@torch.no_grad()
def test_the_winner_races_again_ever_more_seldom(monkeypatch):
    block = Small().cuda()
    epifuse.fuse(block, replay=False)
    race = pace.Pace.race
    monkeypatch.setattr(pace, "_MOST_GPU_TIME", 1e3)
    monkeypatch.setattr(pace.Pace, "race", lambda self, fused, own, device: race(self, fused, slowed(own), device))
    found = fused_calls(block, 60)
    assert all(found[24:])
    assert sum(found) >= 57
    assert [fused_calls(block, count).count(False) for count in (140, 140, 140)] == [3, 0, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("why", ["it trains", "it rounds differently"])
def test_no_timing_decides_bits(monkeypatch, why):
    block, x = (GatedMLP(64) if why == "it trains" else Small()).cuda().half(), torch.randn(50, 64).cuda().half()
    epifuse.fuse(block, replay=False, exact=why == "it trains")
    monkeypatch.setattr(site, "attempt", slowed(site.attempt))
    with torch.set_grad_enabled(why == "it trains"):
        assert all(kernels_of(lambda: block(x)) for _ in range(30))


def replayed_calls(call, count):
    found = []
    with on_a_waiting_gpu():
        for _ in range(count):
            before, actual = _native.replays(), call()
            found.append(_native.replays() > before)
            assert_exact(actual, trial.as_eager(call))
    return found


class Tiny(Small):
    def forward(self, x):
        return self.linear(self.linear(x).tanh() * 2).sin() + x


class Deep(Tiny):
    def forward(self, x):
        for _ in range(4):
            x = super().forward(x)
        return x


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Tiny, Deep])
@torch.no_grad()
def test_only_a_tiny_block_races_its_replay(monkeypatch, kind):
    block, x = kind().cuda(), torch.randn(50, 64, device="cuda")
    epifuse.fuse(block)
    monkeypatch.setattr(site, "attempt", slowed(site.attempt))
    monkeypatch.setattr(pace, "_MOST_GPU_TIME", 1e3)
    found = replayed_calls(lambda: block(x), 40)
    assert all(found[5:20])
    assert set(found[30:]) == {kind is Deep}


@pytest.mark.gpu
@torch.no_grad()
def test_blocks_whose_replays_have_lost_are_linked_all_the_same(monkeypatch):
    model, x = nn.Sequential(Tiny(), Tiny(), Tiny()).cuda(), torch.randn(50, 64, device="cuda")
    report = epifuse.fuse(model)
    monkeypatch.setattr(site, "attempt", slowed(site.attempt))
    monkeypatch.setattr(pace, "_MOST_GPU_TIME", 1e3)
    with with_no_links():
        assert not any(replayed_calls(lambda: model(x), 40)[30:])
    with linking_on("cuda"):
        assert all(replayed_calls(lambda: model(x), 12)[-2:])
    assert "3 blocks, linked" in str(report)


def lap(microseconds):
    event = types.SimpleNamespace(elapsed_time=lambda _: microseconds / 1e3)
    return pace._Lap(microseconds / 1e6, event, event)


@pytest.mark.parametrize(
    ("own", "laps", "has_lost"),
    [
        ([480, 411, 120, 110, 90], 5, True),
        ([480, 90, 90], 3, True),
        ([480, 411, 200], 3, False),
        ([110] * 20, 12, False),
    ],
)
def test_a_close_race_goes_on_until_the_own_forward_is_warm(own, laps, has_lost):
    paced = pace.Pace()
    ended = next(count for count in range(3, 20) if paced._decide([lap(100)] * 3, [*map(lap, own[:count])]))
    assert (ended, paced.has_lost) == (laps, has_lost)
