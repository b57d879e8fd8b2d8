import functools
import math

import pytest
import torch

import epifuse
from epifuse._compare import every_value, layout_of
from support import (
    assert_close,
    assert_exact,
    check,
    eager,
    every_activation,
    every_float,
    every_half,
    misaligned,
    randn,
    runs,
)

KERNELS = ("elementwise", "elementwise_backward")


@pytest.mark.gpu
@every_activation
@every_half
@pytest.mark.parametrize("offset", [0, 1], ids=["vector", "scalar"])
def test_every_input_has_eagers_bits(activation, dtype, offset):
    x = misaligned(every_value(dtype, "cuda").view(-1, 256), offset)
    bias, value = randn(256, device="cuda", dtype=dtype), randn(256, 256, device="cuda", dtype=dtype)
    calls = [
        lambda: epifuse.activate(x, activation),
        lambda: epifuse.activate(x, activation, bias=bias),
        lambda: epifuse.glu((value, x), activation),
        lambda: epifuse.glu((x, value), "sigmoid", value_activation=activation, bias=(None, bias)),
    ]
    for function in calls:
        with runs("elementwise"):
            assert_exact(function(), eager(function), x)


@pytest.mark.gpu
@every_activation
def test_float32_has_eagers_bits(activation):
    any_bits = torch.randint(-(2**31), 2**31, (2**22,), device="cuda").int().view(torch.float32)
    x = torch.cat([any_bits, randn(2**23, device="cuda", scale=4)])
    for part in (x, x.view(-1, 2**12)[:, 8:]):  # contiguous data has a kernel of its own
        with runs("elementwise"):
            assert_exact(epifuse.activate(part, activation), eager(epifuse.activate, part, activation), part)


@every_activation
@every_half
def test_cpu_follows_eager_on_every_finite_input(activation, dtype):
    x = every_value(dtype, "cpu")
    x = x[x.abs() < 1e30]
    with runs("elementwise"):
        y = epifuse.activate(x, activation)
    torch.testing.assert_close(y, eager(epifuse.activate, x, activation), rtol=2 * torch.finfo(dtype).eps, atol=1e-3)


@every_half
@pytest.mark.parametrize("width", [256, 64], ids=["whole batches", "part batches"])
def test_cpu_sums_products_and_relu_round_as_eager_does(dtype, width):
    x = every_value(dtype, "cpu").view(-1, width)
    for other in (x.flatten()[torch.randperm(x.numel())].view_as(x), x.roll(1), -x):
        for function in (
            functools.partial(epifuse.activate, x, "identity", bias=other[-1]),
            functools.partial(epifuse.activate, x, "identity", bias=other[:, 0], dim=0),
            functools.partial(epifuse.glu, (x, other), "identity"),
            functools.partial(epifuse.glu, (x, other), "identity", clamp=0.3),
        ):
            with runs("elementwise"):
                assert_exact(function(), eager(function), x)
    torch.testing.assert_close(epifuse.activate(x, "relu"), x.relu(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("strides", [(24, 1, 1), (4, 2, 2), (1, 12, 2), (50, 1, 4), (0, 1, 6), (1, 1, 1)], ids=str)
def test_any_order_of_strides_gives_eagers_layout(device, strides):
    x = randn(200, device=device).as_strided((2, 4, 6), strides)
    for function in (lambda: epifuse.activate(x, "silu"), lambda: epifuse.glu(x, "silu", dim=1)):
        assert layout_of(function()) == layout_of(eager(function))


@pytest.mark.parametrize("shape", [(1, 4, 1, 3), (2, 4, 1, 3), (1, 4, 3, 2), (2, 4, 3, 1)], ids=str)
def test_an_image_with_an_axis_of_one_gets_eagers_strides(device, shape):
    x = randn(*shape, device=device).contiguous(memory_format=torch.channels_last)
    x = x.as_strided(shape, [1 if size == 1 else stride for size, stride in zip(shape, x.stride(), strict=True)])
    assert epifuse.activate(x, "silu").stride() == torch.nn.functional.silu(x).stride()


@every_activation
@every_float
def test_promises(device, activation, dtype):
    x, bias = randn(70, 256, device=device, dtype=dtype, scale=3), randn(256, device=device, dtype=dtype)
    check(lambda x, bias: epifuse.activate(x, activation, bias=bias), (x, bias), *KERNELS)
    check(lambda x, bias: epifuse.glu(x, activation, bias=bias), (x, bias), *KERNELS)


@every_float
@pytest.mark.parametrize(
    "options",
    [{"gate_first": True}, {"value_activation": "softsign"}, {"value_activation": "tanh"}, {"clamp": 1.3}],
    ids=str,
)
def test_gate_options(device, dtype, options):
    x = randn(70, 256, device=device, dtype=dtype, scale=3)
    check(lambda x: epifuse.glu(x, "silu", **options), (x,), *KERNELS)


LAYOUTS = {
    "planar": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "row_strided": lambda x: x[..., 8:],
    "every_other": lambda x: x[..., ::2],
    "permuted": lambda x: x.permute(3, 1, 0, 2),
    "expanded": lambda x: x[:1].expand(4, -1, -1, -1),
    "misaligned": lambda x: misaligned(x, 1),
    "half_aligned": lambda x: misaligned(x, 4),
}


@every_float
@pytest.mark.parametrize("arrangement", LAYOUTS)
@pytest.mark.parametrize("dim", [0, 1, -2, -1])
def test_any_layout_and_axis(device, dtype, arrangement, dim):
    x = LAYOUTS[arrangement](randn(4, 32, 6, 40, device=device, dtype=dtype))
    bias = randn(x.shape[dim], device=device, dtype=dtype)
    check(lambda x, bias: epifuse.glu(x, "silu", bias=bias, dim=dim), (x, bias), *KERNELS)
    check(lambda x, bias: epifuse.activate(x, "silu", bias=bias, dim=dim), (x, bias), *KERNELS)


@pytest.mark.parametrize("shape", [(9000, 2), (7, 6), (33, 24), (5, 6840), (70000, 16), (16,), (2100, 2048)], ids=str)
def test_any_width(device, shape):
    x, bias = randn(*shape, device=device, dtype=torch.bfloat16), randn(shape[-1], device=device, dtype=torch.bfloat16)
    check(lambda x, bias: epifuse.glu(x, "softsign", bias=bias), (x, misaligned(bias, 1)), *KERNELS)


def test_large_planar_bias_gradient(device):
    x, bias = randn(2, 600, 40, 40, device=device, dtype=torch.float16), randn(600, device=device, dtype=torch.float16)
    check(lambda x, bias: epifuse.glu(x, "silu", bias=bias, dim=1), (x, bias), *KERNELS)


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (3, 0)], ids=str)
def test_empty(device, shape):
    x, bias = randn(*shape, device=device), randn(shape[-1], device=device)
    check(lambda x, bias: epifuse.glu(x, "silu", bias=bias), (x, bias), never=KERNELS)


def test_pairs(device):
    value, gate, bias = randn(70, 64, device=device), randn(70, 64, device=device), randn(128, device=device)
    check(lambda v, g, b: epifuse.glu((v, g), "gelu", bias=b), (value, gate, bias), *KERNELS)
    check(lambda v, g, b: epifuse.glu((v, g), "gelu", bias=(None, b)), (value, gate, bias[::2]), *KERNELS)
    check(lambda x: epifuse.glu((x, x), "gelu"), (value,), *KERNELS)


def test_out_may_be_a_column_slice_beside_the_input(device):
    wide = randn(19, 3 * 384, device=device, dtype=torch.bfloat16)
    x, out = wide[:, :768], wide[:, 768:]
    before, version = x.clone(), out._version
    with runs("elementwise"):
        assert epifuse.glu(x, "silu", out=out) is out
    assert_exact((out, x), (epifuse.glu(before, "silu"), before))
    assert out._version > version


@every_activation
@every_float
def test_nan_comes_through(device, activation, dtype):
    x = torch.tensor([[math.nan, 1.0, 1.0, math.nan]], device=device, dtype=dtype)
    assert epifuse.glu(x, activation, clamp=5.0).isnan().all()
    x = torch.ones(2, device=device, dtype=dtype, requires_grad=True)
    epifuse.activate(x, activation).backward(torch.tensor([math.nan, math.inf], device=device, dtype=dtype))
    assert x.grad[0].isnan()
    assert x.grad[1].isinf()


def test_overflow_is_inf(device):
    assert epifuse.glu(torch.full((8, 16), 300.0, device=device, dtype=torch.float16), "silu").isinf().all()


@every_float
def test_swoosh_far_from_zero(device, dtype):
    x = torch.tensor([100.0, -100.0, 60000.0, 4.0, 1.0], device=device, dtype=dtype, requires_grad=True)
    left, right = epifuse.activate(x, "swoosh_l"), epifuse.activate(x, "swoosh_r")
    slopes = [torch.autograd.grad(y.sum(), x)[0] for y in (left, right)]
    actual = torch.stack([left[0], right[1], left[2], slopes[0][3], slopes[1][4], slopes[0][2], slopes[1][1]])
    expected = torch.tensor([87.965, 7.6867, 55195.965, 0.42, 0.42, 0.92, -0.08], device=device, dtype=dtype)
    torch.testing.assert_close(actual, expected, rtol=max(1e-5, 2 * torch.finfo(dtype).eps), atol=0)


def test_bias_is_cast_under_autocast(device):
    x, bias = randn(8, 16, device=device, dtype=torch.bfloat16), randn(16, device=device).requires_grad_()
    with torch.autocast(device, torch.bfloat16), runs("elementwise"):
        y = epifuse.activate(x, "silu", bias=bias)
    assert_exact(y, epifuse.activate(x, "silu", bias=bias.bfloat16()))
    assert torch.autograd.grad(y.sum(), bias)[0].dtype == torch.float32


@pytest.mark.parametrize("x", [torch.randn(5, 4, dtype=torch.float64), torch.randn([2] * 9)], ids=["float64", "rank 9"])
def test_the_rest_takes_the_definition(x):
    with runs(never=KERNELS):
        y = epifuse.glu(x, "silu")
    value, gate = x.chunk(2, -1)
    assert_close(y, value * torch.nn.functional.silu(gate), y.double())
