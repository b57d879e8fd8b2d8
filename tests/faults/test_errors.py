"""Bad input gets an error that names the cause, on every route, before anything is launched."""

import math

import pytest
import torch

import epifuse
from epifuse import Layer, _native
from support import runs

BAD_CALLS = {
    "activation is 'swish'": lambda t: epifuse.activate(t(4), "swish"),
    "value_activation is 3": lambda t: epifuse.glu(t(4), "silu", value_activation=3),
    "x is a list": lambda t: epifuse.activate([1.0], "silu"),
    "x has rank 0": lambda t: epifuse.activate(t(), "silu"),
    "dim is 2": lambda t: epifuse.activate(t(3, 4), "silu", dim=2),
    "x has a packed width of 5": lambda t: epifuse.glu(t(3, 5), "silu"),
    r"x's gate has shape \[3, 5\], but must have \[3, 4\]": lambda t: epifuse.glu((t(3, 4), t(3, 5)), "silu"),
    "x's gate is .*float16": lambda t: epifuse.glu((t(3, 4), t(3, 4).half()), "silu"),
    "x has 3 items": lambda t: epifuse.glu((t(4), t(4), t(4)), "silu"),
    "x holds None": lambda t: epifuse.glu((t(4), None), "silu"),
    r"bias has shape \[1\]": lambda t: epifuse.activate(t(3, 4), "silu", bias=t(1)),
    r"bias has shape \[2\], but must have \[4\]": lambda t: epifuse.glu(t(3, 4), "silu", bias=t(2)),
    "bias is .*(Double|float64)": lambda t: epifuse.activate(t(3, 4), "silu", bias=t(4).double()),
    "bias is on meta": lambda t: epifuse.activate(t(3, 4), "silu", bias=t(4).to("meta")),
    "clamp is -1": lambda t: epifuse.glu(t(4), "silu", clamp=-1),
    "clamp is nan": lambda t: epifuse.glu(t(4), "silu", clamp=math.nan),
    "out has shape": lambda t: epifuse.glu(t(3, 4), "silu", out=t(3, 4)),
    "out is given": lambda t: epifuse.glu(t(3, 4).requires_grad_(), "silu", out=t(3, 2)),
    r"weight has shape \[6, 5\]": lambda t: epifuse.linear(t(3, 4), t(6, 5), activation="silu"),
    "weight has rank 1": lambda t: epifuse.linear(t(3, 4), t(4)),
    "weight is .*bfloat16": lambda t: epifuse.linear(t(3, 4), t(6, 4).bfloat16().requires_grad_(), activation="silu"),
    "weight is (a )?None": lambda t: epifuse.linear(t(3, 4), None),
    "weight has a packed width of 7": lambda t: epifuse.linear_glu(t(3, 4), t(7, 4), activation="silu"),
    "weight's gate has shape": lambda t: epifuse.linear_glu(t(3, 4), (t(6, 4), t(5, 4)), activation="silu"),
    r"weight has shape \[2, 6\], but must have \[2, 3\]": lambda t: epifuse.mlp(
        t(3, 4), [Layer(t(6, 4), activation="silu", gated=True), Layer(t(2, 6))]
    ),
    "need gated=True": lambda t: epifuse.mlp(t(3, 4), [Layer(t(6, 4), clamp=1.0)]),
    "layers is empty": lambda t: epifuse.mlp(t(3, 4), []),
    "layers holds a Tensor": lambda t: epifuse.mlp(t(3, 4), [t(4, 4)]),
    "biases has 1 items": lambda t: epifuse.multi_linear(t(3, 4), [t(2, 4), t(2, 4)], [None]),
    r"weight has shape \[2, 5\]": lambda t: epifuse.multi_linear(t(3, 4), [t(2, 4), t(2, 5)]),
    "x has rank 2": lambda t: epifuse.norm_conv1d(t(3, 4), t(4, 1, 3)),
    "odd": lambda t: epifuse.norm_conv1d(t(2, 3, 4), t(4, 1, 4)),
    r"weight has shape \[5, ": lambda t: epifuse.norm_conv1d(t(2, 3, 4), t(5, 1, 3)),
    "norm is 'batch'": lambda t: epifuse.norm_conv1d(t(2, 3, 4), t(4, 1, 3), norm="batch"),
    "norm_weight.* norm": lambda t: epifuse.norm_conv1d(t(2, 3, 4), t(4, 1, 3), norm_weight=t(4)),
    "dim is -1": lambda t: epifuse.timestep_embedding(t(3), -1),
    "max_period is 0": lambda t: epifuse.timestep_embedding(t(3), 8, max_period=0),
    "dtype is torch.int32": lambda t: epifuse.timestep_embedding(t(3), 8, dtype=torch.int32),
    "route is 'fast'": lambda t: epifuse.route("fast"),
}


@pytest.mark.parametrize("route", ["auto", "reference"])
@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(device, route, message):
    with runs() as ran, epifuse.route(route), pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message](lambda *shape: torch.ones(shape, device=device))
    assert not ran


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("shape", [(), (5,)], ids=len)
def test_bad_input_is_named_under_autocast(device, trains, shape):
    x, weight, bias = (torch.ones(size, device=device, requires_grad=trains) for size in ((3, 4), (6, 4), shape))
    with runs() as ran, torch.autocast(device), pytest.raises(ValueError, match="bias has"):
        epifuse.linear(x, weight, bias, activation="silu")
    assert not ran


@pytest.mark.gpu
@pytest.mark.parametrize(("x_on", "bias_on"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_mixed_devices(x_on, bias_on):
    with pytest.raises(ValueError, match=f"bias is on {bias_on}"):
        epifuse.activate(torch.ones(4, device=x_on), "silu", bias=torch.ones(4, device=bias_on))


@pytest.mark.parametrize("columns", [slice(0, 4), slice(6, 10), slice(1, 9, 2)], ids=str)
def test_an_out_that_overlaps_is_refused_with_nothing_written(device, columns):
    wide = torch.randn(5, 16, device=device)
    before = wide.clone()
    with pytest.raises(ValueError, match="out overlaps x"):
        epifuse.glu(wide[:, :8], "silu", out=wide[:, columns])
    with pytest.raises(ValueError, match="out overlaps itself"):
        epifuse.glu(wide[:, :8], "silu", out=wide[:1, 12:].expand(5, 4))
    assert torch.equal(wide, before)


@pytest.mark.parametrize("loop", ["hopper", "ampere"])
def test_forcing_our_gemm_on_the_cpu_raises(loop):
    for dtype in (torch.bfloat16, torch.float64):
        with epifuse.route(loop), pytest.raises(ValueError, match=f"{loop} route cannot"):
            epifuse.linear(torch.ones(8, 8, dtype=dtype), torch.ones(8, 8, dtype=dtype), activation="silu")


@pytest.mark.parametrize("capability", [0, 75, 80, 86, 89, 100, 120])
def test_only_hopper_takes_hopper(capability):
    assert "capability 9.0" in _native.ask("gemm_obstacle", False, capability)


@pytest.mark.parametrize("capability", [0, 70, 100, 110])
def test_ampere_is_not_for_every_gpu(capability):
    assert "7.5, 8.x or 12.x" in _native.ask("gemm_obstacle", True, capability)


def test_input_past_the_limit_is_refused(device):
    with pytest.raises(ValueError, match=r"2\^40"):
        epifuse.activate(torch.ones(1, device=device).expand(2**21, 2**21), "silu")


@pytest.mark.gpu
def test_running_out_of_memory_and_going_on():
    huge, weight = torch.ones(1, 8, device="cuda").expand(2**35, 8), torch.ones(16, 8, device="cuda")
    for call in (lambda: epifuse.activate(huge, "silu"), lambda: epifuse.linear(huge, weight, activation="silu")):
        with pytest.raises(torch.OutOfMemoryError):
            call()
        assert epifuse.activate(huge[:2], "relu").sum() == 16


def one_layer(t):
    return [t(8, 4), None, None, None]


def backward(ops, t, **changes):
    good = {"grad": t(3, 8), "saved": [t(3, 8)], "x": t(3, 4), "parameters": one_layer(t), "needed": [1, 1, 0, 0, 0]}
    return ops.mlp_backward(**good | changes, forms=[2], clamps=[math.inf], route=0, wide=False)


RAW_CALLS = {
    "activation is unknown": lambda ops, t: ops.elementwise(t(4), None, None, None, 0, 200, math.inf),
    "is a pair": lambda ops, t: ops.elementwise(t(4), t(4), None, None, 0, 2, math.inf),
    "grad_out has shape": lambda ops, t: ops.elementwise_backward(t(3), t(4), None, None, None, 0, 2, math.inf, 1),
    "second operand": lambda ops, t: ops.elementwise_backward(t(4), t(4), None, None, None, 0, 2, math.inf, 2),
    "four parameters": lambda ops, t: ops.mlp(t(4), [t(4, 4)], [2], [math.inf], 0, None),
    "route is unknown": lambda ops, t: ops.mlp_saving(t(4), one_layer(t), [2], [math.inf], 99),
    "a neighbour has shape": lambda ops, t: ops.mlp_between([t(2, 4)], [], t(3, 4), one_layer(t), [2], [math.inf], 0),
    "a neighbour is float16": lambda ops, t: ops.mlp_between([], [t(4).half()], t(4), one_layer(t), [2], [math.inf], 0),
    "grad has shape": lambda ops, t: backward(ops, t, grad=t(2, 8)),
    "saved has too few": lambda ops, t: backward(ops, t, saved=[]),
    "a pre-activation has shape": lambda ops, t: backward(ops, t, saved=[t(3, 4)]),
    "needed must have a flag": lambda ops, t: backward(ops, t, needed=[1]),
    "an operand that is not there": lambda ops, t: backward(ops, t, needed=[1, 1, 1, 0, 0]),
    "wanted is unknown": lambda ops, t: ops.elementwise_backward(t(4), t(4), None, None, None, 0, 2, math.inf, 16),
    "as many": lambda ops, t: ops.multi_linear(t(4), [t(4, 4)], [], 0),
    "norm is unknown": lambda ops, t: ops.norm_conv1d(t(1, 2, 3), t(3, 1, 1), None, None, None, 7, 0.1, torch.float32),
    "statistics has shape": lambda ops, t: ops.norm_conv1d_backward(
        t(1, 2, 3), None, t(1, 1, 2), t(1, 2, 3), t(3, 1, 1), None, None, None, 1, 1
    ),
    "t has rank 2": lambda ops, t: ops.timestep_embedding(t(2, 2), 4, False, 1, 1, 10, torch.float32),
    "seed is float32": lambda ops, t: ops.k2_swoosh(t(4), t(1), False, 0.0, False),
    "codes has shape": lambda ops, t: ops.k2_swoosh_backward(t(4), t(3).byte(), 0.0, torch.float32),
}


@pytest.mark.parametrize("message", RAW_CALLS)
def test_raw_operators_check_too(device, message):
    with runs() as ran, pytest.raises(ValueError, match=message):
        RAW_CALLS[message](torch.ops.epifuse, lambda *shape: torch.ones(shape, device=device))
    assert not ran
