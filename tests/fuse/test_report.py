"""What the report says, and how long work shows."""

import io
import pickle
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import epifuse
from epifuse._fuse import example, progress
from epifuse._fuse.remedies import REMEDIES
from epifuse._fuse.report import Fused, Skipped
from models import GatedMLP, module_of

X = torch.randn(7, 32)


def deep(count, block=GatedMLP):
    """Its blocks are of a class of their own, so that no other test has captured them."""
    kind = type("Own", (block,), {})
    return nn.Sequential(*(kind() for _ in range(count)))


def test_equal_blocks_share_a_row():
    fused = [Fused(f"stage.{i}.blocks.{j}", "mlp", True, "hopper", j > 0) for i in (0, 1, 2, 5) for j in range(19)]
    fused += [Fused("", "2 blocks, linked", True, "hopper"), Fused("conv2", "a graph", True), Fused("a.{0}", "", True)]
    skipped = [Skipped(f"head_{i}", "it prints", "do not") for i in range(6)] + [Skipped("stage.0.blocks.0", "a chain")]
    assert str(epifuse.Report(fused, skipped)).splitlines() == [
        "77 fused (72 replayed), 6 left alone, 2 not called yet",
        "",
        "fused                             into              exact  replayed  route",
        "stage.{0-2,5}.blocks.0 (4)        mlp               yes              hopper",
        "stage.{0-2,5}.blocks.{1-18} (72)  mlp               yes    yes       hopper",
        "(model)                           2 blocks, linked  yes              hopper",
        "",
        "Not called yet: conv2, a.{0}",
        "",
        "Left alone: head_0, head_1, head_2, head_3 and 2 more",
        "  why: it prints",
        "  to do: do not",
        "Left alone: stage.0.blocks.0",
        "  why: a chain",
    ]


def test_a_deep_model_fits_on_a_screen_and_only_what_ran_counts():
    model = deep(57)
    report = epifuse.fuse(model)
    assert str(report).startswith("0 fused, 0 left alone, 57 not called yet")
    torch.no_grad()(model)(X)
    assert str(report).startswith("57 fused, 0 left alone\nCapturing 1 graph took")
    assert len(str(report).splitlines()) == 5
    assert [each.name for each in report.fused] == [*map(str, range(57))]
    assert report.capturing.tracing_seconds > 0 < report.capturing.first_run_seconds
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_a_report_stored_before_it_had_costs_still_prints():
    stored = pickle.loads(b"cepifuse._fuse.report\nReport\n((l(ltR.")
    vars(stored).pop("capturing", None), vars(stored).pop("example", None)
    assert str(stored) == "0 fused, 0 left alone"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model(X[:3]), "args[0] has another size"),
        (lambda model: model.eval()(X), "training mode changed"),
        (lambda model: torch.no_grad()(model)(X), "grad mode changed"),
        (lambda model: (setattr(model, "scale", 3), model(X)), "this no longer held: self.scale == 2"),
        (lambda model: (model.a.requires_grad_(False), model(X)), "has another requires_grad"),
        (lambda model: (model.a.register_forward_hook(lambda *_: None), model(X)), "a hook, wrapper or weight"),
    ],
)
def test_it_says_why_a_block_was_captured_again(change, cause):
    model = module_of(lambda self, x: F.gelu(self.b(x)) * self.a(x) * self.scale, scale=2)
    report = epifuse.fuse(model)
    model(X), model(X)
    assert (report.capturing.graphs, report.capturing.again) == (1, ())
    change(model)
    ((name, given),) = report.capturing.again
    assert (name, report.capturing.graphs) == ("", 2)
    assert cause in given
    assert f"Captured again: (model)\n  why: {given}" in str(report)


def test_a_refusal_keeps_dynamos_cause_and_place_and_has_a_remedy():
    def forward(self, x):
        return self.a(x).tanh() if x.sum() > 0 else self.b(x)

    model = module_of(forward)
    report = epifuse.fuse(model)
    model(X)
    assert "Data-dependent branching" in report.skipped[0].reason
    assert f"(at test_report.py:{forward.__code__.co_firstlineno + 1})" in report.skipped[0].reason
    assert "torch.where" in report.skipped[0].remedy
    assert all(each.remedy for each in report.skipped)


def test_each_remedy_answers_a_reason_that_is_still_given():
    files = Path(epifuse.__file__).parent.rglob("*.py")
    source = " ".join(each.read_text(encoding="utf-8") for each in files if each.name != "remedies.py")
    assert [phrase for phrases, _ in REMEDIES for phrase in phrases if phrase not in source] == ["Data-dependent"]


def test_an_example_is_timed_on_copies_and_its_bits_are_compared(device):
    def forward(self, x, notes):
        notes.append(None)
        return {"y": F.relu(self.a(x.mul_(2))) * len(notes) + torch.rand(64, device=x.device)}

    model, x = module_of(forward).to(device), X.to(device, copy=True)
    report = epifuse.fuse(model, example_inputs={"x": x, "notes": []})
    assert torch.equal(x.cpu(), 2 * X)
    assert report.example.same_bits is True
    assert report.example.eager_seconds > 0 < report.example.fused_seconds
    assert "with the same bits" in str(report).splitlines()[1]
    assert epifuse.fuse(model).example is None


def test_other_bits_are_told_from_a_model_that_does_not_repeat():
    def verdict(forward):
        model = module_of(forward, calls=[])
        return example.try_on(model, X, [model]).same_bits

    assert verdict(lambda self, x: x + example.trial.is_under_way.get()) is False
    assert verdict(lambda self, x: (self.calls.append(0), x + len(self.calls))) is None
    is_eager = example.trial.is_under_way.get
    assert verdict(lambda self, x: (self.calls.append(0), x + (len(self.calls) > 8 and not is_eager()))) is False
    assert verdict(lambda self, x: "no tensor") is None


def test_an_example_that_serves_only_once_is_audited_and_not_timed():
    model = module_of(lambda self, rows: self.inner(next(rows)), inner=deep(7))
    report = epifuse.fuse(model, example_inputs=((each for each in [X]),))
    assert report.example is None
    assert len([each for each in report.fused if each.route]) == 7


def test_the_profiler_shows_each_block_by_name():
    model = nn.Sequential()
    model.add_module("body", deep(7))
    epifuse.fuse(model)
    model(X)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(X)
    assert {f"epifuse Own body.{place}" for place in range(7)} <= {each.name for each in profile.events()}


@pytest.mark.parametrize(("is_terminal", "patience"), [(True, 0), (True, 3600), (False, 0)])
def test_only_a_terminal_shows_progress_and_only_of_long_work(monkeypatch, is_terminal, patience):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_PATIENCE", patience)
    shows, model = is_terminal and not patience, deep(1)[0]
    with progress.shown("waiting"):
        while shows and "waiting" not in screen.getvalue():
            time.sleep(0.01)
    epifuse.fuse(model)
    model(X)
    assert ("capturing Own" in screen.getvalue()) == shows
    assert screen.getvalue().endswith(" \r") if shows else not screen.getvalue()
