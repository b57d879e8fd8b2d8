"""Seeded random blocks made of what has gone wrong before, in random hands: each must be as in eager."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hazards import assert_as_eager, modes, outcome_of
from models import reasons
from support import runs

# Each makes `{new}` from `{a}` and `{b}`, which have one shape.
STEPS = [
    "{new} = s.up({a})",
    "{new} = s.down(F.gelu(s.up({a})))",
    "{new} = s.up({a}) * F.silu(s.down({a}))",
    "{new} = torch.tanh({a} * s.gain) + {b}",
    "{new} = ({a} * 0.5 + {b}).sin()",
    "{new} = F.softsign({a} + s.centre)",
    "{new} = F.layer_norm({a}, s.gain.shape, s.gain) * 2",
    "{new} = torch.tanh(({a} - s.centre) * 0.5) * s.gain",
    "{new} = {a} * {b}.detach().cos() + 1",
    "{new} = torch.where({b} > 9, {a}, -{a}) + torch.zeros_like({b})",
    "{new} = {a}.detach().tanh() * s.gain",
    "{new} = {a}.t().contiguous().t().tanh() * 2",
    "{new} = torch.cat([{a}, {b} * 2], 1)[:, ::2].tanh()",
    "{new} = {a}.view_as({a})",
    "{new} = {a} * 2; {new} += {b}",
    "{new} = {a}.flip(0); {new}[1:].mul_(0.5)",
    "{new} = F.dropout({a}, 0.25) + {b}",
    "{new} = {a} * Settings.strength + s.shift",
    "{new} = {a}.sin() * 2; s.centre.data.add_(0.25)",
    "{new} = {a}.cos() + 1; s.calls.append(1)",
    "with torch.no_grad():\n        scale = torch.linalg.cholesky(c)[0, 0]\n    {new} = {a}.tanh() * scale",
    "try:\n        {new} = {a} * torch.linalg.cholesky(c)[0, 0]\n    except RuntimeError:\n        {new} = {a} + 1",
]
EXCUSES = ["nothing that we run faster", "none of our kernels ran", "could not start again"]
RESULTS = ["{a}", "{a}", "{a}", "{a}[0]", "{a}.t()", "{a}.detach()"]


def source_of(chance):
    names, lines = ["x", "y"], ["def forward(s, x, y, c):"]
    for place in range(chance.randint(3, 6)):
        a, b = chance.choice(names[-2:]), chance.choice(names)
        names.append(f"v{place}")
        lines.append("    " + chance.choice(STEPS).format(new=names[-1], a=a, b=b))
    results = [
        names[-1],
        *(chance.choice(RESULTS).format(a=chance.choice(names[2:])) for _ in range(chance.randint(0, 2))),
    ]
    return "\n".join([*lines, f"    return {', '.join(results)},"])


def step(t, chance, block, settings):
    """One call, with what a caller may do before and after it."""
    if chance.random() < 0.3:
        settings.strength = chance.choice([0.5, 2.0])
    if chance.random() < 0.2:
        block.shift = chance.choice([0.0, 1.0])
    leaves = [t.data(trains=chance.random() < 0.7) for _ in range(2)]
    inputs = [leaf.sin() for leaf in leaves]
    covariance = torch.eye(2, device=t.device) * (-1 if chance.random() < 0.25 else 1)
    with torch.set_grad_enabled(chance.random() < 0.8):
        results = outcome_of(lambda: block(*inputs, covariance))
    if isinstance(results, type):
        return results
    seen = [
        [
            (
                y.detach().clone(),
                y.stride(),
                y.requires_grad,
                y._is_view() and any(y._base is each for each in (*results, *inputs)),
            )
            for y in results
        ]
    ]
    with torch.no_grad():
        for edited in chance.sample([*inputs, *results, block.centre, block.up.bias], chance.randint(0, 2)):
            edited.mul_(0.5)
    for x in inputs:
        if x.requires_grad:
            x.register_hook(lambda grad: seen.append(grad if grad is None else grad.stride()))
    order = chance.sample([*results, *inputs], len(results) + 2)
    block.zero_grad()
    for y in order:
        if y.requires_grad and (failure := outcome_of(lambda y=y: y.backward(t.data(*y.shape)))):
            return seen[:1], failure
    return seen, [each.grad for each in (*leaves, *block.parameters())]


@pytest.mark.parametrize("seed", range(40))
def test_random_blocks(device, seed):
    source = source_of(random.Random(seed))
    print(source)
    allowed = []

    def story(t):
        """Where eager's backward refuses an edit or a second pass, ours may allow it, and the rest is not compared."""
        chance, settings, seen = random.Random(seed), type("Settings", (), {"strength": 1.0}), []
        exec(source, names := {"torch": torch, "F": F, "nn": nn, "Settings": settings})
        block = t.block(names["forward"], centre=torch.zeros(t.width), shift=0.0, calls=[])
        for turn in range(4):
            torch.manual_seed(turn)
            outcome = step(t, random.Random(chance.random()), block, settings)
            if not t.fuses:
                allowed.append(isinstance(outcome, type) or outcome[1] is not RuntimeError)
            seen += [outcome if allowed[turn] else outcome[0][0], allowed[turn] and modes(device), len(block.calls)]
            block.calls.clear()
        torch.manual_seed(0), random.seed(0)
        return seen

    with runs() as ran:
        (report,) = assert_as_eager(story, device, because="")
    assert ran or any(why in reasons(report) for why in EXCUSES), report
