"""What a module computes decides whether it is fused, and never what it is called."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import epifuse
from epifuse._activations import ACTIVATIONS
from epifuse._cli import lynxnet2
from models import GatedMLP, assert_same, fuse_and_compare, module_of, replacements, results, swiglu, swoosh
from support import every_float, randn, runs


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name != "identity"])
def test_every_activation_alone_and_as_a_gate(device, name):
    act, x = ACTIVATIONS[name], randn(5, 32, device=device, dtype=torch.bfloat16)
    for forward, expected in (
        (lambda self, x: act(self.a(x)), f"linear({name})"),
        (lambda self, x: self.a(x) * act(self.b(x)), f"linear_glu({name} gate)"),
    ):
        report, _ = fuse_and_compare(module_of(forward).to(device, x.dtype), x)
        assert replacements(report) == [expected]


def gate_first(self, x):
    gate, value = self.a(x).chunk(2, dim=-1)
    return self.out(F.silu(gate) * value)


def sliced(self, x):
    z = self.a(x)
    half = z.shape[-1] // 2
    return z[..., :half] * z[..., half:].sigmoid()


def split_after_softsign(self, x):
    value, gate = torch.chunk(F.softsign(self.a(x)), 2, dim=-1)
    return value * gate


def wavenet(self, x):
    first, second = self.a(x).split([32, 32], -1)
    return torch.sigmoid(first) * torch.tanh(second)


def clamped_gate(self, x):
    value, gate = self.a(x).chunk(2, -1)
    return self.out(value * F.silu(gate.clamp(max=0.5)))


def reused_half(self, x):
    value, gate = self.a(x).chunk(2, -1)
    return value * F.silu(gate) + gate


def edited_between(self, x):
    z = self.a(x)
    x.mul_(1)
    return F.gelu(z)


SPELLINGS = {
    "gate first": (gate_first, ["mlp(silu gate, plain)"]),
    "slices": (sliced, ["linear_glu(sigmoid gate)"]),
    "softsign before the split": (split_after_softsign, ["linear_glu(softsign gate on softsign)"]),
    "two activations": (wavenet, ["linear_glu(tanh gate on sigmoid)"]),
    "clamped product": (lambda self, x: swiglu(self.a(x)).clamp(-0.1, 0.1), ["linear_glu(silu gate)"]),
    "lopsided clamp": (lambda self, x: self.out(swiglu(self.a(x)).clamp(-0.1, 0.2)), ["linear_glu(silu gate)"]),
    "clamped gate": (clamped_gate, ["glu(silu gate)"]),
    "multiplier": (lambda self, x: self.out(swiglu(self.a(x)) * 1.5), ["linear_glu(silu gate)"]),
    "scaled sum": (lambda self, x: F.gelu(self.a(x) * 2), []),
    "reused half": (reused_half, ["glu(silu gate)"]),
    "reused sum": (lambda self, x: (lambda z: F.gelu(z) + z)(self.a(x)), []),
    "in place": (lambda self, x: F.relu(self.a(x), inplace=True), ["linear(relu)"]),
    "swoosh": (lambda self, x: swoosh(self.a(x)), ["linear(swoosh_l)"]),
    "written softsign": (lambda self, x: (lambda z: z / (1 + z.abs()))(self.a(x)), ["linear(softsign)"]),
    "bias": (lambda self, x: F.silu(x + self.out.bias), ["activate(bias + silu)"]),
    "broadcast gate": (lambda self, x: x * torch.sigmoid(self.out(x[:1])), ["glu(sigmoid gate)"]),
    "other GELU": (lambda self, x: (lambda z: z * torch.sigmoid(1.7 * z))(self.a(x)), ["glu(sigmoid gate)"]),
}


@every_float
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_and_look_alikes(device, dtype, spelling):
    forward, expected = SPELLINGS[spelling]
    model, x = module_of(forward).to(device, dtype), randn(3, 9, 32, device=device, dtype=dtype, scale=3)
    original = copy.deepcopy(model)
    report = epifuse.fuse(model)
    with runs() as ran:
        actual = results(model, x)
    assert_same(actual, results(original, x))
    assert replacements(report) == expected
    assert ran or not expected or spelling == "broadcast gate"


def test_nothing_moves_across_an_edit():
    report = epifuse.fuse(module_of(edited_between))
    assert not report.fused
    assert "may edit a tensor" in report.skipped[0].reason


@pytest.mark.parametrize("act", [nn.GLU(), lambda z: z * torch.sigmoid(z)], ids=["F.glu", "x * sigmoid(x)"])
def test_equal_formulas_need_exact_false(device, act):
    model, x = module_of(lambda self, x: self.act(self.a(x)), act=act).to(device), randn(5, 32, device=device)
    report = epifuse.fuse(model)
    assert not report.fused
    assert report.skipped[0].remedy == "exact=False"
    assert [site.exact for site in fuse_and_compare(model, x, exact=False)[0].fused] == [False]


class Balancer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Unknown(nn.Module):
    def forward(self, x):
        return x.sort().values


def remembers(self, x):
    self.last = self.a(x)
    return F.gelu(self.last)


def without_grad(self, x):
    with torch.no_grad():
        return F.gelu(self.a(x))


def swallows(self, x):
    try:
        scale = x.max().item()
    except Exception:
        scale = 1
    return F.gelu(self.a(x)) * scale


def counts(self, x):
    global CALLS
    CALLS += 1
    return F.gelu(self.a(x))


CALLS = 0
LEAKED = []
LEFT_ALONE = {
    "on the host": lambda self, x: F.gelu(self.a(x)) if x.abs().item() > 0 else x,
    "max": swallows,
    "dtype": lambda self, x: F.gelu(self.a(x).clamp(-1, 1) if x.dtype == torch.float16 else self.a(x)),
    "device": lambda self, x: F.gelu(self.a(x)) if x.is_cuda else F.relu(self.a(x)),
    "grad mode": lambda self, x: F.gelu(self.a(x)) if torch.is_grad_enabled() else F.relu(self.a(x)),
    "autocast": lambda self, x: F.relu(self.a(x)) if torch.is_autocast_enabled() else F.gelu(self.a(x)),
    "requires_grad": lambda self, x: F.gelu(self.a(x)) if x.requires_grad else x,
    "shape": lambda self, x: F.gelu(self.a(x)) if x.shape[0] > 100 else x,
    "random": lambda self, x: F.gelu(self.a(x)) if random.random() < 0.999 else x,
    "draws": lambda self, x: F.gelu(self.a(x)) if np.random.rand() < 0.999 else x,
    "rand": lambda self, x: F.gelu(self.a(x)) if torch.rand(()) < 0.999 else x,
    "autograd.Function": lambda self, x: F.gelu(Balancer.apply(self.a(x))),
    "does not know": lambda self, x: F.gelu(self.a(self.unknown(x))),
    "sets self.last": remembers,
    "changes the grad mode": without_grad,
    "sets a global": counts,
    "keeps a tensor": lambda self, x: LEAKED.append(x) or F.gelu(self.a(x)),
}


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_left_alone_with_the_reason(reason):
    model = module_of(LEFT_ALONE[reason], act=nn.GELU(), unknown=Unknown())
    states = random.getstate(), np.random.get_state()[2], torch.get_rng_state()
    report = epifuse.fuse(model)
    assert not report.fused
    assert reason in report.skipped[0].reason
    assert states[:2] == (random.getstate(), np.random.get_state()[2])
    assert torch.equal(states[2], torch.get_rng_state())


def is_gelu(module):
    return type(module) is nn.GELU


def decorated(forward):
    return lambda self, x: forward(self, x)


def either(self, x, holds):
    return F.gelu(self.a(x)) if holds else F.relu(self.a(x))


# Each holds for the real objects, so it must hold for their stand-ins too, or stop the recording.
SELF_INSPECTIONS = {
    "a child's type": lambda self, x: either(self, x, type(self.act) is nn.GELU),
    "its own type": lambda self, x: either(self, x, type(self).__name__ == "Custom"),
    "the input's type": lambda self, x: either(self, x, type(x) == torch.Tensor),  # noqa: E721
    "in a helper": lambda self, x: either(self, x, is_gelu(self.act)),
    "in an attribute": lambda self, x: either(self, x, self.test(self.act)),
    "under a decorator": decorated(lambda self, x: either(self, x, type(self.act) is nn.GELU)),
    "in a generator": lambda self, x: either(self, x, any(type(each) is nn.GELU for each in [self.act])),
    "identity": lambda self, x: either(self, x, self.act is self.same),
    "id": lambda self, x: either(self, x, id(self.act) == id(self.same)),
    "equality": lambda self, x: either(self, x, self.act == self.same),
    "membership": lambda self, x: either(self, x, self.act in {self.same}),
    "text": lambda self, x: either(self, x, "GELU" in f"{self.act}"),
    "a Parameter": lambda self, x: either(self, x, isinstance(self.a.weight, nn.Parameter)),
    "a class's name": lambda self, x: either(self, x, x.__class__.__name__ == "Tensor"),
    "a mark on a weight": lambda self, x: either(self, x, hasattr(self.a.weight, "is_marked")),
    "a size": lambda self, x: either(self, x, isinstance(x.shape[0], int) and isinstance(x.shape, tuple)),
    "isinstance": lambda self, x: either(self, x, isinstance(self.act, nn.GELU)),
}


@pytest.mark.parametrize("inspection", SELF_INSPECTIONS)
def test_a_forward_that_inspects_its_objects_keeps_its_branch(inspection):
    act, x = nn.GELU(), torch.randn(5, 32)
    model = module_of(SELF_INSPECTIONS[inspection], act=act, same=act, test=functools.partial(is_gelu))
    model.a.weight.is_marked = True
    report = epifuse.fuse(model)
    torch.testing.assert_close(model(x), F.gelu(model.a(x)))
    assert bool(report.fused) == (inspection in ("a class's name", "a size", "isinstance"))


def test_a_type_in_an_error_message_is_no_obstacle():
    def forward(self, x):
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{type(self).__name__} got a {type(x)}")
        return F.gelu(self.a(x))

    assert replacements(fuse_and_compare(module_of(forward), torch.randn(5, 32))[0]) == ["linear(gelu)"]


def test_a_branch_on_training_gets_both_plans(device):
    model = module_of(lambda self, x: F.gelu(self.a(x)) if self.training else F.relu(self.b(x))).to(device)
    original, x = copy.deepcopy(model), randn(5, 32, device=device)
    epifuse.fuse(model)
    for training in (False, True):
        with runs("elementwise"):
            assert_same(results(model.train(training), x), results(original.train(training), x))


@pytest.mark.parametrize("training", [False, True])
def test_active_dropout_stays_active(device, training):
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.5), nn.Linear(64, 8)).to(device)
    report, _ = fuse_and_compare(model.train(training), randn(50, 32, device=device))
    assert replacements(report)[0] == ("linear(gelu)" if training else "mlp(gelu, plain)")


def test_a_sequential_may_hold_anything():
    model = nn.Sequential(
        Unknown(), nn.Linear(32, 64), nn.SiLU(), nn.BatchNorm1d(64), nn.Linear(64, 8), nn.Tanh(), nn.LSTM(8, 4)
    )
    report, ran = fuse_and_compare(model, torch.randn(6, 32))
    assert sorted(replacements(report)) == ["linear(silu)", "linear(tanh)"]
    assert ran["elementwise"] == 2


def test_a_known_name_proves_nothing():
    class ATanGLU(lynxnet2.ATanGLU):
        def forward(self, x):
            return super().forward(x).clamp(-5000, 5000) if x.abs().max().item() > 0 else x

    class SoftSignGLU(lynxnet2.SoftSignGLU):
        def forward(self, x):
            return super().forward(Balancer.apply(x))

    for glu in (ATanGLU(), SoftSignGLU()):
        assert not epifuse.fuse(nn.Sequential(nn.Linear(8, 8), glu)).fused


def test_on_meta_and_in_inference_mode():
    with torch.device("meta"), torch.inference_mode():
        model = nn.Sequential(GatedMLP(), lynxnet2.LYNXNet2Block(32))
        assert replacements(epifuse.fuse(model)) == ["mlp(silu gate, plain)", "mlp(atan gate, atan gate, plain)"]
        assert model.eval()(torch.empty(2, 5, 32, device="meta")).shape == (2, 5, 32)
