"""Softmax, batch norm, short sums and float8, over many layouts. On a GPU they have eager's bits."""

import contextlib
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import epifuse
from epifuse._ops.routing import FLOATS
from epifuse._program import evaluating_on_the_cpu
from epifuse._program.builder import FLOAT8
from epifuse.compiler import backend
from programs import Generated, assert_like_eager, seeds, with_extremes
from support import assert_exact, every_float, misaligned, randn, runs


def anywhere(x, choose):
    """The same values, with other strides or another alignment."""
    order = choose.sample(range(x.dim()), x.dim())
    permuted = x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])
    return choose.choice([x, permuted, misaligned(x, choose.randrange(1, 8)), x.repeat_interleave(2, -1)[..., ::2]])


@seeds(200)
def test_softmax(where, seed):
    choose = random.Random(seed)
    short = [choose.randrange(2, 70), choose.randrange(70, 1025), 2 ** choose.randrange(1, 11), 2048, 1500]
    long = [choose.randrange(2049, 4097), 4 * choose.randrange(513, 2304), 9216]
    width = choose.choice(short if seed % 5 < 3 else long)
    shape, dtype = (choose.randrange(2, 5), choose.randrange(3, 9), width), choose.choice(FLOATS)
    function = choose.choice([F.softmax, F.log_softmax])
    wide = torch.float32 if choose.random() < 0.4 and (dtype != torch.float16 or width <= 1024) else None
    x, mask = (
        with_extremes(randn(*shape, device=where, dtype=dtype, scale=3), choose),
        randn(*shape[1:], device=where) > 1,
    )
    mask[1] = True

    def attend(x, mask):
        return function((x * 0.7).masked_fill(mask, -math.inf), -1, dtype=wide).to(x.dtype)

    generated = Generated(attend)
    generated.check(anywhere(x, choose), anywhere(mask, choose))
    assert "call" not in generated.plan()


@seeds(120)
def test_batch_norm(where, seed):
    choose = random.Random(seed)
    sizes = [choose.choice([1, 2, 3, 7, 8, 16]) for _ in range(choose.randrange(4))]
    shape, dtype = (choose.randrange(1, 5), choose.choice([3, 8, 40]), *sizes), choose.choice(FLOATS)
    x = with_extremes(randn(*shape, device=where, dtype=dtype, scale=2), choose)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 3 and choose.random() < 0.5 else x
    parameters = randn(4, shape[1], device=where, dtype=choose.choice([dtype, torch.float32]))
    parameters = [each.clone() for each in parameters[: choose.choice([2, 4, 4])]]

    def block(x, mean, variance, *affine):
        y = F.batch_norm(x, mean, variance.abs(), *affine)
        y += x
        return F.relu(y, inplace=True)

    generated = Generated(block)
    with torch.backends.cudnn.flags(enabled=choose.random() < 0.8):
        generated.check(x, *parameters, launches=1)


@pytest.mark.gpu
@pytest.mark.parametrize("through", ["fuse", "backend"])
@torch.no_grad()
def test_batch_norm_follows_cudnns_switch(through):
    model = nn.Sequential(nn.BatchNorm2d(32), nn.Tanh()).cuda().eval()
    for each in (*model.parameters(), model[0].running_mean):
        each.normal_()
    x = randn(4, 16, 16, 32, device="cuda").permute(0, 3, 1, 2)
    ours = model if through == "fuse" else torch.compile(model, backend=backend, options={"inductor": False})
    epifuse.fuse(model) if through == "fuse" else None
    for is_on in True, False, True:
        with torch.backends.cudnn.flags(enabled=is_on), runs(*["generated"] * is_on):
            assert_exact(ours(x), model[0](x).tanh())


@every_float
@pytest.mark.parametrize("narrow", FLOAT8, ids=str)
@pytest.mark.parametrize("offset", [0, 1])
def test_every_float8_value(device, dtype, narrow, offset):
    x = misaligned(torch.arange(256, device=device).byte().repeat(3, 1), offset).view(narrow)
    generated = Generated(lambda x: -x.to(dtype=dtype, copy=False))
    assert_exact(generated.check(x, launches=1), -x.to(dtype))


@seeds(100)
def test_a_sum_over_a_short_axis(where, seed):
    choose = random.Random(seed)
    shape = choose.choice([1, 2, 37]), choose.randrange(2, 16), choose.choice([2, 3, 8, 50, 256])
    x = with_extremes(randn(*shape, device=where).mul(4).exp() * randn(*shape, device=where), choose)
    x, keeps = misaligned(x.clamp(-1e4, 1e4).to(choose.choice(FLOATS)), choose.randrange(8)), choose.random() < 0.5
    x[0, :, 0] = -0.0
    Generated(lambda x: -x.sum(1, keeps)).check(x, launches=1)


@contextlib.contextmanager
def attending_in_half(is_on):
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(is_on)
    try:
        yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


@pytest.mark.gpu
@every_float
@pytest.mark.parametrize("in_half", [False, True])
def test_attention_with_no_kernel_is_spelt_out(dtype, in_half):
    def attend(qkv, bias):
        heads = qkv.unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads, bias.permute(2, 0, 1)[None]).transpose(1, 2).flatten(2)

    inputs = randn(2, 77, 384, device="cuda", dtype=dtype), randn(77, 77, 4, device="cuda", dtype=dtype)
    inputs[1][3], inputs[1][5, 6] = -math.inf, math.nan
    generated = Generated(attend)
    with attending_in_half(in_half):
        generated.check(*inputs)
    assert "= softmax(" in generated.plan()
    assert "call attention" not in generated.plan()


def test_a_residual_block_leaves_pytorch_only_its_convolutions(device):
    import timm

    model = timm.create_model("resnet10t").to(device).eval().layer2
    x, original = randn(1, 64, 6, 6, device=device), type(model).forward
    with torch.no_grad(), evaluating_on_the_cpu():
        expected, report = original(model, x), epifuse.fuse(model)
        assert_like_eager(model(x), expected, [x.dtype])
    assert report.plan("").count("= batch_norm(") == 3
    assert "call batch_norm" not in report.plan("")
