"""A replayed span gives the bits that it gives when it is run, in both directions."""

import copy
import sys
import threading
import traceback

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import epifuse
from epifuse import _native
from epifuse._fuse import trial
from epifuse._replay import draws, memory
from models import FUSED_BACKENDS, Attending, assert_near
from recordings import on_a_waiting_gpu, replays
from support import assert_exact, randn

pytestmark = pytest.mark.gpu


def loss_of(model, call=lambda model, x: model(x), length=48):
    x = randn(4, length, 128, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        return (call(model, x) * x).sum()


def once(model):
    loss_of(model).backward()


def accumulating(model):
    for _ in range(2):
        once(model)


def twice_before_backward(model):
    (loss_of(model) * loss_of(model).sin()).backward()


def keeping_the_graph(model):
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    loss_of(model)
    loss.backward()


def skipping_a_step(model):
    loss_of(model)
    once(model)


def checkpointed(model):
    loss_of(model, lambda model, x: checkpoint(model, x, use_reentrant=False)).backward()


def at_two_lengths(model):
    (loss_of(model) + loss_of(model, length=17)).backward()


def with_a_penalty(model):
    first = torch.autograd.grad(loss_of(model), model[-1].down.weight, create_graph=True)[0]
    first.square().sum().backward(inputs=[model[-1].down.weight, model[-1].up.weight])


def trained(model, step, steps=8):
    """Every step's gradients, and the generator's next draw."""
    optimiser, found = torch.optim.SGD(model.parameters(), 1e-4), []
    torch.manual_seed(1)
    for _ in range(steps):
        optimiser.zero_grad()
        step(model)
        found.append([each.grad for each in model.parameters()])
        optimiser.step()
    return found, torch.rand(4, device="cuda")


def models(dropout=0.1):
    model = nn.Sequential(Attending(None, dropout), Attending(None, dropout)).cuda()
    plain = copy.deepcopy(model)
    epifuse.fuse(plain, replay=False)
    return model, plain, epifuse.fuse(model)


@pytest.fixture(autouse=True)
def with_gradients_that_repeat(with_no_gradients_or_recordings, monkeypatch):
    """The math backend also ends a span, so that each block has two."""
    others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    left_running = [f"{each.f_globals.get('__name__')}." for top in others for each, _ in traceback.walk_stack(top)]
    monkeypatch.setattr(draws, "_NEVER_DRAW", (*draws._NEVER_DRAW, "execnet.", *left_running))
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        yield


@pytest.mark.parametrize(
    ("step", "count"),
    [
        (once, 8),
        (accumulating, 16),
        (twice_before_backward, 16),
        (keeping_the_graph, 16),
        (skipping_a_step, 12),
        (checkpointed, 12),
        (at_two_lengths, 16),
        (with_a_penalty, 4),
    ],
)
def test_any_way_of_stepping(step, count):
    model, plain, report = models()
    with on_a_waiting_gpu():
        actual = trained(model, step)
    with replays(0):
        assert_exact(actual, trained(plain, step))
    with replays(count, report):
        step(model)
    assert all(each.replayed for each in report.fused)


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
def test_a_replay_draws_eagers_masks(backend):
    def drawn():
        return [(loss_of(model, length=length), torch.rand(4, device="cuda")) for length in (48, 17, 48)]

    model, _, report = models()
    with sdpa_kernel(backend):
        with on_a_waiting_gpu():
            trained(model, at_two_lengths)
        for seed in range(3):
            torch.manual_seed(seed)
            with replays(12 if backend == SDPBackend.MATH else 6, report):
                actual = drawn()
            torch.manual_seed(seed)
            assert_exact(actual, trial.as_eager(drawn))
        memory.drop_all()
        torch.manual_seed(2)
        assert_exact(drawn(), actual)


def test_draws_are_not_recorded_beside_a_thread_that_may_draw():
    (model, _, report), stop = models(), threading.Event()
    thread = threading.Thread(target=lambda: stop.wait() and torch.rand(1, device="cuda"))
    thread.start()
    try:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            with on_a_waiting_gpu():
                trained(model, once)
            with replays(2, report):
                once(model)
    finally:
        stop.set(), thread.join()


def test_recordings_may_go_between_forward_and_backward():
    def dropping(model):
        loss = loss_of(model)
        if _native.replays() > before + 16:
            memory.drop_all()
        loss.backward()

    (model, plain, _), before = models(), _native.replays()
    with on_a_waiting_gpu():
        actual = trained(model, dropping)
    assert _native.replays() > before + 16
    assert_exact(actual, trained(plain, once))


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_is_replayed_with_its_draws(backend, dropout):
    model, plain, report = models(dropout)
    keeps_state_on_host = dropout and backend == SDPBackend.EFFICIENT_ATTENTION
    with sdpa_kernel(backend):
        with on_a_waiting_gpu():
            (actual, draw), (expected, plain_draw) = trained(model, once), trained(plain, once)
        model.zero_grad()
        with replays(0 if keeps_state_on_host else 4, report):
            once(model)
    assert_exact(draw, plain_draw)
    for ours, theirs in zip(actual[-1], expected[-1], strict=True):
        assert_near(ours.bfloat16(), theirs.bfloat16(), 6)
