"""A capture is used only while all that it read still holds, and making one changes nothing of the caller's."""

import contextlib
import copy
import functools
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import epifuse
from epifuse._fuse import choice, graphs
from epifuse._patterns import matching
from hazards import assert_as_eager, mlp
from models import module_of, reasons
from support import assert_exact, runs


def scaled_with(change_it):
    """`change_it()` gives a function of the block and its result, and a change to what that reads."""

    def story(t):
        finish, change = change_it()
        block, x = t.block(lambda s, x: finish(s, s.inner(mlp(s, x))), inner=Scale()), t.data()
        before = block(x)
        with pytest.MonkeyPatch.context() as patch:
            change(block, patch)
            after = block(x)
        assert not torch.equal(before, after)
        return before, after, block(x)

    return story


class Scale(nn.Module):
    factor, factors = 2.0, [1.0, 2.0]

    def forward(self, x):
        return self.apply_to(x) * self.factors[0] * self.shift(0.5)

    def apply_to(self, x, more=1.0, *, less=1.0):
        return x * self.factor * more / less

    @staticmethod
    def shift(amount):
        return amount


def as_it_is(s, h):
    return h


def a_local_class():
    class Settings:
        strength = 1.0

    return lambda s, h: h * Settings.strength, lambda _, patch: patch.setattr(Settings, "strength", 0.25)


def a_base_class():
    base = type("Base", (), {"strength": 1.0})
    settings = type("Settings", (base,), {})()
    return lambda s, h: h * settings.strength, lambda _, patch: patch.setattr(base, "strength", 0.25)


def a_python_module():
    settings = types.ModuleType("settings")
    return lambda s, h: h * getattr(settings, "k", 1.0), lambda _, patch: patch.setattr(settings, "k", 3.0, False)


def edit_factors(_, patch):
    Scale.factors[0] = 4.0
    patch._setitem.append((Scale.factors, 0, 1.0))


def changing(change, finish=as_it_is):
    return lambda: (finish, change)


CHANGES = {
    "a local class": a_local_class,
    "a base class": a_base_class,
    "a Python module": a_python_module,
    "a class's number": changing(lambda _, patch: patch.setattr(Scale, "factor", 3.0)),
    "a class's list": changing(edit_factors),
    "a method on the class": changing(lambda _, patch: patch.setattr(Scale, "apply_to", lambda self, x: x * 5)),
    "a static method": changing(lambda _, patch: patch.setattr(Scale, "shift", staticmethod(lambda _: 3.0))),
    "a method on the instance": changing(lambda block, patch: patch.setitem(vars(block.inner), "apply_to", torch.sin)),
    "a number on the instance": changing(lambda block, patch: patch.setitem(vars(block.inner), "factor", 7.0)),
    "a default": changing(lambda _, patch: patch.setattr(Scale.apply_to, "__defaults__", (3.0,))),
    "a keyword's default": changing(lambda _, patch: patch.setitem(Scale.apply_to.__kwdefaults__, "less", 3.0)),
    "a child through vars": changing(lambda block, patch: patch.setitem(vars(block), "inner", nn.Tanh())),
    "a weight through vars": changing(lambda block, patch: patch.setitem(vars(block.up), "weight", block.down.weight)),
    "a child's call": changing(lambda block, patch: patch.setitem(vars(block.up), "_call_impl", torch.sin)),
    "PyTorch's own forward": changing(lambda _, patch: patch.setattr(nn.Linear, "forward", lambda s, x: x.flip(0))),
    "a tensor's method": changing(
        lambda _, patch: patch.setattr(torch.Tensor, "tanh", lambda x: x.sin() * 3), lambda s, h: h.tanh() * 2
    ),
    "weights that come to be tied": changing(
        lambda block, patch: patch.setitem(block.down._parameters, "weight", block.up.weight),
        lambda s, h: h * (2 if s.up.weight is s.down.weight else 1),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call(device, change):
    assert_as_eager(scaled_with(CHANGES[change]), device)


@pytest.mark.parametrize("on_class", [False, True])
def test_seamless_tiling(device, on_class, monkeypatch):
    def tiled(self, x, weight, bias):
        return F.conv2d(F.pad(x, (1, 1, 1, 1), "circular"), weight, bias)

    def story(t):
        block, x = (
            t.block(lambda s, x: mlp(s, s.conv(x[None, None])[0, 0]), conv=nn.Conv2d(1, 1, 3, padding=1)),
            t.data(),
        )
        block(x)
        with monkeypatch.context() as patch:
            patch.setattr(
                *(nn.Conv2d, "_conv_forward", tiled)
                if on_class
                else (block.conv, "_conv_forward", functools.partial(tiled, None))
            )
            return block(x)

    assert_as_eager(story, device)


def test_a_change_to_a_class_that_was_not_read_costs_no_capture(monkeypatch):
    model, x = module_of(lambda self, x: self.inner(F.gelu(self.a(x))), inner=Scale()), torch.randn(3, 32)
    epifuse.fuse(model)
    model(x)
    monkeypatch.setattr(graphs.Graphs, "add", lambda *_: pytest.fail("it was captured again"))
    monkeypatch.setattr(Scale, "calls", 1, raising=False)
    with runs("elementwise"):
        copy.deepcopy(model)(x)


def test_functions_that_differ_only_in_a_default(device):
    def story(t):
        block = t.block(lambda s, x, finish: finish(mlp(s, x)))
        return [block(t.data(), lambda h, k=k: h * k) for k in (0.5, 3.0)]

    assert_as_eager(story, device)


ALIASES = {
    "lists": (lambda: [1.0], lambda a, b: a.append(2.0) or len(b)),
    "dicts": (lambda: {"k": 1.0}, lambda a, b: a.update(k=3.0) or b["k"]),
    "objects": (lambda: types.SimpleNamespace(k=1.0), lambda a, b: 2 if a is b else 1),
    "modules": (Scale, lambda a, b: setattr(a, "factor", 3.0) or b.factor),
}


@pytest.mark.parametrize("kind", ALIASES)
@pytest.mark.parametrize("are_same", [(False, True), (True, False)], ids=str)
def test_two_arguments_come_to_be_one_object(device, kind, are_same):
    make, use = ALIASES[kind]

    def story(t):
        block = t.block(lambda s, x, a, b: mlp(s, x) * use(a, b))
        return [block(t.data(), first := make(), first if is_same else make()) for is_same in are_same]

    assert_as_eager(story, device)


@pytest.mark.parametrize("wrap", [float, lambda zero: (1.0, zero)], ids=["alone", "in a tuple"])
def test_the_sign_of_a_zero(device, wrap):
    def story(t):
        block, x = t.block(lambda s, x: mlp(s, x) * (s.zero if type(s.zero) is float else s.zero[1])), t.data()
        return [setattr(block, "zero", wrap(zero)) or block(x).signbit().float() for zero in (0.0, -0.0)]

    assert_as_eager(story, device)


def test_a_weight_that_is_frozen_and_thawed(device):
    def story(t):
        block, x = t.block(mlp), t.data()
        return [block.requires_grad_(trains)(x) for trains in (False, False, True, True, False)]

    assert_as_eager(story, device)


def test_a_cached_tensor(device):
    def story(t):
        table = functools.lru_cache(lambda width: torch.randn(width, device=device))
        block, x = t.block(lambda s, x: mlp(s, x) * table(t.width)), t.data()
        return block(x), block(x)

    assert_as_eager(story, device, because="whose results are cached")


def test_a_cached_number_that_is_out_of_date(device):
    def story(t):
        settings = [1.0]
        strength = functools.cache(lambda: settings[0])
        block, x = t.block(lambda s, x: F.dropout(mlp(s, x)) * strength()), t.data()
        first, settings[0] = block(x), 3.0
        return first, block(x), strength.cache_clear(), block(x)

    assert_as_eager(story, device)


def wraps_its_child(s, x):
    s.up.forward = lambda x: x * 3
    return F.dropout(mlp(s, x))


def test_a_child_that_is_wrapped_during_the_call(device):
    assert_as_eager(lambda t: t.block(wraps_its_child)(t.data()), device, because="replaces a module's forward")


def with_a_default(log):
    def helper(seen=[]):  # noqa: B006
        seen.append(1)
        log[:] = seen

    return lambda h: helper() or h


def when_it_is_freed(log):
    kind = type("Timer", (), {"__del__": lambda self: log.append(1)})
    return lambda h: kind() and h


def in_a_generator(log):
    def numbers():
        try:
            yield from (2, 3)
        finally:
            log.append(1)

    return lambda h: h * next(numbers())


def in_a_function(log):
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            log.append(1)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    return Counted.apply


@pytest.mark.parametrize("helper", [with_a_default, when_it_is_freed, in_a_generator, in_a_function])
def test_a_helpers_side_effect_happens_once_a_call(device, helper):
    def story(t):
        finish = helper(log := [])
        block = t.block(lambda s, x: finish(F.dropout(mlp(s, x))))
        return [block(t.data()) for _ in range(3)], len(log)

    assert_as_eager(story, device, because="")


@pytest.mark.parametrize("is_mistaken", [False, True])
def test_a_block_that_asks_a_result_for_its_strides(device, is_mistaken, request):
    name = f"flipped_{device}_{is_mistaken}"
    flipped = torch.library.custom_op(
        f"epifuse_tests::{name}",
        lambda x: x.t().clone(memory_format=torch.contiguous_format).t(),
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
    )
    flipped.register_fake(lambda x: x.new_empty(x.shape) if is_mistaken else x.new_empty(x.shape[::-1]).t())

    def forward(s, x):
        h = flipped(F.dropout(mlp(s, x)))
        return h.tanh() * (2 if h[1:].t().stride(1) == 1 else 3)

    story = torch.no_grad()(lambda t: t.block(forward)(t.data()))
    assert_as_eager(story, device, because="not what the trace took them to be" if is_mistaken else None)


def test_a_pure_graph_that_differs_from_its_forward_is_never_used(monkeypatch):
    run_mlp = matching.run_mlp
    monkeypatch.setattr(matching, "run_mlp", functools.wraps(run_mlp)(lambda *arguments: 2 * run_mlp(*arguments)))
    model, x = module_of(lambda self, x: self.a(x).tanh()), torch.randn(7, 32)
    report = epifuse.fuse(model)
    for _ in range(2):
        assert_exact(model(x), model.a(x).tanh())
    assert "does not give what its own forward gives" in reasons(report)


def updated(s, x, cache):
    return cache.update(*[mlp(s, x)[None, None]] * 2, s.layer_idx)[0]


def layers_or_none(cache):
    try:
        return len(cache.is_sliding) + 2
    except Exception:
        return 1


CACHES = {
    "its length": (lambda s, x, cache: mlp(s, x) * (2 if len(cache) > s.layer_idx else 1), "the whole cache"),
    "in a try": (lambda s, x, cache: mlp(s, x) * layers_or_none(cache), "the whole cache"),
    "its truth": (lambda s, x, cache: F.dropout(mlp(s, x)) * (2 if cache else 1), None),
    "its class": (lambda s, x, cache: updated(s, x, cache) * (1 + isinstance(cache, transformers.DynamicCache)), None),
    "handed on": (lambda s, x, cache: (updated(s, x, cache), cache), None),
    "handed on in a list": (lambda s, x, cache: (updated(s, x, cache), [cache]), "hands its cache on"),
    "unused": (lambda s, x, cache: mlp(s, x), None),
}


@pytest.mark.parametrize("use", CACHES)
def test_a_cache_is_as_eager_would_have_it(device, use):
    forward, because = CACHES[use]

    @torch.no_grad()
    def story(t):
        block, cache, seen = t.block(forward, layer_idx=1), transformers.DynamicCache(), []
        for _ in range(2):
            y = block(t.data(), cache)
            seen += [(y[0], y[1] is cache) if type(y) is tuple else y, len(cache.layers), cache.get_seq_length(1)]
        return seen

    assert_as_eager(story, device, because=because)


def test_a_lazy_layer_draws_its_weights_in_its_turn(device):
    def story(t):
        block = t.block(lambda s, x: s.last(F.dropout(mlp(s, x))), last=nn.LazyLinear(3))
        return block(t.data()), block(t.data())

    assert_as_eager(story, device)


def test_the_limits_on_captures_lift(monkeypatch):
    for holder, name, value in (
        (graphs, "_MOST_GRAPHS", 3),
        (graphs, "_STALE", 30),
        (choice, "_CALLS_FOR_A_CAPTURE", 40),
    ):
        monkeypatch.setattr(holder, name, value)
    monkeypatch.setattr(choice, "_MOST_CAPTURES", 4)
    model, x = module_of(lambda self, x: F.gelu(self.a(x)) * self.k), torch.randn(3, 32)

    def is_fused_after(calls, k):
        model.k = k
        for _ in range(calls):
            with runs() as ran:
                model(x)
        return bool(ran)

    report = epifuse.fuse(model)
    assert [is_fused_after(1, k + 0.5) for k in range(4)] == [True, True, True, False]
    assert "are using 3 graphs" in reasons(report)
    assert is_fused_after(20, 3.5)
    assert not is_fused_after(1, 4.5)
    assert "changed more than 4 times" in reasons(report)
    assert is_fused_after(20, 4.5)
    epifuse.unfuse(model)
    epifuse.fuse(model)
    assert all(is_fused_after(1, k + 0.5) for k in range(5, 8))


def test_a_block_that_returns_an_object_of_its_own_making(device):
    def story(t):
        block = t.block(lambda s, x: transformers.modeling_outputs.BaseModelOutput(mlp(s, x).tanh() * 2))
        return block(t.data()).last_hidden_state

    assert_as_eager(story, device)


@pytest.mark.parametrize("sets_priority", [False, True])
def test_a_block_that_chooses_its_attention_leaves_the_callers_choice_in_force(device, sets_priority):
    def forward(s, x):
        heads = mlp(s, x).unflatten(-1, (-1, 8)).transpose(0, 1)[None]
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=sets_priority):
            return F.scaled_dot_product_attention(heads, heads, heads)

    @torch.no_grad()
    def story(t):
        block, seen, usual = t.block(forward), [], [*map(SDPBackend, torch._C._get_sdp_priority_order())]
        for around in contextlib.nullcontext(), sdpa_kernel(SDPBackend.MATH), contextlib.nullcontext():
            # PyTorch's own `sdpa_kernel` would leave the order changed, for later tests.
            with sdpa_kernel(usual, set_priority=True), around:
                seen += block(t.data()), torch.backends.cuda.flash_sdp_enabled()
        return seen

    assert_as_eager(story, device)
