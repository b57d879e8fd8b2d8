"""Chains in training: the kernels that their backward takes, what it saves, and autograd's other uses."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from chains import POINTWISE, ROTARY, ROWS, modulated
from epifuse._program import evaluating_on_the_cpu
from epifuse._program.gradients import Derivative
from programs import Trained
from support import assert_close, assert_exact, differentiate, every_float, randn, runs

BINARY = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "logaddexp", "maximum", "minimum")},
    "alpha": lambda x, y: torch.sub(x, y, alpha=0.3),
    "addcmul": lambda x, y: torch.addcmul(y, x, y),
    "either": lambda x, y: torch.where(x > y, x, y),
    "detach": lambda x, y: x * y.detach() + y,
}


def check_closely(function, *inputs, launches=None):
    trained = Trained(function)
    trained.check(*inputs, launches=launches)
    truth = differentiate(function, inputs, torch.float64)[1]
    assert_close(trained(*inputs)[1], differentiate(function, inputs)[1], truth)
    return trained


@pytest.mark.parametrize("name", [*POINTWISE, *BINARY])
def test_every_derivative(device, name):
    """In float64 nothing hides behind rounding. The points include those where a slope jumps."""
    x = torch.cat([torch.arange(-8, 8, device=device) / 2, 3 * torch.randn(48, device=device)]).double()
    inputs = [x] if name in POINTWISE else [x, x.abs().masked_fill(x == 0, 1)]

    def function(*operands):
        return -(POINTWISE | BINARY)[name](*operands).neg()

    trained = Trained(function)
    grads = trained(*inputs)[1]
    assert (trained.backward_launches, trained.left) == (1, ())
    torch.testing.assert_close(grads, differentiate(function, inputs)[1], equal_nan=True)


def test_a_masked_infinity_stays_masked(device):
    x = torch.tensor([-1.0, 0, 4, 9], device=device)
    (grad,) = Trained(lambda x: x.relu().sqrt())(x)[1]
    assert_exact(grad, differentiate(lambda x: x.relu().sqrt(), [x])[1][0])
    assert grad.isfinite().all()


@every_float
@pytest.mark.parametrize("width", [64, 132, 1152, 5120])
def test_residual_norm_and_modulation(device, dtype, width):
    """One pass makes both large gradients and starts the three sums, and a second ends those."""
    x, y = (randn(2, 333 if device == "cuda" else 19, width, device=device, dtype=dtype, scale=3) + 1 for _ in range(2))
    small = [randn(2, width, device=device, dtype=dtype) for _ in range(3)]

    def both(*inputs):
        return torch.dstack(modulated(*(each.flip(0) for each in inputs))[::-1])

    check_closely(both, x, y, *small, launches=(1, 2))


@pytest.mark.parametrize("name", ROWS)
def test_rows(device, name):
    for rows, width in (3, 24), (16, 1000), (700, 72), *[(30000, 520), (64, 12000)] * (device == "cuda"):
        torch.compiler.reset()
        x, w = (
            randn(rows, width, device=device, dtype=torch.bfloat16),
            randn(width, device=device, dtype=torch.bfloat16),
        )
        trained = Trained(ROWS[name])
        trained.check(x + 1, w)
        assert (trained.launches, trained.left) == (1, ())


@pytest.mark.parametrize("rotary", ROTARY)
def test_a_norm_and_every_rotary_embedding(device, rotary):
    cos, sin = randn(2, 1001 if device == "cuda" else 5, 1, 64, device=device)

    def heads(q, weight):
        return rotary(F.rms_norm(q.flip(0).unflatten(-1, (4, 64)), (64,), weight, 1e-6), cos, sin).transpose(1, 2)

    trained = Trained(heads)
    trained.check(*(randn(*shape, device=device, dtype=torch.bfloat16) for shape in ((2, len(cos), 256), (64,))))
    assert (trained.launches, trained.left) == (1, ()), trained.plan()
    assert trained.backward_launches <= 3, trained.plan()


@pytest.mark.parametrize("shape", [(), (40,), (3, 1, 1), (1, 70, 1), (3, 70, 1), (3, 1, 40), (70, 40)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_gradient_is_summed_to_any_operand(device, shape, transposed):
    x = randn(3, 40, 70, device=device).mT if transposed else randn(3, 70, 40, device=device)
    trained = check_closely(lambda x, y: (x * y).tanh(), x, randn(*shape, device=device))
    assert trained.backward_launches > 0
    assert not trained.left


def test_a_sum_is_saved_in_place_of_its_terms(device):
    x, y = (randn(64, 96, device=device, dtype=torch.bfloat16) for _ in range(2))
    trained = check_closely(lambda x, y: F.gelu(x + y * 0.5, approximate="tanh"), x, y, launches=(1, 1))
    assert trained.saved_bytes == x.nbytes


def test_what_needs_no_gradient_costs_nothing(device):
    x, frozen = randn(2, 64, 96, device=device)
    trained = check_closely(lambda x: (x * frozen + frozen) * 3, x, launches=(1, 1))
    assert trained.saved_bytes == frozen.untyped_storage().nbytes()


def block(x, weight, gain):
    h = x + F.linear(F.layer_norm(x, gain.shape, gain) * 2, weight) * 0.5
    return h + F.linear((F.rms_norm(h, gain.shape, gain) + x).tanh(), weight)


def block_inputs(device):
    return [randn(*shape, device=device, scale=0.3).requires_grad_() for shape in ((5, 16), (16, 16), (16,))]


def test_a_residuals_gradient_is_added_inside_the_norms(device):
    trained = Trained(block)
    trained.check(*block_inputs(device))
    with evaluating_on_the_cpu():
        inputs = block_inputs(device)
        first, *others = trained.programs
        y = trained.compiled(*inputs)
        with runs("generated_backward"), torch.profiler.profile(record_shapes=True) as recorded:
            torch.autograd.grad(y, inputs[0], y.detach())
    assert all(each.passed for each in (first,))
    assert not [each for each in recorded.events() if each.name in ("aten::add", "aten::add_")]
    assert len(others) == 2


@pytest.mark.parametrize(
    "use", ["second derivative", "reentrant", "checkpoint", "twice", "one result", "hook", "leaves"]
)
def test_other_uses_of_autograd(device, use):
    def two_results(x, weight, gain):
        return torch.linalg.cross((x * gain).tanh()[:, :3], (weight[:5] * 2).sin()[:, :3]), (x * 2).cos().softmax(0)

    def hooked(x, weight, gain):
        h = x * gain + 1
        return h, block(h, weight, gain)

    def of_leaves(x, weight, gain):
        return (x + other + weight[:5] + gain).tanh()

    def gradients(function):
        if use == "second derivative":
            first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
            return torch.autograd.grad(sum(each.square().sum() for each in first), inputs)
        if use == "one result":
            return torch.autograd.grad(function(*inputs)[1].square().sum(), inputs, allow_unused=True)
        if use == "hook":
            h, y = function(*inputs)
            return torch.autograd.grad(y.square().sum(), h)
        y = (
            checkpoint(function, *inputs, use_reentrant=use == "reentrant")
            if use in ("reentrant", "checkpoint")
            else function(*inputs)
        )
        for each in (*inputs, other):
            each.grad = None
        for last in False, True:
            y.square().sum().backward(retain_graph=not last)
        return [each.grad for each in (*inputs, other)]

    inputs, other = block_inputs(device), randn(5, 16, device=device).requires_grad_()
    function = {"one result": two_results, "hook": hooked, "leaves": of_leaves}.get(use, block)
    with evaluating_on_the_cpu(), runs("generated", "generated_backward"):
        actual = gradients(Trained(function).compiled)
    torch.testing.assert_close(actual, gradients(function), rtol=1e-3, atol=1e-3)


def test_edits_in_place(device):
    def function(x, y):
        a, b = F.linear(x, y), x.softmax(-1).clone()
        view = a[0]
        z = (a + b * 2).tanh() * 3
        view.mul_(2)  # eager has saved the tanh, and not a
        w = x * 3
        with torch.no_grad():
            w += 1
        return z + a, (w * w).sin()

    Trained(function).check(*randn(2, 8, 8, device=device))


def test_a_backward_that_fails_its_proof_stays_with_pytorch(device, monkeypatch):
    prove = Derivative.prove
    monkeypatch.setattr(
        Derivative, "prove", lambda self, ours, *rest: prove(self, lambda given: [2 * x for x in ours(given)], *rest)
    )
    trained = Trained(block)
    trained.check(*block_inputs(device), limits=("its gradients are not eager's",))
    assert trained.backward_launches == 0
    assert "its gradients are not eager's" in trained.left[0]


def test_a_new_length_needs_no_new_source(device):
    trained, sources = Trained(lambda x, w: F.layer_norm(x, w.shape, w) * 2, dynamic=None), set()
    for length in (50, 51, 64, 100, 127, 128):
        trained.check(randn(2, length, 64, device=device), randn(64, device=device))
        sources.add(trained.programs[0].describe(source=True).partition("backward")[2].partition("// stage")[2])
    assert len(sources) == 1
    assert "across_team<Sum, 4" in sources.pop()


def test_a_part_of_a_concatenations_gradient_is_not_copied(device):
    trained = Trained(lambda heads, x: torch.cat([heads.transpose(1, 2).flatten(2), F.gelu(x * 2)], -1))
    inputs = [randn(*shape, device=device).requires_grad_() for shape in ((2, 4, 30, 16), (2, 30, 128))]
    trained.check(*inputs)
    with evaluating_on_the_cpu(), runs("generated_backward"):
        y = trained.compiled(*inputs)
        grad = torch.randn_like(y)
        part, _ = torch.autograd.grad(y, inputs, grad)
    assert part.data_ptr() == grad.data_ptr()
