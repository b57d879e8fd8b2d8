import math

import pytest
import torch
import torch.nn.functional as F

import epifuse
from epifuse._ops.convolution import depthwise
from epifuse._ops.norm_conv1d import run_norm_conv1d
from support import assert_close, check, eager, every_float, misaligned, poison, randn, runs

KERNELS = ("norm_conv1d", "norm_conv1d_backward")


def operands(batch, length, channels, taps, dtype, device="cuda"):
    x = randn(batch, length, channels, device=device, dtype=dtype, scale=2) + 1
    weight = randn(channels, 1, taps, device=device, dtype=dtype, scale=taps**-0.5)
    return x, weight, *(randn(channels, device=device, dtype=dtype) for _ in range(3))


def with_norm(norm):
    def function(x, weight, bias=None, norm_weight=None, norm_bias=None):
        return epifuse.norm_conv1d(x, weight, bias, norm=norm, norm_weight=norm_weight, norm_bias=norm_bias)

    return function


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_definition(norm):
    x, weight, bias, gain, shift = operands(2, 9, 6, 5, torch.float64, "cpu")
    normed = F.layer_norm(x, (6,), gain, shift) if norm == "layer" else F.rms_norm(x, (6,), gain, 1e-5) + shift
    expected = F.conv1d(normed.mT, weight, bias, padding=2, groups=6).mT
    torch.testing.assert_close(with_norm(norm)(x, weight, bias, gain, shift), expected)


@pytest.mark.gpu
@every_float
@pytest.mark.parametrize("norm", [None, "layer", "rms"])
@pytest.mark.parametrize(
    "shape", [(3, 301, 256, 31), (2, 100, 200, 7), (40, 5, 37, 31), (1, 1, 8, 3), (5, 2000, 3, 1)], ids=str
)
def test_promises(dtype, norm, shape):
    inputs = operands(*shape, dtype)
    poison("cuda")
    check(with_norm(norm), inputs if norm else inputs[:3], *KERNELS, exact=False)
    check(with_norm(norm), inputs[:2], *KERNELS, exact=False)


@pytest.mark.gpu
@pytest.mark.parametrize("taps", range(1, 32, 2))
def test_every_kernel_size(taps):
    check(with_norm("layer"), operands(2, 70, 160, taps, torch.float16), *KERNELS, exact=False)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(48, 1041, 384, 31), (70000, 2, 8, 3), (1, 70000, 8, 31)], ids=str)
def test_large(shape):
    check(with_norm("layer"), operands(*shape, torch.bfloat16), *KERNELS, exact=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "arrange",
    [lambda x: x.mT.contiguous().mT, lambda x: x[:, 10:], lambda x: x[:1].expand_as(x), lambda x: misaligned(x, 1)],
    ids=["transposed", "later steps", "expanded", "misaligned"],
)
def test_any_layout(arrange):
    x, weight, *rest = operands(3, 90, 64, 31, torch.float16)
    check(
        with_norm("layer"),
        (arrange(x), weight.permute(2, 1, 0).contiguous().permute(2, 1, 0), *rest),
        *KERNELS,
        exact=False,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_autocast_and_residual(x_dtype):
    x, *parameters = operands(3, 301, 256, 31, torch.float32)

    def block(x, *parameters):
        with torch.autocast("cuda", torch.float16):
            y, residual = run_norm_conv1d(x, *parameters, "layer", 1e-5, with_residual=True)
        assert y.dtype == (torch.float64 if x.dtype == torch.float64 else torch.float16)
        return y, residual * 2

    check(block, (x.to(x_dtype), *parameters), *KERNELS, exact=False)


@pytest.mark.parametrize("shape", [(0, 9, 8, 3), (2, 0, 8, 3)], ids=str)
def test_empty(device, shape):
    check(with_norm("layer"), operands(*shape, torch.float32, device), exact=False, never=KERNELS)


@pytest.mark.gpu
def test_nan_reaches_only_as_far_as_the_taps():
    x, weight, *_ = operands(2, 60, 8, 5, torch.float32)
    x[0, 30, 2] = math.nan
    with runs("norm_conv1d"):
        spoilt = epifuse.norm_conv1d(x, weight).isnan()
    assert spoilt.nonzero().tolist() == [[0, time, 2] for time in range(28, 33)]


@pytest.mark.gpu
def test_a_large_mean_does_not_swamp_the_variance():
    x, *parameters = operands(2, 40, 512, 31, torch.float32)
    function, inputs = with_norm("layer"), (x + 1000, *parameters)
    assert_close(function(*inputs), eager(function, *inputs), function(*(each.double() for each in inputs)))


@pytest.mark.gpu
def test_longer_kernels_take_the_definition():
    check(with_norm("rms"), operands(2, 70, 16, 33, torch.float32), exact=False, never=KERNELS)


@pytest.mark.gpu
@every_float
@pytest.mark.parametrize("shape", [(3, 64, 333, 31), (1, 1024, 2000, 31), (2, 40, 77, 7), (5, 200, 9, 15)], ids=str)
@pytest.mark.parametrize("transposed", [True, False])
def test_the_convolution_alone_has_eagers_bits_and_our_backward(dtype, shape, transposed):
    batch, channels, length, taps = shape
    x, weight, bias = (
        randn(*each, device="cuda", dtype=dtype)
        for each in ((batch, length, channels), (channels, 1, taps), (channels,))
    )
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        for parameters in (weight, bias), (weight, None):
            kernels = ["norm_conv1d_backward", *["norm_conv1d"] * (dtype != torch.float16)]
            check(depthwise, [x.mT if transposed else x.mT.contiguous(), *parameters], *kernels)
