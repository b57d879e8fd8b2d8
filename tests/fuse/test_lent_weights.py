"""Layers that act as ComfyUI's do with dynamic VRAM, which no CPU can run: each borrows one buffer for its weights."""

import contextlib
import sys
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hazards import assert_as_eager, outcome_of

ops, management = types.ModuleType("comfy.ops"), types.ModuleType("comfy.model_management")
lock, state = threading.RLock(), types.SimpleNamespace(is_cancelled=False, loans=0, buffer=None)


class Cancelled(Exception):
    pass


def look_for_cancel():
    with lock:
        if vars(state).pop("is_cancelled", False):
            raise Cancelled


def cast_bias_weight(layer, x=None, dtype=None, device=None, bias_dtype=None, offloadable=False):
    assert offloadable
    state.loans += 1
    weight, bias = state.buffer[: layer.weight.numel()].view_as(layer.weight), state.buffer[-len(layer.bias) :]
    weight.copy_(layer.weight), bias.copy_(layer.bias)
    for function in layer.weight_function:
        weight = function(weight)
    return weight, bias, "a stream"


def uncast_bias_weight(layer, weight, bias, loan):
    if loan is not None:
        state.loans -= 1
        state.buffer.fill_(torch.nan)


class Borrowing:
    def __init__(self, *args, **kwargs):
        self.layer, self.lent = args[0], cast_bias_weight(*args, **kwargs)

    def __enter__(self):
        return self.lent[:2]

    def __exit__(self, *_):
        uncast_bias_weight(self.layer, *self.lent)


class Layer:
    comfy_cast_weights, weight_function, bias_function = True, (), ()

    def forward(self, x):
        ops.run_every_op()
        with Borrowing(self, x, offloadable=True) as (weight, bias):
            return self.compute(x, weight, bias)


class Linear(Layer, nn.Linear):
    compute = staticmethod(F.linear)


class Norm(Layer, nn.LayerNorm):
    def compute(self, x, weight, bias):
        return F.layer_norm(x, self.normalized_shape, weight, bias)


vars(ops).update(cast_bias_weight=cast_bias_weight, uncast_bias_weight=uncast_bias_weight, look=look_for_cancel)
exec("import torch\ndef run_every_op():\n    torch.compiler.is_compiling() or look()", vars(ops))
management.InterruptProcessingException = Cancelled
management.interrupt_current_processing = lambda value: setattr(state, "is_cancelled", value)


@pytest.fixture(autouse=True)
def _as_comfy(monkeypatch):
    for module in ops, management:
        monkeypatch.setitem(sys.modules, module.__name__, module)


def forward(s, x):
    x += s.down(F.gelu(s.up(s.first(x) * 2 + 1))).tanh() * 3
    x += s.down(s.second(x).sigmoid() * x)
    return x


@contextlib.contextmanager
def lending(t):
    layers = {"up": Linear(t.width, t.width), "down": Linear(t.width, t.width)}
    layers |= {"first": Norm(t.width), "second": Norm(t.width)}
    for layer in layers.values():
        layer._v = None
        nn.init.uniform_(layer.weight, -0.3, 0.3)
    block, state.buffer = t.block(forward, **layers), t.data(t.width * (t.width + 1))
    with torch.inference_mode():
        yield block
    assert state.loans == 0


def test_each_loan_is_read_before_it_ends_and_a_patch_costs_no_capture(device):
    def story(t):
        with lending(t) as block:
            results = [block(t.data())]
            for strength in 0.5, 2.0:
                block.up.weight_function = block.second.weight_function = [lambda weight, by=strength: weight * by]
                results.append(block(t.data()))
            return results

    (report,) = assert_as_eager(story, device, "generated")
    assert (report.capturing.again, report.skipped) == ((), [])


def test_a_weight_that_is_not_as_it_was_foreseen_undoes_the_edits(device):
    def story(t):
        with lending(t) as block:
            block(t.data())
            block.second.weight_function = [lambda weight: weight.as_subclass(type("Own", (torch.Tensor,), {}))]
            return block(t.data()).as_subclass(torch.Tensor)

    assert_as_eager(story, device, because="brought other tensors")


def test_cancel_is_not_lost_when_the_block_starts_again(device):
    def story(t):
        with lending(t) as block:
            block(t.data())
            state.is_cancelled = True
            return outcome_of(lambda: block(t.data())), block(t.data())

    assert_as_eager(story, device, "generated")
