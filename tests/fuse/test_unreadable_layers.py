"""Linear layers that we cannot read are called as they are, and what lies round them is fused."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import epifuse
from epifuse._program import evaluating_on_the_cpu
from models import GatedMLP, Quantised, assert_same, fuse_and_compare, module_of, reasons, replacements, results
from real_models import activations_in, assert_every_block_is_generated, first, placed, qwen3
from support import runs


class Packed(nn.Module):
    """As GPTQ's and AWQ's layers, it is no nn.Linear, and Dynamo cannot trace its kernel."""

    def __init__(self, layer):
        super().__init__()
        self.in_features, self.out_features, self.bias = layer.in_features, layer.out_features, layer.bias
        self.register_buffer("codes", layer.weight.detach().mul(256).round().to(torch.int8))

    @torch.compiler.disable
    def forward(self, x):
        return F.linear(x, self.codes.to(x.dtype) / 256, self.bias)


def subclassed(layer):
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Quantised), requires_grad=False)
    return layer


def wrapped(layer):
    inner = layer.forward
    layer.forward = lambda x: inner(x) + 0.125
    return layer


def hooked(layer):
    layer.register_forward_hook(lambda module, inputs, y: 0.5 * y)
    return layer


def change_linears(model, change):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, change(child))


every_change = pytest.mark.parametrize("change", [Packed, subclassed, wrapped, hooked])


@every_change
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_gate_between_them_trains(device, change, when):
    model, x = GatedMLP().to(device), torch.randn(2, 20, 32, device=device, requires_grad=True)
    original = copy.deepcopy(model)
    report = epifuse.fuse(model) if when == "after" else None
    model(x)
    change_linears(model, change), change_linears(original, change)
    report = report or epifuse.fuse(model)
    for run in model, lambda x: checkpoint(model, x, use_reentrant=False):
        with runs("elementwise", "elementwise_backward"):
            actual, expected = ([y, *torch.autograd.grad(y.square().sum(), x)] for y in (run(x), original(x)))
        assert_same(actual, expected)
    assert replacements(report) == ["glu(silu gate)"]


@pytest.mark.slow
@every_change
def test_a_language_model_of_them(device, change):
    model, inputs, lists = placed(qwen3, device, torch.bfloat16 if device == "cuda" else torch.float32)
    change_linears(model.eval(), change)
    with torch.no_grad(), evaluating_on_the_cpu():
        expected, report = first(model(*inputs, use_cache=False)), epifuse.fuse(model)
        assert_same([first(model(*inputs, use_cache=False))], [expected])
        assert activations_in(lambda: model(*inputs, use_cache=False)) == 0
    assert_every_block_is_generated(report, model, lists)


def gate_times_state(self, x):
    return self.out((F.silu(self.a(x)) * self.b(x))[..., :32]) * self.gain * self.offset


SURPRISES = {
    "a number that the block reads": lambda model, inputs, y: setattr(model, "gain", model.gain + 1),
    "a tensor that the block reads": lambda model, inputs, y: setattr(model, "offset", model.offset + 1),
    "that tensor in place": lambda model, inputs, y: model.offset.add_(1) is None or None,
    "its own input": lambda model, inputs, y: inputs[0].mul_(2) is None or None,
    "its layout": lambda model, inputs, y: y.t().contiguous().t(),
    "its shape": lambda model, inputs, y: y[:1],
}


@pytest.mark.parametrize("surprise", SURPRISES)
@pytest.mark.parametrize("from_call", [0, 2])
def test_a_hook_that_changes_more_fires_once_and_is_obeyed(surprise, from_call):
    def build():
        torch.manual_seed(0)
        model, fired = module_of(gate_times_state, gain=1.0, offset=torch.ones(32)), []

        def hook(module, inputs, y):
            fired.append(None)
            return SURPRISES[surprise](model, inputs, y) if len(fired) > from_call else None

        model.a.register_forward_hook(hook)
        return model, fired

    (model, fired), (original, _), x = build(), build(), torch.randn(7, 32)
    report = epifuse.fuse(model)
    with torch.no_grad():
        for call in range(4):
            with runs(*["elementwise"] * (call < from_call)):
                assert_same([model(x.clone())], [original(x.clone())])
            assert len(fired) == call + 1
            assert call != from_call or reasons(report).startswith("a ")


def test_a_hook_reads_what_the_block_has_just_set():
    def forward(self, x):
        self.seen = x.sum()
        return F.silu(self.a(x)) * self.b(x)

    model, x = module_of(forward, seen=torch.zeros(())), torch.randn(7, 32)
    report = epifuse.fuse(model)
    model.a.register_forward_hook(lambda module, inputs, y: y * model.seen)
    assert_same([model(x)], [F.silu(F.linear(x, *model.a.parameters()) * x.sum()) * model.b(x)])
    assert "may read what the block has just set" in reasons(report)


def test_a_block_that_could_not_start_again_runs_its_own_forward():
    model = module_of(lambda self, x: F.silu(self.a(F.dropout(x))) * self.b(x))
    hooked(model.a)
    assert "draws at random" in reasons(fuse_and_compare(model, torch.randn(7, 32))[0])


def test_a_hooked_layer_that_is_not_linear_is_named():
    model = GatedMLP()
    hooked(model.act)
    original, x = copy.deepcopy(model), torch.randn(7, 32)
    report = epifuse.fuse(model)
    assert_same(results(model, x), results(original, x))
    assert "act has hooks" in reasons(report)


@pytest.mark.parametrize("is_capturable", [True, False])
def test_weights_can_be_swapped_after_a_capture(is_capturable):
    """As `Module.to` and offloading do to a tensor subclass."""

    def forward(self, x):
        y = F.silu(self.a(x)) * self.b(x)
        return y if is_capturable else y * y.sum().item()

    model, x = module_of(forward), torch.randn(7, 32)
    report = epifuse.fuse(model)
    with torch.no_grad():
        model(x)
        assert bool(report.fused) == is_capturable
        for weight in model.parameters():
            torch.utils.swap_tensors(weight, nn.Parameter(weight * 2))
        assert_same([model(x)], [forward(model, x)])
