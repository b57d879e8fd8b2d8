"""Odd but legal Python gives eager's results, and lengths and depth cost few captures."""

import contextlib
import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import epifuse
from epifuse._fuse.graphs import Graphs
from epifuse._program import evaluating_on_the_cpu
from models import GatedMLP, assert_near, assert_same, fuse_and_compare, module_of, reasons, results, sequential
from support import assert_exact, randn, runs

SEEN = []
CALLS = 0


def body(self, x):
    return F.gelu(self.a(x))


def remembers(self, x):
    self.last = self.a(x)
    return F.gelu(self.last) + self.last.sum()


def counts(self, x):
    global CALLS
    CALLS += 1
    return body(self, x) * CALLS


def without_grad(self, x):
    with torch.no_grad():
        scale = body(self, x)
    return F.silu(self.b(x)) * scale


def swallows(self, x):
    try:
        y = x.view(-1, 5)
    except RuntimeError:
        y = x
    return body(self, y)


def masks(self, x):
    y = body(self, x)
    return y * self.mask if self.mask.dtype == torch.bool else y + self.mask


def drops_layers(self, x):
    for layer in self.layers:
        x = layer(x).tanh()
    return x


class LayerDrop(nn.ModuleList):
    def __iter__(self):
        return (each for each, draw in zip(super().__iter__(), torch.rand(len(self)), strict=True) if draw > 0.5)


def closing_over():
    model = module_of(lambda self, x: self.drop(body(self, x)))
    model.drop = lambda h: F.dropout(h, 0.5, model.training)
    return model


def with_old_weight_norm():
    model = module_of(lambda self, x: F.linear(body(self, x), self.a.weight.t()).tanh())
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(model.a)
    return model


def made(forward, **attributes):
    return lambda: module_of(forward, **copy.deepcopy(attributes))


# How to build it, and what to change between calls.
ODD = {
    "NumPy scalar": (
        made(lambda self, x: body(self, x) * self.k, k=1 / np.sqrt(8)),
        lambda m: setattr(m, "k", m.k + 1),
    ),
    "NumPy's root": (made(lambda self, x: body(self, x) / np.sqrt(self.k), k=8), lambda m: setattr(m, "k", m.k + 1)),
    "NumPy's dtype": (made(lambda self, x: body(self, x) * torch.tensor([np.log(3)], device=x.device)), None),
    "NumPy rate": (made(lambda self, x: F.dropout(body(self, x), self.p), p=np.linspace(0, 1, 5)[1]), None),
    "closure": (closing_over, lambda m: m.train(not m.training)),
    "list index": (made(lambda self, x: body(self, x)[self.order], order=[2, 0]), lambda m: m.order.append(1)),
    "list branch": (
        made(lambda self, x: body(self, x) if self.stride == [1, 1] else self.b(x).tanh(), stride=[1, 1]),
        lambda m: m.stride.reverse() or m.stride.__setitem__(0, 2),
    ),
    "mask's dtype": (made(masks, mask=torch.arange(64) % 3 == 0), lambda m: setattr(m, "mask", m.mask.long())),
    "own __iter__": (lambda: module_of(drops_layers, layers=LayerDrop(nn.Linear(32, 32) for _ in range(6))), None),
    "uneven chunks": (made(lambda self, x: torch.cat(body(self, x)[:6].chunk(4)[::-1])), None),
    "uneven split": (made(lambda self, x: torch.cat(body(self, x).split(len(x) // 2)[::-1])), None),
    "odd halves": (made(lambda self, x: (lambda a, b: a[:3] * F.silu(b))(*self.a(x).chunk(2))), None),
    "weight from a hook": (with_old_weight_norm, lambda m: m.a.weight_g.data.mul_(2)),
    "global list": (made(lambda self, x: SEEN.append(x) or body(self, x) * len(SEEN)), None),
    "global count": (made(counts), None),
    "own Random": (made(lambda self, x: body(self, x) * self.chance.random(), chance=random.Random(3)), None),
    "own Random's branch": (
        made(lambda self, x: body(self, x) if self.chance.random() < 0.5 else self.b(x), chance=random.Random(3)),
        None,
    ),
    "random factor": (made(lambda self, x: body(self, x) * random.uniform(1, 2)), None),
    "random branch": (made(lambda self, x: body(self, x) if random.random() < 0.5 else self.b(x)), None),
    "NumPy's random": (made(lambda self, x: body(self, x) * np.random.rand()), None),
    "torch's random": (made(lambda self, x: body(self, x) if torch.rand(()) < 0.5 else self.b(x)), None),
    "host read": (made(lambda self, x: body(self, x) * x.abs().max().item()), None),
    "sets an attribute": (made(remembers), None),
    "no_grad inside": (made(without_grad), None),
    "catches an error": (made(swallows), None),
    "asks if compiled": (made(lambda self, x: self.b(x) if torch.compiler.is_compiling() else body(self, x)), None),
    "class attribute": (
        lambda: (lambda m: setattr(type(m), "k", 2) or m)(module_of(lambda self, x: body(self, x) * self.k)),
        lambda m: setattr(m.__class__, "k", m.k + 1),
    ),
    "through __class__": (
        lambda: (lambda m: setattr(type(m), "k", 2) or m)(module_of(lambda self, x: body(self, x) * self.__class__.k)),
        lambda m: setattr(m.__class__, "k", m.k + 1),
    ),
}


@pytest.mark.parametrize("name", ODD)
@pytest.mark.parametrize("needs_grad", [True, False])
def test_odd_modules_give_eagers_results(device, name, needs_grad):
    build, change = ODD[name]

    def history(fuses):
        global CALLS
        CALLS, SEEN[:] = 0, []
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        with torch.device(device):
            model, x, found = build().to(device), torch.randn(7, 32), []
        if hasattr(model, "mask"):
            model.mask = model.mask.to(device)
        if fuses:
            epifuse.fuse(model)
        for step in range(4):
            with torch.set_grad_enabled(needs_grad), evaluating_on_the_cpu():
                found.append(results(model, x))
            if change and step:
                change(model)
        return found, random.random(), np.random.rand()

    actual, expected = history(True), history(False)
    for pair in zip(actual[0], expected[0], strict=True):
        assert_same(*pair)
    assert actual[1:] == expected[1:]


def checks_its_length(self, x):
    torch._check_with(ValueError, len(x) < 9, lambda: f"{len(x)} is too long")
    return F.gelu(self.a(x)) * np.log(len(x)) / np.sqrt(x.shape[-1])


@torch.no_grad()
def test_a_check_and_numpys_arithmetic_on_sizes_are_captured(device):
    model = module_of(checks_its_length).to(device)
    plain, report = copy.deepcopy(model), epifuse.fuse(model)
    with evaluating_on_the_cpu():
        for length in 5, 6, 7:
            x = torch.randn(length, 32, device=device)
            with runs("generated"):
                assert_near(model(x), plain(x))
        assert not report.skipped
        with pytest.raises(ValueError, match="9 is too long"):
            model(torch.randn(9, 32, device=device))


def test_a_rare_random_branch_is_taken_when_eager_takes_it():
    model, x = module_of(lambda self, x: -x if random.random() < 0.02 else F.gelu(self.out(x))), torch.randn(3, 32)

    @torch.no_grad()
    def rare_calls():
        random.seed(1)
        return [step for step in range(300) if torch.equal(model(x), -x)], random.random()

    expected = rare_calls()
    epifuse.fuse(model)
    with runs() as ran:
        assert rare_calls() == expected
    assert 0 < len(expected[0]) == 300 - ran["elementwise"]


def test_keywords_tuples_and_branches_do_not_stop_a_block(device):
    def forward(self, x, *, scale=None, both=False):
        y = body(self, x) if x.shape[-1] == 32 and x.dtype != torch.float16 else x
        y = F.scaled_dot_product_attention(y[None], y[None], y[None], scale=scale)
        return (y, {"input": x}) if both else y

    model, x = module_of(forward).to(device), randn(9, 32, device=device)
    expected = model(x, scale=0.3)
    epifuse.fuse(model)
    with runs("elementwise"):
        y, others = model(x=x, scale=0.3, both=True)
    assert_same([y], [expected])
    assert others["input"] is x


def test_the_children_of_what_cannot_be_captured_are_tried():
    model = module_of(lambda self, x: self.inner(x) * x.max().item(), inner=GatedMLP())
    report = epifuse.fuse(model)
    model(torch.randn(3, 32))
    assert [site.name for site in report.fused] == ["inner"]
    assert [site.name for site in report.skipped] == [""]


def test_a_block_that_gains_nothing_keeps_its_forward():
    model = module_of(lambda self, x: self.a(x))
    report = epifuse.fuse(model)
    model(torch.randn(3, 32))
    assert not report.fused
    assert "nothing that we run faster" in reasons(report)


class Doubles(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {}) * 2 if function is F.linear else function(*args, **kwargs or {})


def test_modes_see_every_operator():
    model, x = GatedMLP(), torch.randn(3, 32)
    with Doubles():
        expected = model(x)
    epifuse.fuse(model)
    model(x)
    with Doubles():
        assert_exact(model(x), expected)
    assert "silu" in make_fx(model)(x).code


@pytest.fixture
def captures(monkeypatch):
    made, add = [], Graphs.add
    monkeypatch.setattr(Graphs, "add", lambda self, *arguments: made.append(self.name) or add(self, *arguments))
    return made


@pytest.mark.parametrize("needs_grad", [True, False])
def test_depth_is_free_and_lengths_cost_one_capture(device, captures, needs_grad):
    block = module_of(lambda self, x: x + self.inner(F.layer_norm(x, (32,)) * 0.5), inner=GatedMLP())
    original = nn.Sequential(*(copy.deepcopy(block) for _ in range(12))).to(device)
    model = copy.deepcopy(original)
    epifuse.fuse(model)
    for length in (20, 21, 33, 20, 64, 300):
        x = randn(2, length, 32, device=device).requires_grad_(needs_grad)
        with torch.set_grad_enabled(needs_grad), evaluating_on_the_cpu(), runs() as ran:
            assert_same(results(model, x), results(original, x))
        assert ran["elementwise"] == 12
        assert len(captures) == (1 if captures[1:] == [] and length == 20 else 2)


def test_the_users_dynamo_is_left_as_it_was():
    model, x = module_of(lambda self, x: body(self, x) * self.k, k=0), torch.randn(3, 32)
    settings = torch._dynamo.config.get_config_copy()
    with torch._dynamo.config.patch(recompile_limit=1):
        epifuse.fuse(model)
        for model.k in "1", "2", "3":
            model.k = int(model.k)
            with runs("elementwise"):
                assert_near(model(x), body(model, x) * model.k)
    assert torch._dynamo.config.get_config_copy() == settings
    torch.compiler.reset()
    with runs("elementwise"):
        model(x)


def test_state_that_always_changes_stops_being_captured(captures):
    model, x = module_of(lambda self, x: body(self, x) * self.k), torch.randn(3, 32)
    report = epifuse.fuse(model)
    for step in range(12):
        model.k = step + 0.5
        assert_near(model(x), body(model, x) * model.k)
    assert len(captures) == 8
    assert "has changed more than" in reasons(report)


@pytest.mark.parametrize("hooked", ["forward", "recompute"])
@pytest.mark.parametrize("rows", [16, 5])
def test_a_recompute_takes_the_path_of_its_forward(device, hooked, rows):
    original, x = nn.Sequential(nn.Linear(16, 16, bias=False), nn.GELU()).to(device), randn(rows, 16, device=device)
    model = copy.deepcopy(original)
    epifuse.fuse(model)

    def gradients(each):
        def hook(when):
            return each[0].register_forward_hook(lambda *_: None) if hooked == when else contextlib.nullcontext()

        leaf = x.clone().requires_grad_()
        with hook("forward"):
            y = checkpoint(each, leaf, use_reentrant=False)
        with hook("recompute"):
            return [y, *torch.autograd.grad(y.square().sum(), [leaf, each[0].weight])]

    assert_same(gradients(model), gradients(original))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("autocast", [True, False])
def test_checkpointing(device, reentrant, autocast):
    original = nn.Sequential(GatedMLP(), nn.LayerNorm(32), sequential()).to(device)
    model, x = copy.deepcopy(original), randn(4, 30, 32, device=device)
    epifuse.fuse(model)

    def gradients(each):
        leaf = x.clone().requires_grad_()
        y = checkpoint(each, leaf, use_reentrant=reentrant)
        y.backward(x.to(y.dtype))
        return [y, leaf.grad, *(parameter.grad for parameter in each.parameters())]

    with torch.autocast(device, torch.bfloat16, enabled=autocast, cache_enabled=False), evaluating_on_the_cpu():
        with runs() as ran:
            actual = gradients(model)
        assert_same(actual, gradients(original))
    assert ran["elementwise_backward"] + ran["linear_backward"] >= 2


@pytest.mark.parametrize("needs_grad", [True, False])
def test_weights_die_with_the_model(needs_grad):
    model = module_of(lambda self, x: self.inner(x).tanh() * 2 + x, inner=GatedMLP())
    report, weight = epifuse.fuse(model), weakref.ref(model.inner.up.weight)
    gc.disable()
    try:
        with torch.set_grad_enabled(needs_grad), evaluating_on_the_cpu():
            results(model, torch.randn(3, 32))
        del model
        assert weight() is None
    finally:
        gc.enable()
    assert report.fused


def test_the_comparison_sees_three_per_cent():
    y = torch.randn(50, 32).bfloat16()
    with pytest.raises(AssertionError, match="the error has norm"):
        assert_same([y * 1.03], [y])
    with pytest.raises(AssertionError, match="the error has norm"):
        assert_same([y, y * 1.03], [y, y], exact=False)


@pytest.mark.parametrize("question", ["is_compiling", "is_dynamo_compiling", "is_exporting"])
def test_a_model_that_asks_how_it_is_run_takes_eagers_branch(question):
    ask = getattr(torch.compiler, question)
    _, ran = fuse_and_compare(module_of(lambda self, x: self.a(x).tanh() * (2 if ask() else 1)), torch.randn(5, 32))
    assert ran["elementwise"] == 1


def test_pytorchs_attention_keeps_its_fast_path(device):
    def forward(self, x):
        return self.mlp(self.attention(x, x, x, need_weights=False)[0])

    model = module_of(forward, attention=nn.MultiheadAttention(32, 2, batch_first=True), mlp=sequential())
    x = torch.randn(2, 5, 32, device=device)
    with torch.no_grad():
        _, ran = fuse_and_compare(model.to(device).eval(), x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recorded:
            model(x)
    assert ran["elementwise"] == 1
    assert any(each.name == "aten::_native_multi_head_attention" for each in recorded.events())


def test_blocks_that_look_their_own_key_up_in_nothing_share_a_graph():
    def forward(self, x, options):
        patches = options.get("patches", {})
        if (options["place"], 0) in patches:
            return self.a(x).tanh() * patches[options["place"], 0]
        return self.a(x).tanh()

    model = module_of(forward)
    report, x = epifuse.fuse(model), torch.randn(7, 32)
    for place in "in", "middle", "out":
        torch.testing.assert_close(model(x, {"place": place}), model.a(x).tanh())
    assert report.capturing.graphs == 1
    for place, factor in ("in", 3), ("out", 1):
        torch.testing.assert_close(model(x, {"place": place, "patches": {("in", 0): 3}}), factor * model.a(x).tanh())


def test_the_members_of_a_list_that_routes_arguments_are_blocks():
    class Routing(nn.Sequential):
        def forward(self, x, condition=None):
            raise NotImplementedError("its owner calls the members")

    model = Routing(GatedMLP(), GatedMLP())
    report = epifuse.fuse(model)
    for member in model:
        member(torch.randn(7, 32))
    assert [each.name for each in report.fused if each.route] == ["0", "1"]
