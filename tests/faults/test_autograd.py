import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import epifuse
from epifuse import Layer
from operations import every_operation
from support import assert_exact, eager, randn, runs


def gradients(function, inputs):
    return torch.autograd.grad(function(*inputs).sum(), inputs)


def assert_like_eager(function, *arguments, tolerance=1e-4):
    torch.testing.assert_close(function(*arguments), eager(function, *arguments), rtol=tolerance, atol=tolerance)


@every_operation
def test_expanded_and_transposed_gradients(device, operation):
    inputs = operation.inputs(device)
    assert_like_eager(gradients, operation, inputs)
    grad = torch.randn_like(operation(*inputs)).mT.contiguous().mT
    assert_like_eager(lambda: torch.autograd.grad(operation(*inputs), inputs, grad))


@every_operation
def test_backward_twice_leaves_what_was_saved(device, operation):
    inputs = operation.inputs(device, torch.bfloat16)
    y = operation(*inputs)
    grad = torch.randn_like(y)
    before = [each.clone() for each in (grad, *inputs)]
    assert_exact(*(torch.autograd.grad(y, inputs, grad, retain_graph=True) for _ in range(2)))
    assert_exact([grad, *inputs], before)


@every_operation
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_checkpointing(device, operation, reentrant, autocast):
    inputs = operation.inputs(device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        plain, recomputed = operation(*inputs), checkpoint(operation, *inputs, use_reentrant=reentrant)
    recomputed.sum().backward()
    assert_exact([x.grad for x in inputs], torch.autograd.grad(plain.sum(), inputs))


@every_operation
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast_gives_each_gradient_its_leafs_dtype(device, operation, backward_inside):
    inputs = operation.inputs(device)

    def run():
        with torch.autocast(device, torch.bfloat16):
            y = operation(*inputs)
        with torch.autocast(device, torch.bfloat16, enabled=backward_inside):
            return y, *torch.autograd.grad(y.sum(), inputs)

    for ours, theirs in zip(run(), eager(run), strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@every_operation
def test_one_input_at_a_time(device, operation):
    inputs = operation.inputs(device)
    for index, expected in enumerate(gradients(operation, inputs)):
        some = [x.detach().requires_grad_(place == index) for place, x in enumerate(inputs)]
        assert_exact(torch.autograd.grad(operation(*some).sum(), some[index]), [expected])


class Blocking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


@every_operation
def test_a_missing_gradient_stays_missing(device, operation):
    inputs = operation.inputs(device)
    Blocking.apply(operation(*inputs)).sum().backward()
    assert all(x.grad is None for x in inputs)


@every_operation
def test_inference_mode(device, operation):
    inputs = operation.inputs(device, torch.bfloat16)
    with torch.inference_mode():
        y = operation(*(x.clone() for x in inputs))
    assert_exact(y, operation(*inputs))


@every_operation
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("where", ["x", "gradient"])
def test_grad_scaler_skips_a_spoilt_step(device, operation, bad, where):
    x, *parameters = operation.inputs(device, torch.float32)
    optimizer, scaler = torch.optim.SGD(parameters, 1.0), torch.amp.GradScaler(device, init_scale=4)
    before = [parameter.clone() for parameter in parameters]
    with torch.no_grad():
        x[0, 20, 40] = bad if where == "x" else 1
    with torch.autocast(device, torch.float16):
        y = operation(x, *parameters)
    weights = torch.ones_like(y)
    weights[0, 20, 3] = bad if where == "gradient" else 1
    scaler.scale((y * y * weights).sum()).backward()
    scaler.step(optimizer)
    assert_exact(parameters, before)


@every_operation
def test_the_result_may_be_edited(device, operation):
    def edited(*inputs):
        y = operation(*inputs)
        y += 1
        return y.mul_(2)

    assert_like_eager(gradients, edited, operation.inputs(device))


def test_a_merged_result_may_be_edited(device):
    x, weight = (torch.ones(*shape, device=device, requires_grad=True) for shape in ((2, 3, 4), (5, 4)))
    y = epifuse.multi_linear(x, [weight, weight], [weight[:, 0], None])[0]
    y.mul_(2).sum().backward()
    assert x.grad.unique().tolist() == [10]


@every_operation
def test_editing_a_saved_input_is_caught(device, operation):
    x, *parameters = operation.inputs(device)
    x = x.clone()
    y = operation(x, *parameters)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


FROZEN_CHAINS = {
    "packed": lambda w, b, last: [Layer(w, b, activation="silu", gated=True), Layer(last, activation="tanh")],
    "pair": lambda w, b, last: [Layer(w.chunk(2), (None, b[:8]), activation="atan", gated=True), Layer(last)],
    "plain first": lambda w, b, last: [Layer(w[:8], b[:8]), Layer(last, activation="gelu")],
    "plain alone": lambda w, b, last: [Layer(w, b)],
}


@pytest.mark.parametrize("chain", FROZEN_CHAINS)
@pytest.mark.parametrize("shape", [(8,), (5, 8), (3, 5, 8)], ids=len)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("training", ["x", "bias", "x bias last"])
def test_a_frozen_first_weight_keeps_no_input(device, chain, shape, autocast, training):
    shapes = {"x": shape, "weight": (16, 8), "bias": (16,), "last": (4, 8)}
    tensors = [randn(*size, device=device, scale=0.5).requires_grad_(name in training) for name, size in shapes.items()]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]

    def derivatives():
        x = tensors[0].clone()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y = epifuse.mlp(x, FROZEN_CHAINS[chain](*tensors[1:]))
        x.add_(1)
        loss, options = y.float().square().sum(), {"retain_graph": True, "materialize_grads": True}
        first = torch.autograd.grad(loss, leaves, create_graph=True, **options)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves, **options)
        return torch.autograd.grad(loss, leaves, **options), first, second

    for ours, theirs in zip(derivatives(), eager(derivatives), strict=True):
        ours, theirs = (torch.cat([grad.flatten() for grad in grads]) for grads in (ours, theirs))
        assert (ours - theirs).norm() < (0.05 if autocast else 1e-5) * theirs.norm()


@every_operation
def test_batched_gradients(device, operation):
    inputs = operation.inputs(device)
    seeds = torch.randn(3, *operation(*inputs).shape, device=device)
    assert_like_eager(lambda: torch.autograd.grad(operation(*inputs), inputs, seeds, is_grads_batched=True))


@every_operation
def test_second_derivatives(device, operation):
    inputs = operation.inputs(device)

    def penalty():
        first = torch.autograd.grad(operation(*inputs).square().mean(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    assert_like_eager(penalty)


def test_second_derivative_with_one_tensor_as_both_halves(device):
    x = torch.randn(9, device=device, requires_grad=True)

    def second():
        (first,) = torch.autograd.grad(epifuse.glu((x, x), "tanh").sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.sum(), x)[0]

    assert_like_eager(second)


@every_operation
def test_function_transforms(device, operation):
    x, *parameters = operation.inputs(device, grad=False)

    def function(x):
        return operation(x, *parameters)

    def dual():
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(function(torch.autograd.forward_ad.make_dual(x, x))).tangent

    expected = eager(torch.func.jvp, function, (x,), (x,))
    torch.testing.assert_close(torch.func.jvp(function, (x,), (x,)), expected)
    torch.testing.assert_close(dual(), expected[1])
    torch.testing.assert_close(torch.vmap(function)(torch.stack([x, x]))[1], expected[0], rtol=1e-4, atol=1e-4)


def test_a_raw_operator_refuses_to_be_differentiated():
    with pytest.raises(RuntimeError, match="no derivative"), runs(never=["elementwise"]):
        torch.ops.epifuse.elementwise(torch.ones(4, requires_grad=True), None, None, None, 0, 2, math.inf)
