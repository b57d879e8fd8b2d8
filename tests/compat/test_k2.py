import importlib
import math
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import epifuse
from epifuse.compat import k2
from support import assert_exact, eager, every_float, misaligned, randn, runs

SIDES = {"l": (4.0, 0.035), "r": (1.0, 0.313261687)}
both_sides = pytest.mark.parametrize("side", SIDES)


def truth(x, side):
    shift, offset = SIDES[side]
    x = x.detach().double()
    return torch.logaddexp(x.new_zeros(()), x - shift) - 0.08 * x - offset, torch.sigmoid(x - shift) - 0.08


@both_sides
@every_float
@pytest.mark.parametrize(
    "arrange", [torch.clone, torch.t, lambda x: misaligned(x, 1)], ids=["dense", "transposed", "misaligned"]
)
def test_forward_and_derivative(device, side, dtype, arrange):
    x = randn(101, 133, device=device, dtype=dtype, scale=6)
    x[0, :4] = torch.tensor([100, -100, 60000, SIDES[side][0]])
    x = arrange(x).requires_grad_()
    with runs("swoosh"):
        y, slope = getattr(k2, f"swoosh_{side}_forward_and_deriv")(x)
        assert_exact(getattr(k2, f"swoosh_{side}_forward")(x), y)
        assert_exact(getattr(k2, f"swoosh_{side}")(x), y)
    assert (y.dtype, slope.dtype, y.requires_grad) == (torch.float32, torch.float32, False)
    torch.testing.assert_close((y.double(), slope.double()), truth(x, side), rtol=5e-7, atol=5e-7)
    torch.testing.assert_close((y, slope), eager(getattr(k2, f"swoosh_{side}_forward_and_deriv"), x))


@both_sides
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_one_byte_derivative_is_unbiased(device, side, dropout):
    x = torch.linspace(-12, 12, 50, device=device).repeat(20001, 1).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        y = getattr(k2, f"swoosh_{side}")(x, dropout)
    with runs("swoosh_backward"):
        y.sum().backward()
    assert [(each.dtype, each.shape) for each in saved] == [(torch.uint8, x.shape)]

    values, slopes = truth(x, side)
    kept = y != 0
    assert kept.double().mean().item() == pytest.approx(1 - dropout, abs=0.003)
    assert not x.grad[~kept].any()
    torch.testing.assert_close(y.double()[kept] * (1 - dropout), values[kept], rtol=1e-5, atol=1e-6)
    errors = (x.grad * (1 - dropout) - slopes) * kept
    assert errors.abs().max() < 1.005 / 255 + 1e-6
    assert errors.mean(0).abs().max() < 1e-4


def test_dropout_needs_a_gradient(device):
    x = randn(999, device=device)
    assert_exact(k2.swoosh_l(x, 0.5), k2.swoosh_l_forward(x))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_random_numbers_follow_the_seed_and_checkpointing(device, reentrant):
    def step(seed, checkpointed):
        x = torch.linspace(-5, 5, 5000, device=device).requires_grad_()
        torch.manual_seed(seed)
        y = checkpoint(k2.swoosh_r, x, 0.5, use_reentrant=reentrant) if checkpointed else k2.swoosh_r(x, 0.5)
        y.sum().backward()
        return y, x.grad

    assert_exact(step(1, reentrant is not None), step(1, False))
    assert not torch.equal(step(1, False)[0], step(2, False)[0])


@pytest.mark.gpu
def test_each_graph_replay_draws_anew():
    x, graph = torch.ones(5000, device="cuda", requires_grad=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = k2.swoosh_l(x, 0.5)
    draws = [graph.replay() or y.clone() for _ in range(2)]
    assert 0.4 < (draws[0] != draws[1]).float().mean() < 0.6


def test_batched_gradients(device):
    x, seeds = torch.randn(5, 8, device=device, requires_grad=True), torch.randn(3, 5, 8, device=device)
    y = k2.swoosh_l(x)
    one_by_one = torch.stack([torch.autograd.grad(y, x, seed, retain_graph=True)[0] for seed in seeds])
    torch.testing.assert_close(torch.autograd.grad(y, x, seeds, is_grads_batched=True)[0], one_by_one)


def test_nan_comes_through_and_second_derivatives_are_refused(device):
    x = torch.tensor([math.nan, 1.0], device=device, requires_grad=True)
    y = k2.swoosh_l(x)
    assert y[0].isnan()
    assert torch.autograd.grad(y, x, y.new_full((2,), math.inf), retain_graph=True)[0].isinf().all()
    with pytest.raises(RuntimeError, match="first derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_swoosh_by_name(device):
    x = randn(64, device=device, dtype=torch.float16)
    assert_exact(k2.swoosh(x, "SwooshR"), epifuse.activate(x, "swoosh_r"))
    with pytest.raises(ValueError, match="name is 'Swish'"):
        k2.swoosh(x, "Swish")


def test_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "k2", None)  # restores its absence afterwards
    del sys.modules["k2"]
    k2.install()
    k2.install()
    assert importlib.import_module("k2") is k2

    del sys.modules["k2"]
    (tmp_path / "k2.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="k2 is installed"):
        k2.install()


def test_everything_may_be_dropped(device):
    x = torch.randn(999, device=device, requires_grad=True)
    with runs("swoosh", "swoosh_backward"):
        y = k2.swoosh_l(x, dropout_prob=1)
        y.sum().backward()
    assert not y.any()
    assert not x.grad.any()
