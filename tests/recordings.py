"""Makes replay happen whatever the timings are, as on a GPU that other tests share."""

import contextlib
import math
import re
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from epifuse import _native
from epifuse._fuse import outer, trial
from epifuse._ops.failures import call_native
from epifuse._program import evaluating_on_the_cpu
from epifuse._replay import recorder, section
from support import assert_exact


class Block(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        return x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)).tanh()


@contextlib.contextmanager
def on_a_waiting_gpu():
    def after_a_wait(*arguments):
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()
        return call_native(*arguments)

    times = dict.fromkeys(["_MOST_GPU_TIME", "_MOST_BACKLOG", "_MOST_REPLAY_TIME"], math.inf)
    with mock.patch.object(section, "call_native", after_a_wait), mock.patch.multiple(recorder, **times):
        yield


def warm(call, times=5):
    with on_a_waiting_gpu():
        for _ in range(times):
            call()


@contextlib.contextmanager
def replays(count, report=None):
    before = _native.replays()
    yield
    assert _native.replays() - before == count, report and [
        (each.name, each.replayed, re.findall("# not replayed.*", report.plan(each.name))) for each in report.fused
    ]


def assert_as_own_forward(actual, call):
    expected = trial.as_eager(call)
    assert_exact(actual, expected)
    assert [each.stride() for each in tree_leaves(actual)] == [each.stride() for each in tree_leaves(expected)]


def assert_replayed(call, count=1, report=None):
    """A further call is `count` replays, and has the bits and strides of the model's own forward."""
    with replays(count, report):
        actual = call()
    assert_as_own_forward(actual, call)
    return actual


@contextlib.contextmanager
def with_no_links():
    with mock.patch.object(outer, "_LEAST_REPLAYS", math.inf):
        yield


@contextlib.contextmanager
def linking_on(device):
    """The CPU replays nothing, but its links are made and checked as a GPU's are."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(outer, "_MOST_TIME", math.inf))
        stack.enter_context(mock.patch.object(outer, "_MOST_FREE_SECONDS", math.inf))
        if device == "cpu":
            stack.enter_context(mock.patch.object(outer, "_LEAST_REPLAYS", 0))
        stack.enter_context(evaluating_on_the_cpu() if device == "cpu" else on_a_waiting_gpu())
        yield
