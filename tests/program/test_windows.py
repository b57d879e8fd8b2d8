"""Pooling, upsampling and depthwise convolutions, over many shapes. On a GPU they have eager's bits."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from epifuse._ops.routing import FLOATS
from epifuse._program.rules import windows
from programs import Generated, Trained, seeds, with_extremes
from support import differentiate, misaligned, randn


@pytest.fixture
def at_any_width(monkeypatch):
    monkeypatch.setattr(windows, "_LEAST_WIDTH", 0)


def image(choose, where, dtype, *pixels, may_be_channels_last=True):
    x = with_extremes(
        randn(choose.randint(1, 3), choose.choice([2, 8, 11]), *pixels, device=where, dtype=dtype), choose
    )
    x[..., ::3] = x[..., ::3].sign() * 0  # ties between zeros of either sign
    if may_be_channels_last and x.dim() > 3 and choose.random() < 0.4:
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    return misaligned(x, choose.randrange(8))


def sides(choose, where):
    return [choose.choice([9, 12, 16, *[33, 56] * (where == "cuda")]) for _ in range(2)]


def window(choose, widths=(2, 3, 5)):
    size = choose.choice(widths), choose.choice([1, *widths])
    return size, (choose.randint(1, 3), choose.randint(1, 2)), tuple(choose.randint(0, each // 2) for each in size)


def check(function, *inputs, launches):
    generated = Generated(function)
    generated.check(*inputs)
    assert generated.launches <= launches
    assert "call" not in generated.plan()


@seeds(80)
def test_pooling(where, seed, at_any_width):
    choose = random.Random(seed)
    pool, options = choose.choice([F.max_pool2d, F.avg_pool2d]), window(choose)
    x = image(choose, where, choose.choice(FLOATS), *sides(choose, where))
    check(lambda x: pool(x * 2, *options) * 3, x, launches=2)


@seeds(80)
def test_a_depthwise_convolution(where, seed, at_any_width):
    choose = random.Random(seed)
    (size, *options), dtype = window(choose), choose.choice([torch.float32, torch.bfloat16])
    x = image(choose, where, dtype, *sides(choose, where), may_be_channels_last=False)
    weight, bias = (randn(x.shape[1], *rest, device=where, dtype=dtype) for rest in ((1, *size), ()))
    if where == "cuda":  # the CPU's kernel does not skip the padding
        weight[0, 0, 0, 0] = math.inf
    options += [choose.randint(1, 2), x.shape[1]]
    parameters = [weight, bias][: choose.randint(1, 2)]
    check(lambda x, w, b=None: F.conv2d(x.tanh(), w, b, *options) * 2, x, *parameters, launches=2)


@pytest.mark.parametrize(("width", "is_ours"), [(7, False), (14, True)])
def test_a_narrow_image_stays_with_pytorch(device, width, is_ours):
    generated = Generated(lambda x, w: F.conv2d(x.tanh() * 2, w, padding=1, groups=4).sin() * 2)
    generated.check(randn(2, 4, width, width, device=device), randn(4, 1, 3, 3, device=device))
    assert ("call" not in generated.plan()) == is_ours


@seeds(60)
def test_nearest_upsampling(where, seed):
    choose = random.Random(seed)
    pixels, mode = (
        [choose.randint(2, 7) for _ in range(choose.randint(1, 3))],
        choose.choice(["nearest", "nearest-exact"]),
    )
    factors = choose.choice([2.0, tuple(float(choose.randint(2, 8)) for _ in pixels)])
    x = image(choose, where, choose.choice(FLOATS), *pixels)
    check(lambda x: F.interpolate(x + 1, scale_factor=factors, mode=mode) * 2, x, launches=1)


@seeds(200)
def test_resampling_by_any_ratio(where, seed):
    choose = random.Random(seed)
    pixels = [choose.randint(3, 40 if where == "cuda" else 9) for _ in range(choose.choice([1, 2, 2]))]
    options = {"mode": choose.choice(["nearest", "nearest-exact", *[["linear", "bilinear"][len(pixels) - 1]] * 3])}
    options |= {"align_corners": choose.random() < 0.4} if "linear" in options["mode"] else {}
    by_factor = {"scale_factor": choose.choice([0.7, 1.5, 2.0, 3.3]), "recompute_scale_factor": choose.random() < 0.3}
    options |= choose.choice([by_factor, {"size": [each + choose.choice([-1, 1, 5, each, 50]) for each in pixels]}])
    x = image(choose, where, choose.choice(FLOATS), *pixels)
    check(lambda x: F.interpolate(x + 1, **options) * 2, x, launches=2)


@pytest.mark.parametrize("channels", [15, 16, 40])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_resampling_many_channels_that_come_last(device, channels, dtype):
    x = randn(2, channels, 5, 7, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
    check(lambda x: F.interpolate(x, (9, 12), mode="bilinear") * 2, x, launches=1)


def test_resampling_to_a_new_size_compiles_nothing(device):
    def resized(x):
        return F.interpolate(x, [x.shape[2] * 2, x.shape[3] + 8], mode="bilinear").sin()

    generated, sources = Generated(resized, dynamic=True), set()
    for side in 16, 24, 40:
        generated.check(randn(2, 3, side - 5, side, device=device), launches=1)
        sources.add(generated.programs[0].describe(source=True))
    assert len(sources) == 1


@pytest.mark.parametrize("factor", range(2, 9))
def test_a_long_signal_is_upsampled_as_in_eager(device, factor):
    x = randn(1, 2, 2**18 if device == "cuda" else 50, device=device)
    check(lambda x: F.interpolate(x + 1, scale_factor=float(factor)) * 2, x, launches=1)


def test_a_longer_one_is_left_to_pytorch(device):
    generated = Generated(lambda x: F.interpolate(x + 1, scale_factor=3.0) * 2)
    generated.check(randn(1, 2, 2**18 + 1, device=device), limits="an axis is longer")
    assert generated.left


@pytest.fixture
def in_training(monkeypatch, at_any_width):
    monkeypatch.setattr("epifuse._program.training.LARGE", 0)
    monkeypatch.setattr("epifuse._program.gains._LAUNCH_SECONDS", 0)


def finite_image(choose, where, dtype, *pixels, **options):
    return image(choose, where, dtype, *pixels, **options).nan_to_num_(1, 2, -2)


def check_gradients(function, *inputs, **options):
    trained = Trained(function)
    trained.check(*inputs, **options)
    assert "= composite(" in trained.plan()


@seeds(80)
def test_the_gradient_of_pooling(where, seed, in_training):
    choose = random.Random(seed)
    pool, options = choose.choice([F.max_pool2d, F.avg_pool2d]), window(choose, (2, 3))
    may_be_channels_last = pool is F.max_pool2d or not any(options[2])
    x = finite_image(
        choose, where, choose.choice(FLOATS), *sides(choose, where), may_be_channels_last=may_be_channels_last
    )
    check_gradients(lambda x: pool(x * 2, *options).tanh(), x)


@pytest.mark.parametrize("options", [(2,), (3, 2, 1), (3, 1, 1)], ids=str)
@pytest.mark.parametrize("value", [1.0, -math.inf, math.nan])
def test_a_maximum_hands_its_gradient_to_the_pixel_that_eager_does(device, options, value, in_training):
    def pooled(x):
        return -F.max_pool2d(-x, *options)

    x = randn(2, 3, 8, 8, device=device).round().masked_fill(torch.rand(8, 8, device=device) < 0.7, -value)
    trained = Trained(pooled)
    torch.testing.assert_close(trained(x)[1], differentiate(pooled, [x])[1])
    assert (trained.backward_launches > 0, trained.left) == (True, ())


@seeds(60)
def test_the_gradients_of_a_depthwise_convolution(where, seed, in_training):
    choose = random.Random(seed)
    (size, *options), dtype = window(choose, (2, 3)), choose.choice([torch.float32, torch.bfloat16])
    x = finite_image(choose, where, dtype, *sides(choose, where), may_be_channels_last=False)
    kept_in = choose.choice([dtype, torch.float32])
    weight, bias = (randn(x.shape[1], *rest, device=where, dtype=kept_in) for rest in ((1, *size), ()))
    options += [choose.randint(1, 2), x.shape[1]]
    with torch.autocast(where, torch.bfloat16, enabled=kept_in != dtype):
        parameters = [weight, bias][: choose.randint(1, 2)]
        check_gradients(lambda x, w, b=None: F.silu(F.conv2d(x.tanh(), w, b, *options)), x, *parameters)


@seeds(60)
def test_the_gradient_of_upsampling(where, seed, in_training):
    choose = random.Random(seed)
    pixels = [choose.randint(2, 7) for _ in range(choose.randint(1, 3))]
    factors = choose.choice([2.0, tuple(float(choose.randint(2, 4)) for _ in pixels)])
    x = finite_image(choose, where, choose.choice(FLOATS), *pixels)
    check_gradients(lambda x: F.interpolate(x + 1, scale_factor=factors).sin(), x)


def test_a_padded_mean_over_a_channels_last_image_goes_back_as_in_eager(device, in_training):
    trained = Trained(lambda x: F.avg_pool2d(x.tanh() * 2, 3, 1, 1).sin() * 2)
    trained.check(randn(2, 8, 9, 9, device=device).contiguous(memory_format=torch.channels_last))
    assert "= composite(" not in trained.plan()


def test_resampling_is_ours_only_where_the_channels_are_surely_few_or_many(device):
    """On a GPU, Dynamo guards on that."""
    generated = Generated(
        lambda x: F.interpolate(x * 2 + 1, [2 * x.shape[2], 9], mode="bilinear").sin() * 2, dynamic=True
    )
    for channels in 8, 24:
        generated.check(randn(2, channels, 5, 7, device=device).contiguous(memory_format=torch.channels_last))
    assert ("= gather(" in generated.plan()) == (device == "cuda")
