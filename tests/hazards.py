"""Tells one story twice, of a plain block and of a fused one, and holds the second telling to the first."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import epifuse
from epifuse._compare import layout_of
from epifuse._program import evaluating_on_the_cpu
from models import assert_near, reasons
from support import runs


class Teller:
    """What a story builds its blocks and inputs with. On a GPU they are large enough for every chain to be ours."""

    def __init__(self, device, fuses):
        self.device, self.fuses, self.reports = device, fuses, []
        self.rows, self.width = (2048, 128) if device == "cuda" else (12, 16)

    def fuse(self, model):
        if self.fuses:
            self.reports.append(epifuse.fuse(model))
        return model

    def block(self, forward, dtype=torch.float32, **members):
        """It has the layers `up` and `down`, and a parameter `gain`. A plain tensor becomes a buffer."""
        block, width = type("Block", (nn.Module,), {"forward": forward})(), self.width
        block.up, block.down, block.gain = (
            nn.Linear(width, width),
            nn.Linear(width, width),
            nn.Parameter(torch.randn(width)),
        )
        for name, member in members.items():
            block.register_buffer(name, member) if type(member) is torch.Tensor else setattr(block, name, member)
        return self.fuse(block.to(self.device, dtype))

    def data(self, *shape, dtype=torch.float32, trains=False):
        return torch.randn(shape or (self.rows, self.width), device=self.device).to(dtype).requires_grad_(trains)


def mlp(self, x):
    return self.down(F.gelu(self.up(x)))


def nodes_behind(y):
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each is not None and each not in nodes]
    return nodes


def assert_one_node(t, y):
    names = [node.name() for node in nodes_behind(y) if "AccumulateGrad" not in node.name()]
    assert not t.fuses or names == ["_SpanFunctionBackward"]


def outcome_of(step):
    """Its result, or the type of its error."""
    try:
        return step()
    except Exception as error:
        return type(error)


def modes(device):
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device),
        torch.backends.cuda.math_sdp_enabled(),
        torch.rand((), device=device).item(),
        random.random(),
    )


def _told(story, teller):
    torch.manual_seed(0), random.seed(0)
    with torch.enable_grad(), evaluating_on_the_cpu():
        return tree_leaves([story(teller), modes(teller.device)])


def assert_as_eager(story, device, *kernels, because=None):
    """Our kernels must run, and these among them. With `because`, the report must give that reason instead."""
    expected, teller = _told(story, Teller(device, False)), Teller(device, True)
    with runs(*kernels) as ran:
        actual = _told(story, teller)
    assert len(actual) == len(expected)
    for place, (ours, eagers) in enumerate(zip(actual, expected, strict=True)):
        if isinstance(eagers, torch.Tensor):
            assert isinstance(ours, torch.Tensor), f"item {place} is {ours}"
            facts = [(x.shape, x.dtype, x.requires_grad, layout_of(x)) for x in (ours, eagers)]
            assert facts[0] == facts[1], f"item {place}"
            assert_near(ours.detach(), eagers.detach(), 6)
        else:
            assert ours is eagers if isinstance(ours, torch.Tensor) else ours == eagers, f"item {place}"
    given = " ".join(map(reasons, teller.reports))
    assert "epifuse failed" not in given
    assert "does not give what its own forward gives" not in given
    assert ran if because is None else because in given, teller.reports
    return teller.reports
