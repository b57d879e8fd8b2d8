"""What may be recorded. It needs no GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import epifuse
from epifuse._program import evaluating_on_the_cpu
from epifuse._replay.recordable import process_obstacle
from models import assert_near, module_of


def optimised_for(forward, *calls, **attributes):
    block = module_of(forward, **attributes)
    report = epifuse.fuse(block)
    for inputs in calls or [(torch.randn(6, 32),)]:
        expected = forward(block, *(each.clone() for each in inputs))
        with evaluating_on_the_cpu():
            actual = block(*inputs)
        for pair in zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True):
            assert_near(*pair)
    return report._sites[""].last.capture.optimised


def work(s, x):
    return s.out(s.out(x).tanh() * 2).sin() * 2


def in_autocast(s, x):
    with torch.autocast("cpu"):
        return work(s, x).float()


def out_of_autocast(s, x):
    with torch.autocast("cpu", enabled=False):
        return work(s, x)


@pytest.mark.parametrize(
    "forward",
    [
        work,
        out_of_autocast,
        lambda s, x: work(s, x).softmax(-1).t()[1:],
        lambda s, x: work(s, x).add_(x).relu_(),
        lambda s, x: work(s, x).as_strided((4, 4), (8, 1), 3) * 2,
    ],
)
def test_a_block_is_one_section(forward):
    assert len(optimised_for(forward).sections) == 1


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda s, x: work(s, x) + 0 * torch.rand_like(x), "it may draw at random"),
        (lambda s, x: torch.fft.rfft(work(s, x)).abs(), "it has fft_rfft"),
        (in_autocast, "it has _enter_autocast"),
        (lambda s, x: work(s, x.mul_(2)), None),
        (lambda s, x: work(s, x) + s.out.bias.mul_(1), None),
        (lambda s, x: work(s, x.as_strided((4, 32), (32, 1), 32)), None),
        (
            lambda s, x: F.batch_norm(work(s, x), s.out.bias.detach(), s.a.bias.detach()[:32], None, None, True, 0.0),
            None,
        ),
        (lambda s, x: (x * s.out.bias).tanh() * 2, None),
        (lambda s, x: (x @ x.t()).tanh() * 2, None),
    ],
)
def test_what_is_not_recorded(forward, reason):
    optimised = optimised_for(forward)
    assert (optimised.sections, optimised.replay_obstacle) == ([], reason)


def test_a_hooked_layer_is_not_recorded():
    layer = nn.Linear(32, 32)
    layer.register_forward_hook(lambda *_: None)
    assert optimised_for(work, out=layer).replay_obstacle == "it has call_child"


def test_what_reads_a_growing_cache_lies_between_two_sections(monkeypatch):
    def forward(s, x, cache):
        query, key = s.a(x.tanh() * 2).chunk(2, -1)
        cache = torch.cat([cache, key * 2], 0)
        return x + work(s, (query @ cache.t()).softmax(-1) @ cache), cache

    lengths, run = [], epifuse._replay.section.Section.run
    monkeypatch.setattr(
        epifuse._replay.section.Section, "run", lambda *given: lengths.append(list(given[1])) or run(*given)
    )
    calls = [(torch.randn(rows, 32), torch.randn(length, 32)) for rows, length in ((2, 10), (3, 11), (4, 12))]
    assert len(optimised_for(forward, *calls).sections) == 2
    assert lengths == [[], [3], [3], [4], [4]]


def test_a_missing_name_is_named(monkeypatch):
    monkeypatch.setattr(epifuse._torch, "missing_for_replay", ["torch._C.gone"])
    with pytest.warns(RuntimeWarning, match=r"torch\._C\.gone"):
        assert process_obstacle.__wrapped__() == "this PyTorch has no torch._C.gone"
