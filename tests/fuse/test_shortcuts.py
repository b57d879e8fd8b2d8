"""Guards that are skipped while a block is unchanged must still see every change."""

import collections
import gc
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import epifuse
from epifuse._capture import guard_tree, words
from models import assert_near

pytestmark = pytest.mark.skipif(not words.dicts_have_versions(), reason="this Python's dicts have no versions")


class Scale(nn.Module):
    def __init__(self, factor=2.0):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


class Shift(Scale):
    def forward(self, x):
        return x + self.factor


class Settings:
    gain = property(lambda self: self.values["gain"])

    def __init__(self):
        self.values = {"gain": 1.0}


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.scale = nn.Linear(16, 16), Scale()
        self.steps = nn.Sequential(Scale(3.0), Shift(1.0))
        self.table, self.terms, self.pair = {"a": 1.0, "b": 2.0}, [1.0, 2.0], (1.0, [2.0])
        self.ordered, self.settings = collections.OrderedDict(a=1.0, b=2.0), Settings()
        self.register_buffer("offset", torch.randn(5, 16))

    def forward(self, x):
        y = self.steps(self.scale(F.gelu(self.up(x)))) * self.settings.gain + self.pair[1][0]
        for term in *self.table.values(), *self.terms, *self.ordered.values():
            y = y * 0.5 + term
        y = y * 2 if x is self.offset or hasattr(self, "extra") or hasattr(self.up.weight, "extra") else y
        return (y if self.training else -y) + self.offset + self.up.bias.requires_grad + self.offset.shape[0]


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x):
        return self.inner(x).sin()


def assign_often(inner):
    for turn in range(100):  # so that the interpreter takes its own shortcuts
        object.__setattr__(inner.scale, "factor", float(turn))


def put_last(table, key):
    table[key] = table.pop(key)


CHANGES = {
    "an attribute": lambda m: setattr(m.scale, "factor", 3.0),
    "an attribute, often": assign_often,
    "a new attribute": lambda m: setattr(m, "extra", None),
    "a new buffer": lambda m: m.register_buffer("extra", torch.ones(1)),
    "an attribute of a weight": lambda m: setattr(m.up.weight, "extra", None),
    "the whole dict": lambda m: object.__setattr__(m.scale, "__dict__", vars(Scale(5.0))),
    "the class": lambda m: setattr(m.scale, "__class__", Shift),
    "a forward": lambda m: setattr(m.up, "forward", torch.tanh),
    "a hook": lambda m: m.up.register_forward_hook(lambda *given: -given[2]),
    "a hook before": lambda m: m.scale.register_forward_pre_hook(lambda _, given: -given[0]),
    "a child": lambda m: setattr(m, "scale", Shift()),
    "a child more": lambda m: m.steps.append(Scale()),
    "the order of children": lambda m: put_last(m.steps._modules, "0"),
    "eval": lambda m: m.eval(),
    "a dict's value": lambda m: m.table.update(b=3.0),
    "a dict's order": lambda m: put_last(m.table, "a"),
    "an OrderedDict's order": lambda m: m.ordered.move_to_end("a"),
    "a list": lambda m: m.terms.reverse(),
    "a list in a tuple": lambda m: m.pair[1].insert(0, 5.0),
    "what a property reads": lambda m: m.settings.values.update(gain=2.0),
    "freezing": lambda m: m.up.bias.requires_grad_(False),
    "a buffer's shape": lambda m: setattr(m.offset, "data", m.offset[:1]),
    "swapping tensors": lambda m: torch.utils.swap_tensors(m.offset, torch.ones(1, 16)),
}


def settled(x, kind=Outer):
    block = kind()
    report = epifuse.fuse(block)
    for _ in range(5):
        block(x)
    site = report._sites[""]
    assert site.chooser.checker._long_ways == {site.last.capture: 2}
    return block, report


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_is_seen(change):
    x = torch.randn(5, 16)
    block, report = settled(x)
    before = block(x)
    CHANGES[change](block.inner)
    expected = block.inner(x).sin()
    assert not torch.allclose(expected, before)
    for _ in range(5):
        assert_near(block(x), expected)
    assert "epifuse failed" not in str(report)


def closing_over(terms, table):
    def apply(x, first=1.0, *, second=1.0):
        return x * first + second + terms[0](x) * terms[1] + table["a"]

    return apply


def set_cell(function, name, value):
    function.__closure__[function.__code__.co_freevars.index(name)].cell_contents = value


def renew_often(function):
    for turn in range(2, 6):  # so that the new objects take the old ones' addresses
        set_cell(function, "terms", (lambda x, turn=turn: x * turn, 1.0 * turn))


class Constants:
    gain = 1.0


class Borrowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 16)

    def forward(self, x):
        y = SHARED.apply(F.gelu(self.up(x))) * GAIN * Constants.gain * SHARED.constants.gain
        return y if ALIAS is SHARED.constants else -y


GAIN, SHARED, ALIAS = 1.0, types.ModuleType("shared"), Constants()
ELSEWHERE = {
    "a global": lambda patch: patch.setitem(globals(), "GAIN", 2.0),
    "a class's attribute": lambda patch: patch.setattr(Constants, "gain", 2.0),
    "an attribute that hides the class's": lambda patch: patch.setitem(vars(ALIAS), "gain", 2.0),
    "a function of a module": lambda patch: patch.setattr(SHARED, "apply", torch.sin),
    "one of PyTorch's": lambda patch: patch.setattr(F, "gelu", torch.sin),
    "a default": lambda patch: patch.setattr(SHARED.apply, "__defaults__", (2.0,)),
    "a keyword's default": lambda patch: patch.setitem(SHARED.apply.__kwdefaults__, "second", 2.0),
    "code": lambda patch: patch.setattr(SHARED.terms[0], "__code__", (lambda x: -x).__code__),
    "a cell": lambda _: set_cell(SHARED.apply, "table", {"a": 2.0}),
    "a cell, often": lambda _: renew_often(SHARED.apply),
    "a dict in a cell": lambda _: SHARED.table.update(a=2.0),
    "two names for one object": lambda patch: patch.setitem(globals(), "ALIAS", Constants()),
}


@pytest.mark.parametrize("change", ELSEWHERE)
@torch.no_grad()
def test_a_change_outside_the_block_is_seen(change, monkeypatch):
    SHARED.terms, SHARED.table, SHARED.constants = (lambda x: x, 1.0), {"a": 1.0}, ALIAS
    SHARED.apply, x = closing_over(SHARED.terms, SHARED.table), torch.randn(5, 16)
    if change == "a cell, often":
        del SHARED.terms
    block, _ = settled(x, Borrowing)
    before = block(x)
    ELSEWHERE[change](monkeypatch)
    expected = Borrowing.forward(block, x)
    assert not torch.allclose(expected, before)
    for _ in range(5):
        assert_near(block(x), expected)


@torch.no_grad()
def test_what_changes_at_each_call_leaves_the_rest_of_the_shortcut_open():
    block, x = Outer(), torch.randn(5, 16)
    report = epifuse.fuse(block)
    for turn in range(20):
        block.inner.scale.unread = turn
        assert_near(block(x), block.inner(x).sin())
    assert [*report._sites[""].chooser.checker._long_ways.values()] <= [3]
    block.inner.scale.factor = 5.0
    assert_near(block(x), block.inner(x).sin())


@torch.no_grad()
def test_an_argument_that_is_one_of_its_tensors():
    block, _ = settled(torch.randn(5, 16))
    assert_near(block(block.inner.offset), block.inner(block.inner.offset).sin())


@torch.no_grad()
def test_most_guards_are_skipped_and_nothing_is_kept_alive():
    block, report = settled(torch.randn(5, 16))
    site = report._sites[""]
    whole, shortcut = site.last.capture.shortcuts._tree, site.chooser.checker._shortcuts[site.last.capture]
    left = [each.manager.get_source() for each in guard_tree.all_in(guard_tree.tree_of(shortcut.rest.__self__))]
    for source in "._forward_pre_hooks", ".factor", "['bias']", ".gelu", "['forward'].__code__":
        assert any(each.manager.get_source().endswith(source) for each in guard_tree.all_in(whole))
        assert [each for each in left if each.endswith(source)] == []
    gc.collect()
    parts = [weakref.ref(each) for each in (block, block.inner.up, block.inner.up.weight)]
    del block
    assert [each() for each in parts] == [None] * 3


@torch.no_grad()
def test_a_tied_weight_does_not_close_the_shortcut():
    def tied():
        block = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
        block[2].weight = block[0].weight
        return block

    x = torch.randn(5, 16)
    block, _ = settled(x, tied)
    block[2].weight = nn.Parameter(-block[0].weight)
    assert_near(block(x), block[2](F.gelu(block[0](x))))


@torch.no_grad()
def test_threads_on_the_short_way_and_the_long():
    x = torch.randn(5, 16)
    block, report = settled(x)
    capture, scope = (
        report._sites[""].last.capture,
        {"forward": Outer.forward, "module": block, "args": (x,), "kwargs": {}},
    )
    rest, interval = capture.shortcuts.from_now(scope).rest, sys.getswitchinterval()
    check = torch.no_grad()(lambda way: all(capture.holds(scope, *way) for _ in range(3000)))
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(check, [(), (rest,)])) == [True, True]
    finally:
        sys.setswitchinterval(interval)
