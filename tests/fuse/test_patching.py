"""Whatever else is done to a model, before `fuse` or after, it computes what it would have."""

import copy
import functools
import inspect
import pickle
from pathlib import Path

import peft
import pytest
import torch
from diffusers.hooks import apply_layerwise_casting
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import weight_norm

import epifuse
from epifuse import _pipeline
from epifuse._fuse import graphs, patch
from epifuse._ops.mlp import run_mlp
from epifuse._patterns import matching
from models import (
    GatedMLP,
    Quantised,
    assert_same,
    fuse_and_compare,
    module_of,
    reasons,
    replacements,
    results,
    sequential,
)
from support import assert_exact, run_python, runs

X = torch.randn(7, 32)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def add_lora(model, targets=("gate",)):
    torch.manual_seed(2)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=list(targets), init_lora_weights=False), model)


def wrap(module):
    inner = module.forward
    module.forward = lambda x: inner(x) + 1


def quantise(model):
    model.gate.weight = nn.Parameter(model.gate.weight.detach().as_subclass(Quantised), requires_grad=False)


CHANGES = {
    "adapter": add_lora,
    "subclass with its own forward": lambda model: setattr(model.gate, "__class__", Doubling),
    "parametrised": lambda model: weight_norm(model.gate).parametrizations.weight.original0.data.mul_(2),
    "tensor subclass": quantise,
    "hooks": lambda model: model.gate.register_forward_hook(lambda module, inputs, y: 3 * y),
    "hooks: before": lambda model: model.gate.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1),
    "hooks: backward": lambda model: model.down.register_full_backward_hook(lambda module, grads, _: (2 * grads[0],)),
    "hooks: pruned": lambda model: prune.l1_unstructured(model.gate, "weight", 0.5),
    "wrapper": lambda model: wrap(model.gate),
    "wrapper: on the parent": wrap,
    "wrapper: layerwise casting": lambda model: apply_layerwise_casting(
        model.requires_grad_(False), torch.float8_e4m3fn, torch.float32
    ),
    ": hooked activation": lambda model: model.act.register_forward_hook(lambda module, inputs, y: -y),
    ": other activation": lambda model: setattr(model, "act", nn.Tanh()),
    ": no bias": lambda model: setattr(model.up, "bias", None),
    ": stepped": lambda model: model.up.weight.data.add_(1),
    ": loaded": lambda model: model.load_state_dict(
        {key: 2 * value for key, value in model.state_dict().items()}, assign=True
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_changes_are_obeyed(change, when):
    model = GatedMLP()
    original = copy.deepcopy(model)
    if when == "after":
        report = epifuse.fuse(model)
        with runs("elementwise"):
            results(model, X)
    for each in (model, original):
        CHANGES[change](each)
    if when == "before":
        report = epifuse.fuse(model)
    with runs() as ran:
        assert_same(results(model, X), results(original, X))
    assert bool(ran) == bool(report.fused) == ("hooked activation" not in change)


def test_the_report_says_why_nothing_ran():
    model = GatedMLP()
    report = epifuse.fuse(model)
    assert [(site.name, site.route) for site in report.fused] == [("", "")]
    model(X)
    assert report.fused[0].route.startswith("portable")
    wrap(model.act)
    model(X)
    assert not report.fused
    assert "act has a wrapper" in reasons(report)


def test_kernels_run_again_once_a_hook_has_gone():
    model = GatedMLP()
    epifuse.fuse(model)
    with model.act.register_forward_hook(lambda *_: None), runs(never=["elementwise"]):
        model(X)
    with runs("elementwise"):
        model(X)


@pytest.mark.parametrize("targets", [["gate"], ["gate", "up", "down"]], ids=len)
def test_a_gate_after_an_adapter_is_still_fused(targets):
    model = GatedMLP()
    add_lora(model, targets)
    report, ran = fuse_and_compare(model, X)
    assert "glu(silu gate)" in replacements(report)
    assert ran["elementwise_backward"] == 1


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("scope", ["child", "global"])
def test_each_hook_fires_once(when, scope):
    model, fired = GatedMLP(), []
    register = nn.modules.module.register_module_forward_hook if scope == "global" else model.act.register_forward_hook
    if when == "after":
        epifuse.fuse(model)
    with register(lambda module, *_: fired.append(module)):
        if when == "before":
            epifuse.fuse(model)
        assert not fired
        model(X)
    assert fired == ([model.gate, model.act, model.up, model.down, model] if scope == "global" else [model.act])


def test_changed_attributes_and_containers_are_obeyed():
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Dropout(0.0))
    original = copy.deepcopy(model)
    epifuse.fuse(model)
    model(X)
    for change in (
        lambda each: setattr(each[1], "approximate", "tanh"),
        lambda each: setattr(each[1], "approximate", "none") or setattr(each[2], "p", 0.5),
        lambda each: each.eval()[2].train(),
        lambda each: each.eval().append(nn.Tanh()),
    ):
        change(model), change(original)
        assert_same(results(model, X), results(original, X))


def test_a_child_that_is_only_looked_at_may_be_replaced():
    def forward(self, x):
        return torch.tanh(self.a(x)) * (1 if isinstance(self.switch, nn.Identity) else 0)

    model = module_of(forward, switch=nn.Identity())
    assert epifuse.fuse(model).fused
    assert model(X).any()
    model.switch = nn.ReLU()
    assert not model(X).any()


def test_a_forward_replaced_on_the_class_is_obeyed(monkeypatch):
    model = GatedMLP()
    epifuse.fuse(model)
    model(X)
    monkeypatch.setattr(nn.SiLU, "forward", lambda self, x: 0 * x)
    assert_exact(model(X), model.down.bias.expand(7, 32))
    monkeypatch.setattr(GatedMLP, "forward", lambda self, x: x)
    assert model(X) is X


def test_it_is_transparent():
    model = GatedMLP()
    parameters, keys, text = list(model.parameters()), list(model.state_dict()), repr(model)
    epifuse.fuse(model)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert (keys, text) == (list(model.state_dict()), repr(model))
    assert isinstance(model, GatedMLP)
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    assert_same([model(x=X)], [model(X)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_later_cast(dtype):
    model = GatedMLP()
    original = copy.deepcopy(model)
    epifuse.fuse(model)
    with runs() as ran:
        assert_same(results(model.to(dtype), X.to(dtype)), results(original.to(dtype), X.to(dtype)))
    assert bool(ran) == (dtype == torch.bfloat16)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_a_copy_is_fused_and_has_its_own_weights(duplicate):
    model = nn.Sequential(GatedMLP(), sequential())
    epifuse.fuse(model)
    expected, twin = model(X), duplicate(model)
    with runs("elementwise"):
        assert_exact(twin(X), expected)
    for parameter in twin.parameters():
        parameter.data.zero_()
    assert not twin(X).any()
    assert_exact(model(X), expected)


@pytest.mark.slow
def test_a_pickle_from_the_first_release_opens_in_a_new_process():
    """The file holds a fused nn.Sequential, an input and its output. It must open in every later release."""
    program = f"""
import torch
model, x, y = torch.load({str(Path(__file__).with_name("fused_0_1_0.pt"))!r}, weights_only=False)
import epifuse
with epifuse.route("portable"), epifuse._native.launches() as ran:  # else it is too small to be worth it
    torch.testing.assert_close(model(x), y)
print(ran["elementwise"])
"""
    assert run_python(program).stdout.strip() == "1"


def test_public_names_pickled_by_the_first_release_open():
    homes = {"elementwise": "activate glu", "embedding": "timestep_embedding", "linear": "Layer linear linear_glu mlp"}
    homes |= {
        "multi_linear": "multi_linear",
        "norm_conv1d": "norm_conv1d",
        "routing": "route",
        "fuse": "fuse unfuse",
        "fuse.report": "Report",
    }
    for home, names in homes.items():
        for name in names.split():
            assert pickle.loads(f"cepifuse._{home}\n{name}\n.".encode()) is getattr(epifuse, name)


def test_the_patch_neither_leaks_nor_sticks():
    model, other = sequential(), sequential()
    expected, attributes = model(X), set(vars(model))
    epifuse.fuse(model)
    epifuse.fuse(model, exact=False)
    with runs(never=["elementwise"]):
        other(X), model[:1](X)
        assert type(copy.deepcopy(model[:2])) is nn.Sequential
        epifuse.unfuse(model)
        assert_exact(model(X), expected)
    assert (type(model), set(vars(model))) == (nn.Sequential, attributes)


def test_replicas_and_functional_calls_use_their_own_tensors():
    model = GatedMLP()
    epifuse.fuse(model)
    zeros = {name: torch.zeros_like(parameter) for name, parameter in model.named_parameters()}
    with runs("elementwise"):
        assert not torch.func.functional_call(model, zeros, X).any()
    replica, replica.down = model._replicate_for_data_parallel(), nn.Linear(48, 5)
    assert replica(X).shape == (7, 5)


@pytest.mark.parametrize("failing", [(_pipeline, "rewrite"), (graphs.Graphs, "find")], ids=["planning", "choosing"])
def test_a_failure_of_ours_is_only_reported(monkeypatch, failing):
    monkeypatch.setattr(*failing, lambda *_: 1 / 0)
    report, ran = fuse_and_compare(module_of(lambda self, x: self.a(x).tanh()), X)
    assert not ran
    assert "ZeroDivisionError" in reasons(report)


def test_the_models_own_error_is_eagers_and_is_not_held_against_it():
    model = module_of(lambda self, x: self.a(x).tanh())
    epifuse.fuse(model)
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        model(X[:, :5])
    with runs("elementwise"):
        model(X)


def test_if_the_example_raises_the_model_is_as_it_was():
    model = sequential()
    with pytest.raises(RuntimeError, match="shapes"):
        epifuse.fuse(model, example_inputs=X[:, :5])
    assert not any(map(patch.site_of, model.modules()))


def test_example_inputs_show_the_route_and_disturb_nothing(device):
    model = nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(), GatedMLP()).to(device)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = epifuse.fuse(model, example_inputs=X.to(device))
    assert report.fused[0].route.startswith("portable: the d")
    assert report.fused[0].route in str(report)
    assert_exact(model.state_dict(), state)
    assert torch.equal(random_state, torch.get_rng_state())
    assert model.training


def test_a_site_that_breaks_its_promise_on_the_example_is_left_out(monkeypatch):
    @functools.wraps(run_mlp)
    def faulty(*arguments):
        return 2 * run_mlp(*arguments)

    monkeypatch.setattr(matching, "run_mlp", faulty)
    model = module_of(lambda self, x: self.a(x).tanh())
    report = epifuse.fuse(model, example_inputs=(X,))
    assert not report.fused
    assert "on the example" in report.skipped[0].reason
    assert_exact(model(X), model.a(X).tanh())


def test_only_modules_and_pipelines():
    with pytest.raises(TypeError, match="model is a function"):
        epifuse.fuse(sequential)


def test_options_survive_pickling():
    model = nn.Sequential(nn.Linear(4, 4), nn.SiLU())
    epifuse.fuse(model, exact=False, replay=False)
    assert vars(pickle.loads(pickle.dumps(model)))["_epifuse_site"].options == (False, False, False)
    # As a module holds them whose class another library has replaced, from before there was replay.
    assert pickle.loads(b"cepifuse._fuse.site\nExactness\n(I01\nI00\ntR.") == (True, False, True)
