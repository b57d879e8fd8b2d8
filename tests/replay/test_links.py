"""A linked model gives what its own forward gives, whatever has changed since it was linked."""

import copy
import functools
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

import epifuse
import real_models
from epifuse._fuse import outer, rehearsal, trial
from models import assert_near
from recordings import Block, assert_as_own_forward, linking_on, replays, with_no_links
from support import downloaded

GAIN = 1.0


class Layer(Block):
    def __init__(self, settings):
        super().__init__(32)
        self.settings, self.factors = settings, [1.0]

    def forward(self, x, shift=None, *, scale=1.0):
        y = super().forward(x) * (scale * GAIN * self.settings.gain * self.factors[0])
        return y if shift is None else y + shift[:, None, None]


class Settings:
    gain = property(lambda self: self.value)

    def __init__(self):
        self.value = 1.0


def through(model, x, *args, **kwargs):
    for layer in model.layers:
        x = layer(x, *args, **kwargs)
    return x


def usual(model, x):
    return model.norm(through(model, x * 2, scale=model.scale))


class Stack(nn.Module):
    def __init__(self, steps=usual, layer=Layer):
        super().__init__()
        self.steps, self.scale, self.settings, self.norm = steps, 0.5, Settings(), nn.LayerNorm(32)
        self.layers = nn.ModuleList(layer(self.settings) for _ in range(8))

    def forward(self, x, *others):
        return self.steps(self, x, *others)


@pytest.fixture(autouse=True)
def linking(device):
    with linking_on(device):
        yield


def check(call):
    actual = call()
    if tree_leaves(actual)[0].is_cuda:
        return assert_as_own_forward(actual, call)
    for pair in zip(tree_leaves(actual), tree_leaves(trial.as_eager(call)), strict=True):
        assert_near(*pair)


def settle(call, times=12):
    for _ in range(times):
        check(call)


def assert_linked(call, report, device, name=""):
    with replays(device == "cuda", report):
        call()
    rows = {each.name: each for each in report.fused}
    assert name in rows, report.plan(name)
    assert rows[name].replacement.endswith("blocks, linked"), report.plan(name)
    assert device == "cpu" or all(each.replayed for each in rows.values() if each.route and "." in each.name)
    check(call)


def linked(device, *parts, inputs=()):
    model, x = Stack(*parts).to(device), torch.randn(2, 9, 32, device=device)
    report = epifuse.fuse(model)
    settle(lambda: model(x, *inputs))
    return model, x, report


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_is_one_replay_and_its_result_is_the_callers_own(device, mode):
    with mode():
        model, x, report = linked(device)
        assert_linked(lambda: model(x), report, device)
        check(lambda: [model(x + turn) for turn in range(5)])
    assert [each.name for each in report.fused] == [*(f"layers.{place}" for place in range(8)), ""]
    assert report.plan("").count("run_block") == 8


def swap_ends(model):
    model.layers[0], model.layers[7] = model.layers[7], model.layers[0]


def give_own_settings(model):
    model.layers[5].settings = Settings()
    model.layers[5].settings.value = 2.0


CHANGES = {
    "a weight's values": lambda m, _: m.layers[5].out.weight.mul_(2),
    "a weight's place": lambda m, _: setattr(m.layers[5].out.weight, "data", -m.layers[5].out.weight),
    "a weight": lambda m, _: setattr(m.layers[5].out, "weight", nn.Parameter(-m.layers[5].out.weight)),
    "a weight's layout": lambda m, _: setattr(m.layers[5].out.weight, "data", m.layers[5].out.weight.t()),
    "a weight outside the blocks": lambda m, _: setattr(m.norm.bias, "data", m.norm.bias + 1),
    "an argument": lambda m, _: setattr(m, "scale", 0.75),
    "a shared setting": lambda m, _: setattr(m.settings, "value", 2.0),
    "one block's setting": lambda m, _: give_own_settings(m),
    "one block's list": lambda m, _: m.layers[5].factors.insert(0, 3.0),
    "a global": lambda _, patch: patch.setitem(globals(), "GAIN", 2.0),
    "a default": lambda _, patch: patch.setattr(
        Layer.forward, "__defaults__", (torch.ones(2, device=_.norm.bias.device),)
    ),
    "a method": lambda _, patch: patch.setattr(Block, "forward", lambda self, x: self.out(x).sin()),
    "a hook on a block": lambda m, _: m.layers[5].register_forward_hook(lambda *given: given[2].sin()),
    "a hook in a block": lambda m, _: m.layers[5].out.register_forward_hook(lambda *given: -given[2]),
    "a wrapper": lambda m, _: setattr(m.layers[5], "forward", lambda x, **_: x),
    "the order": lambda m, _: swap_ends(m),
    "a block fewer": lambda m, _: m.layers.pop(3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(device, change, monkeypatch):
    model, x, report = linked(device)
    assert_linked(lambda: model(x), report, device)
    before = model(x)
    CHANGES[change](model, monkeypatch)
    assert not torch.allclose(trial.as_eager(lambda: model(x)), before)
    settle(lambda: model(x), 5)
    assert "epifuse failed" not in report.plan("")


def test_a_block_that_is_unfused_runs_none_of_our_kernels(device):
    model, x, report = linked(device)
    epifuse.unfuse(model.layers[3])
    check(lambda: model(x))
    assert "not linked" in report.plan("")


def pay_for_traces(report):
    for candidate in report._outers[""]._candidates.values():
        candidate.seconds = 1e6


def test_another_shape_is_linked_once_it_has_cost_as_much_as_a_link(device, monkeypatch):
    model, x, report = linked(device)
    report._outers[""]._account.free_traces = 0
    monkeypatch.setattr(rehearsal, "_TRACING_A_BLOCK", 100)
    settle(lambda: model(x[:1]))
    assert "yet to repay" in report.plan("")
    pay_for_traces(report)
    settle(lambda: model(x[:1]), 6)
    for each in x, x[:1]:
        assert_linked(lambda each=each: model(each), report, device)


def test_a_branch_on_a_mask_is_asked_at_each_call(device):
    def masked(model, x, mask):
        return through(model, x if mask.bool().all() else x * mask[..., None])

    mask = torch.ones(2, 9, device=device)
    model, x, report = linked(device, masked, inputs=[mask])
    assert_linked(lambda: model(x, mask), report, device)
    mask[0, 5:] = 0
    pay_for_traces(report)
    settle(lambda: model(x, mask), 14)
    for each in mask, torch.ones_like(mask):
        assert_linked(lambda each=each: model(x, each), report, device)


def test_so_is_a_search_for_a_token(device):
    def searching(model, x, tokens):
        return through(model, -x if model.pad in tokens[:, ::8] else x)

    model, x, tokens = Stack(searching).to(device), torch.randn(2, 9, 32, device=device), torch.ones(2, 9).long()
    model.pad, tokens, report = 0, tokens.to(device), epifuse.fuse(model)
    settle(lambda: model(x, tokens))
    assert "linked" in str(report), report.plan("")
    tokens[1, 0] = 0
    check(lambda: model(x, tokens))
    tokens[1, 0], model.pad = 1, 1
    check(lambda: model(x, tokens))


def test_blocks_that_have_free_lengths_and_are_given_views(device):
    model = Stack(lambda model, x: through(model, x, x.sin().flatten()[3 : 3 + len(x)])).to(device)
    report, x = epifuse.fuse(model), torch.randn(4, 9, 32, device=device)
    with with_no_links():
        for batch, length in (2, 5), (3, 7):
            model(torch.randn(batch, length, 32, device=device))
    settle(lambda: model(x))
    assert_linked(lambda: model(x), report, device)


def test_rows_of_one_tensor_share_a_recording(device):
    times = torch.randn(40, 2, device=device)
    rows = iter(times)
    model, x = Stack(through).to(device), torch.randn(2, 9, 32, device=device)
    report = epifuse.fuse(model)
    for _ in range(13):
        model(x, next(rows))
    for row in rows:
        assert_linked(lambda row=row: model(x, row), report, device)


class Passing(Layer):
    def forward(self, x, options):
        y = super().forward(x) + options["biases"][0] * options["biases"][1]
        return y, {"same": options["biases"][0], "twice": [y, None, 3]}


def passing(model, x):
    bias, kept = x.sin(), []
    for layer in model.layers:
        x, more = layer(x, {"biases": (bias, bias)})
        bias = more["same"]
        kept.append(more["twice"][0][:, more["twice"][2]])
    return x, bias, kept


def test_blocks_that_take_and_give_containers(device):
    model, x, report = linked(device, passing, Passing)
    assert_linked(lambda: model(x), report, device)
    last, _, kept = model(x)
    assert kept[-1]._base is last


class Logging(Layer):
    def forward(self, x):
        return super().forward(x) * (2 if random.random() < 0.01 else 1)


def test_rare_draws_are_made_in_order(device):
    random.seed(3)  # none of the first draws is rare
    model, x = Stack(through, Logging).to(device), torch.randn(2, 9, 32, device=device)
    report, results, states = epifuse.fuse(model), [], []
    for call in (lambda: model(x)), (lambda: trial.as_eager(lambda: model(x))):
        random.seed(3)
        results.append([(call(), "linked" in str(report)) for _ in range(60)])
        states.append(random.getstate())
    assert states[0] == states[1]
    assert 40 < sum(each[1] for each in results[0]) < 60
    for (ours, _), (eagers, _) in zip(*results, strict=True):
        assert_near(ours, eagers)


def counting(model, x):
    model.scale = model.scale + 0.0
    return through(model, x)


def handing_over(model, x):
    model.settings.value = x.mean()
    return through(model, x)


def looking_at_a_result(model, x):
    x = through(model, x)
    return x if x.isfinite().all() else -x


def editing(model, x):
    return through(model, x.mul_(1))


def drawing(model, x):
    return through(model, x + 0 * torch.rand_like(x))


def in_another_mode(model, x):
    with torch.autocast(x.device.type, enabled=False):
        return through(model, x)


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (counting, "changes something"),
        (handing_over, "changes something"),
        (editing, "changes something"),
        (drawing, "draws at random"),
        (looking_at_a_result, "reads a tensor's values on the host"),
        (in_another_mode, "changes a mode"),
    ],
)
def test_what_cannot_be_linked_runs_block_by_block(device, steps, reason, monkeypatch):
    monkeypatch.setattr(outer, "_LEAST_REPLAYS", 0)
    with torch.autocast(device, enabled=steps is in_another_mode):
        model, x, report = linked(device, steps)
        check(lambda: model(-x))
    assert reason in report.plan("")
    assert len(report.fused) == 8


def test_a_block_that_the_call_does_not_reach_is_no_obstacle(device):
    class Reading(Layer):
        def forward(self, x):
            return super().forward(x) if x.isfinite().all() else x

    model, x = Stack(), torch.randn(2, 9, 32, device=device)
    model.encoders = nn.ModuleList(Reading(model.settings) for _ in range(2))
    report = epifuse.fuse(model.to(device))
    model.encoders[0](x)
    assert "encoders.0" in {each.name for each in report.skipped}
    settle(lambda: model(x))
    with replays(device == "cuda", report):
        model(x)
    assert "8 blocks, linked" in str(report), report.plan("")


def test_it_keeps_nothing_alive_and_is_copied_unlinked(device):
    model, x, report = linked(device)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        twin.layers[2].out.weight.neg_()
        settle(functools.partial(twin, x))
        assert isinstance(vars(twin)["_epifuse_site"], outer.Outer)
        assert vars(twin)["_epifuse_site"].last
    gc.collect()
    parts = [weakref.ref(each) for each in (model, model.layers[1], model.layers[1].out.weight, model.norm.weight, x)]
    del model, x
    assert [each() for each in parts] == [None] * 5
    assert report.fused


def test_threads(device):
    model, x, _ = linked(device)
    inputs = [x + turn for turn in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(model), inputs))
    for actual, each in zip(results, inputs, strict=True):
        assert torch.equal(actual, model(each))


def test_training_after_it_is_linked(device):
    model, x, report = linked(device)
    with torch.enable_grad():
        model(x).square().sum().backward()
    assert "not linked" in report.plan("")
    assert all(each.grad is not None for each in model.parameters())


@pytest.mark.parametrize("name", ["flux", "wan", "unet", "whisper"])
def test_real_models(device, name):
    model, inputs, _ = getattr(real_models, name)()
    model, inputs = model.to(device).eval(), [each.to(device) for each in inputs]
    report = epifuse.fuse(model)
    settle(lambda: model(*inputs))
    assert_linked(lambda: model(*inputs), report, device)


@pytest.mark.slow
def test_a_pretrained_encoder_with_its_mask(device):
    model = downloaded(transformers.AutoModel, "sentence-transformers/all-MiniLM-L12-v2").to(device).eval()
    tokens, report = torch.randint(1000, 9000, (2, 12), device=device), epifuse.fuse(model)
    mask = (torch.arange(12, device=device) < torch.tensor([[12], [7]], device=device)).long()
    settle(lambda: model(tokens, attention_mask=mask))
    assert_linked(lambda: model(tokens.flip(0), attention_mask=mask.flip(0)), report, device)
    check(lambda: model(tokens, attention_mask=torch.ones_like(mask)))
