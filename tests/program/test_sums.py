"""Sums and means over any axes. On a GPU they have eager's bits."""

import random

import pytest
import torch
import torch.nn.functional as F

from epifuse._ops.routing import FLOATS
from programs import Generated, Trained, seeds, with_extremes
from support import misaligned, randn


@seeds(200)
def test_down_columns(where, seed):
    choose = random.Random(seed)
    length = choose.choice([2, 3, 4, 9, 16, 17, 49, 63, 64, 96, 127, 128, 255, 256, *[784, 1020] * (where == "cuda")])
    outer, inner = choose.choice([(1, 128), (3, 43), (2, 66), (16, 8), *[(5, 1000), (64, 196)] * (where == "cuda")])
    name, keepdim = choose.choice(["sum", "mean"]), choose.random() < 0.5
    x = with_extremes(randn(outer, length, inner, device=where, dtype=choose.choice(FLOATS)), choose)
    generated = Generated(lambda x: getattr(x.square() - 1, name)(1, keepdim) * 2)
    generated.check(x, launches=1 + (length > 16))


@seeds(40)
def test_short_columns_that_lie_anywhere(where, seed):
    choose = random.Random(seed)
    x = randn(
        choose.randint(1, 3), choose.randint(2, 16), choose.randint(2, 9), device=where, dtype=choose.choice(FLOATS)
    )
    Generated(lambda x: x.sum(1) * 2).check(misaligned(x, choose.randrange(8)), launches=1)


@seeds(100)
def test_over_any_axes_of_an_image(where, seed):
    choose = random.Random(seed)
    side, dtype = choose.choice([2, 4, 8, *[28] * (where == "cuda")]), choose.choice(FLOATS)
    x = randn(8, choose.choice([16, 24]), side, side, device=where, dtype=dtype)
    summed = [lambda x: F.adaptive_avg_pool2d(x, 1), lambda x: x.mean((2, 3), True), lambda x: x.sum((-1, -2))]
    summed += [lambda x: x.mean(1, True), *[lambda x: x.sum(0)] * (is_planar := choose.random() < 0.5)]
    function = choose.choice(summed)
    generated = Generated(lambda x: (y := function(x * 2), y.sigmoid()))
    generated.check(x if is_planar else x.contiguous(memory_format=torch.channels_last))
    assert "call" not in generated.plan()


@pytest.mark.parametrize("shape", [(5,), (3, 7), (4, 8, 16)])
def test_over_everything(device, shape):
    Generated(lambda x: (x * 2).mean() + 1).check(randn(*shape, device=device), launches=1)


@pytest.mark.parametrize("width", [8, 96])
def test_a_norm_over_channels_that_come_first(device, width):
    def normed(x):
        centred = x - (x * 1).mean(1, keepdim=True)
        return centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()

    generated = Generated(normed)
    generated.check(randn(2, width, 8, 8, device=device))
    assert "call" not in generated.plan()


def test_a_mean_over_normed_tokens(device):
    Generated(lambda x: F.layer_norm(x, [128]).mean(1) * 2).check(randn(3, 50, 128, device=device), launches=2)


@pytest.mark.parametrize(("shape", "dims"), [((2, 1021, 64), 1), ((1, 300, 8), 1), ((4, 5, 6), (0, 2))])
def test_what_eager_sums_in_other_ways_stays_with_it(device, shape, dims):
    generated = Generated(lambda x: (x * 2 + 1).sum(dims))
    generated.check(randn(*shape, device=device))
    assert "call python:sum" in generated.plan()


@seeds(80)
def test_the_gradient_of_a_sum_over_any_axes(where, seed, monkeypatch):
    monkeypatch.setattr("epifuse._program.training.LARGE", 0)
    choose = random.Random(seed)
    side, dtype = choose.choice([2, 4, 8, *[28] * (where == "cuda")]), choose.choice(FLOATS)
    x = randn(8, choose.choice([16, 24]), side, side, device=where, dtype=dtype)
    summed = [lambda x: F.adaptive_avg_pool2d(x, 1), lambda x: x.mean((2, 3), True), lambda x: x.sum((2, 3), True)]
    summed += [lambda x: x.mean(1, True), *[lambda x: x.sum(0)] * (is_planar := choose.random() < 0.5)]
    function, gates = choose.choice(summed), choose.random() < 0.5
    trained = Trained(lambda x: function(x * 0.1).tanh() * (x if gates else 2))
    trained.check(x if is_planar else x.contiguous(memory_format=torch.channels_last))
    assert "= composite(" in trained.plan()
