"""Arithmetic on lengths, and sizes that are tensors, come out as in Python."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import torchvision

import epifuse
from epifuse._fuse import graphs
from hazards import assert_as_eager, mlp
from models import module_of

SHARES = {
    "a product": lambda n: int(n * 0.7 * 0.8),
    "a sum": lambda n: int(n * 0.1 + n * 0.2 + n * 0.4),
    "a branch": lambda n: 3 if n * 0.7 * 0.8 >= 14 else 2,
    "rounded up": lambda n: math.ceil((n + 1) * 0.1 * 3),
}


@pytest.mark.parametrize("share", SHARES)
def test_arithmetic_in_floats_on_a_length(device, share):
    def story(t):
        block = t.block(lambda s, x: mlp(s, x)[: SHARES[share](len(x))])
        return [block(t.data(rows, t.width)) for rows in (17, 19, 25, 10, 50, 99)]

    assert_as_eager(story, device)


@pytest.fixture
def captures(monkeypatch):
    made, add = [], graphs.Graphs.add
    monkeypatch.setattr(graphs.Graphs, "add", lambda self, *arguments: made.append(1) or add(self, *arguments))
    return made


def test_one_product_keeps_a_length_free(captures):
    model = module_of(lambda self, x: F.gelu(self.a(x))[: int(len(x) * 0.7)] * len(x) ** -0.5)
    epifuse.fuse(model)
    assert [len(model(torch.randn(rows, 32))) for rows in (17, 19, 25, 30)] == [11, 13, 17, 21]
    assert len(captures) == 2


def test_odd_and_even_lengths_of_a_halved_mask_share_a_capture(captures):
    model = module_of(lambda self, x, mask: F.gelu(self.a(x)).masked_fill(mask.unsqueeze(-1), 0))
    original, _ = copy.deepcopy(model), epifuse.fuse(model)
    for length in 20, 24, 21, 22, 35:
        x, mask = torch.randn(2, (length + 1) // 2, 32), (torch.rand(2, length) < 0.5)[:, ::2]
        torch.testing.assert_close(model(x, mask), original(x, mask))
    assert len(captures) == 2


def test_shifted_windows_are_captured_for_each_size():
    block = torchvision.models.swin_transformer.SwinTransformerBlock(16, 2, [4, 4], [2, 2]).eval()
    original, report = copy.deepcopy(block), epifuse.fuse(block)
    for size in (8, 8), (10, 14), (13, 9):
        x = torch.randn(2, *size, 16)
        torch.testing.assert_close(block(x), original(x))
        graph = report._sites[""].last.capture.optimised.graph
        assert not any(isinstance(node.meta.get("example_value"), torch.SymInt) for node in graph.nodes)


SIZED = {
    "view": lambda h, n: h.view(len(h), n, 8),
    "reshape": lambda h, n: h.reshape((-1, n)),
    "expand": lambda h, n: h[:, :1].expand(-1, n),
    "unflatten": lambda h, n: h.unflatten(1, (n, 8)),
}


@pytest.mark.parametrize("use", SIZED)
@pytest.mark.parametrize("trains", [False, True])
def test_a_size_that_is_a_tensor(device, use, trains):
    def forward(s, x):
        x += 1
        return SIZED[use]((x * s.gain).tanh(), torch.div(x.size(1), 8, rounding_mode="trunc")).relu() + 1

    assert_as_eager(torch.set_grad_enabled(trains)(lambda t: t.block(forward)(t.data())), device, "generated")


def test_attention_that_is_causal_by_its_length(device):
    def forward(s, x):
        q = F.gelu(s.up(x))[None, None]
        return F.scaled_dot_product_attention(q, q, q, is_causal=len(x) > 4) * 2

    def story(t):
        block = t.block(forward)
        return [block(t.data(rows, t.width)) for rows in (6, 7, 3, 8)]

    (report,) = assert_as_eager(story, device)
    assert not report.skipped
