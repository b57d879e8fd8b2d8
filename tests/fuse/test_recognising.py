"""What a module computes decides whether it is fused, and never what it is called."""

import copy
import functools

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
    "broadcast gate": (lambda self, x: x * torch.sigmoid(self.out(x[:1])), ["linear(sigmoid)"]),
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
    assert ran or not expected


def test_nothing_moves_across_an_edit():
    assert not replacements(fuse_and_compare(module_of(edited_between).requires_grad_(False), torch.randn(5, 32))[0])


@pytest.mark.parametrize("act", [nn.GLU(), lambda z: z * torch.sigmoid(z)], ids=["F.glu", "x * sigmoid(x)"])
def test_equal_formulas_need_exact_false(device, act):
    model, x = module_of(lambda self, x: self.act(self.a(x)), act=act).to(device), randn(5, 32, device=device)
    report = fuse_and_compare(model, x)[0]
    assert not replacements(report)
    assert "exact=False" in {site.remedy for site in report.skipped}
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


def is_gelu(module):
    return type(module) is nn.GELU


def decorated(forward):
    return lambda self, x: forward(self, x)


def either(self, x, holds):
    return F.gelu(self.a(x)) if holds else F.relu(self.a(x))


# Each holds in eager, so it must hold in a capture too.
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
    epifuse.fuse(model)
    torch.testing.assert_close(model(x), F.gelu(model.a(x)))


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
        report = fuse_and_compare(nn.Sequential(nn.Linear(8, 8), glu), torch.randn(3, 8))[0]
        assert not any(each.startswith("linear_glu") for each in replacements(report))


class OwnTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.tanh(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0].square())


class ReversedTanh(OwnTanh):
    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].square() - 1)


class StraightTanh(OwnTanh):
    @staticmethod
    def backward(ctx, grad):
        return grad


class ClippedTanh(OwnTanh):
    @staticmethod
    def backward(ctx, grad):
        return (grad * (1 - ctx.saved_tensors[0].square())).clamp(-1e4, 1e4)


@pytest.mark.parametrize("kind", [OwnTanh, ReversedTanh, StraightTanh, ClippedTanh, Balancer])
def test_a_function_is_opened_only_if_its_backward_is_its_derivative(device, kind):
    model = module_of(lambda self, x: F.silu(self.out(kind.apply(self.out(x))))).to(device)
    report, _ = fuse_and_compare(model, randn(5, 32, device=device))
    assert replacements(report) == ["mlp(tanh, silu)" if kind is OwnTanh else "linear(silu)"]


def test_on_meta_and_in_inference_mode():
    with torch.device("meta"), torch.inference_mode():
        model = nn.Sequential(GatedMLP(), lynxnet2.LYNXNet2Block(32))
        epifuse.fuse(model)
        assert model.eval()(torch.empty(2, 5, 32, device="meta")).shape == (2, 5, 32)
