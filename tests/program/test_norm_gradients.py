"""Softmax, group norm and batch norm in training, over random shapes and layouts."""

import random

import pytest
import torch
import torch.nn.functional as F

from hazards import assert_as_eager
from programs import Trained
from support import randn

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr("epifuse._program.training.LARGE", 0)


def seeds(count):
    return pytest.mark.parametrize("seed", range(count))


def image(choose, device, dtype, channels):
    longest = 40 if device == "cuda" else 5
    shape = choose.randint(2, 5), channels, *(choose.randint(3, longest) for _ in range(choose.randint(1, 3)))
    x = randn(*shape, device=device, dtype=dtype, scale=2) + 1
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 3 and choose.random() < 0.5 else x


@seeds(12)
def test_softmax(device, seed):
    choose = random.Random(seed)
    dtype, width = choose.choice(DTYPES), choose.choice([2, 7, 33, 77, 128, 600, 2048, 2051, 5000])
    function, widens = choose.choice([F.softmax, F.log_softmax]), choose.choice([None, torch.float32])
    x, bias = randn(3, 5, width, device=device, dtype=dtype, scale=3), randn(5, width, device=device, dtype=dtype)
    hidden = torch.arange(width, device=device) > torch.arange(5, device=device)[:, None] * width // 5

    def attend(x, bias):
        return function((x * 0.3 + bias).masked_fill(hidden, -1e4), -1, dtype=widens).to(dtype)

    trained = Trained(attend)
    trained.check(x, bias)
    assert trained.launches == 1


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_softmax_whose_result_is_saved_in_place_of_its_terms(device, function, create_graph):
    def story(t):
        block = t.block(lambda s, x, y: (function(x, -1) * 3 + y).tanh())
        x, y = (t.data(trains=True) for _ in range(2))
        grads = torch.autograd.grad(block(x * 1, y * 1), (x, y), x.detach(), create_graph=create_graph)
        return grads, torch.autograd.grad(grads[0], x, y.detach()) if create_graph else ()

    assert_as_eager(story, device, "generated" if create_graph else "generated_backward")


def test_a_softmax_saves_no_more_than_its_result(device):
    x, y = randn(2, 8, 8, device=device)
    trained = Trained(lambda x, y: (x * 2 + y).softmax(-1).clone().sin())
    trained.check(x, y)
    assert trained.saved_bytes == x.nbytes


@seeds(12)
def test_group_norm(device, seed):
    choose = random.Random(seed)
    groups, dtype, count = choose.choice([1, 2, 8]), choose.choice(DTYPES), choose.choice([0, 1, 2, 2])
    x = image(choose, device, dtype, groups * choose.choice([1, 3, 4]))
    parameters = randn(2, x.shape[1], device=device, dtype=dtype)

    def normed(x, *given):
        return F.silu(F.group_norm(x, groups, *given[:count]))

    trained = Trained(normed)
    trained.check(x.contiguous() if device == "cpu" else x, *parameters)
    assert "= group_norm(" in trained.plan()


@seeds(12)
def test_a_frozen_batch_norm(device, seed):
    choose = random.Random(seed)
    x = image(choose, device, choose.choice(DTYPES), choose.choice([3, 8, 64]))
    weight, bias, mean, variance = torch.rand(4, x.shape[1], device=device)

    def normed(x, residual, weight, bias):
        return (F.batch_norm(x, mean, variance, weight, bias) + residual).tanh()

    trained = Trained(normed)
    trained.check(x, x.flip(0), weight, bias)
    assert "= batch_norm(" in trained.plan()


def test_a_new_size_compiles_nothing(device):
    trained, sources = Trained(lambda x, w: F.silu(F.group_norm(x, 2, w)), dynamic=True), set()
    for length in 136, 152, 168:
        trained.check(randn(3, 8, length, device=device), randn(8, device=device))
        sources.add(trained.programs[0].describe(source=True))
    assert len(sources) == 1


def test_a_norm_that_backward_only_measures_is_not_worked_out_again(device):
    frozen = randn(3, 8, 5, 5, device=device)
    Trained(lambda x: (x * 2 + F.group_norm(frozen, 2)) * 3).check(frozen + 1, launches=(2, 1))
