"""Runs one family of GPU kernels, with every tiling, on ragged shapes, for compute-sanitizer. See scripts/gpu-check.

With no argument it lists the families.
"""

import itertools
import sys
from unittest import mock

import torch
import torch.nn.functional as F

import epifuse
from epifuse import Layer, _native
from epifuse._activations import ACTIVATIONS
from epifuse._ops import proofs
from epifuse._ops.cross_entropy import cross_entropy
from epifuse._ops.dropout import draw_mask
from epifuse._ops.form import form_of
from epifuse._ops.layout import contiguous
from epifuse._ops.mlp import run_mlp_between
from epifuse._ops.routing import FLOATS, HALVES
from epifuse._program.statistics import in_our_kernel
from epifuse.compat import k2
from programs import Generated, Trained
from random_programs import RandomProgram
from support import TILINGS, forced_tiling, layer, misaligned, pretending, randn


def train(function, dtype, *shapes, offset=0, matrices=True):
    inputs = [misaligned(randn(*shape, device="cuda", dtype=dtype), offset) for shape in shapes]
    leaves = [each.requires_grad_() for each in inputs if matrices or each.dim() != 2]
    y = function(*inputs)
    torch.autograd.grad(y, leaves, torch.ones_like(y))


def chain(x, *p):
    layers = [Layer(*p[:2], activation="atan", gated=True), Layer(*p[2:4], activation="gelu")]
    return epifuse.mlp(x.mT, [*layers, Layer(*p[2:4], activation="silu", gated=True, clamp=1.0), Layer(p[4])])


def gemm_cases(loop):
    """A dtype and a length under each tiling. The last has more tiles than clusters, so that stages and turns wrap."""
    longest = [(torch.float16, tiling, 9000) for tiling in TILINGS if tiling == ("hopper", 3)]
    for dtype, tiling, length in [*itertools.product(HALVES, TILINGS, [167, 5]), *longest]:
        if tiling[0] == loop and (dtype == torch.float16 or torch.cuda.is_bf16_supported(including_emulation=False)):
            with forced_tiling(tiling):
                yield dtype, length


def linear(loop="hopper"):
    for dtype, length in gemm_cases(loop):
        # cuBLAS splits a long weight gradient, in a kernel that racecheck finds fault with.
        train(chain, dtype, (2, 72, length), (288, 72), (288,), (144, 144), (144,), (72, 72), matrices=length < 1000)


def multi_linear(loop="hopper"):
    """And a layer inside a concatenation. Neither has a backward kernel of its own."""
    for dtype, length in gemm_cases(loop):
        x, (weight, bias) = randn(2, length, 72, device="cuda", dtype=dtype), layer(288, 72, "cuda", dtype)
        epifuse.multi_linear(x, [weight, weight[:40]], [bias, None])
        run_mlp_between([x], [x[..., :8]], x, (form_of("gelu"),), weight, None, bias, None)


def ampere():
    linear("ampere"), multi_linear("ampere")
    with pretending(86), mock.patch.object(proofs, "_pattern", mock.Mock(side_effect=torch.OutOfMemoryError)):
        # With no trial, cuBLAS's products go through our backward epilogue.
        train(chain, torch.float16, (2, 72, 167), (288, 72), (288,), (144, 144), (144,), (72, 72))


def elementwise():
    for dtype, offset, dim, function in itertools.product(FLOATS, (0, 1), (1, 2), (epifuse.glu, epifuse.activate)):
        train(lambda x, b, f=function, dim=dim: f(x, "silu", bias=b, dim=dim), dtype, (3, 48, 48), (48,), offset=offset)
    for dtype, activation in itertools.product(FLOATS, ACTIVATIONS):
        epifuse.activate(randn(1064, device="cuda", dtype=dtype), activation)


def convolution():
    def convolve(x, weight, bias):
        return epifuse.norm_conv1d(x, weight, bias, norm="layer", norm_weight=bias, norm_bias=bias)

    for offset, taps in itertools.product((0, 1), (31, 5)):
        shapes = (3, 45, 136), (136, 1, taps), (136,)
        for dtype in FLOATS:
            train(convolve, dtype, *shapes, offset=offset)
        for dtype in HALVES:
            train(torch.autocast("cuda", dtype)(convolve), torch.float32, *shapes, offset=offset)


def others():
    for dtype, offset in itertools.product(FLOATS, (0, 1)):
        train(lambda x: k2.swoosh_l(x, 0.1), dtype, (9001,), offset=offset)
        k2.swoosh_r_forward_and_deriv(misaligned(randn(9001, device="cuda", dtype=dtype), offset))
        epifuse.timestep_embedding(torch.arange(9, device="cuda"), 255, dtype=dtype)
    for dtype in HALVES:
        with torch.autocast("cuda", dtype):  # for the casts
            epifuse.linear(randn(33, 72, device="cuda"), *layer(40, 72, "cuda", torch.float32), activation="relu")
        contiguous(randn(2, 72, 167, device="cuda", dtype=dtype).mT)
        draw_mask(randn(167, 72, device="cuda", dtype=dtype), 0.1)
        targets = torch.tensor([0, 12290, -100, 7, 9], device="cuda")
        train(lambda x, targets=targets: cross_entropy(x, targets, -100, "mean"), dtype, (5, 12291))


def generated():
    for seed in range(24):
        program = RandomProgram(seed, "cuda")
        (Trained if seed % 2 else Generated)(program.function)(*program.inputs)
    for width in 132, 2240:  # a part of a warp for each row, and several warps
        x = randn(3, 8, width, device="cuda", dtype=torch.bfloat16)
        Generated(lambda x: F.group_norm(F.layer_norm(x, x.shape[-1:]).mT.contiguous(), 2) + x.mean(-1)[:, None])(x)
        Generated(lambda x, v: F.batch_norm(x[..., :1100].softmax(-1), v, v * v) * 2)(x, x[0, :, 0].clone())
        Generated(lambda x: (x * 2).softmax(-1))(x)
        Trained(lambda x, w: F.layer_norm(x, w.shape, w) * x[:, :1])(x.repeat(1, 5, 1), x[0, 0])


def statistics():
    for shape in (3, 40, 17, 19), (5, 72, 33, 31), (11, 32, 59, 61):
        x = randn(*shape, device="cuda").to(torch.bfloat16, memory_format=torch.channels_last)
        in_our_kernel(x, [*randn(2, shape[1], device="cuda")], 0.1)


@mock.patch("epifuse._program.gains._LAUNCH_SECONDS", 0)
def gathers_and_windows():
    for dtype, width in itertools.product(FLOATS, (7, 64)):
        x, index = randn(5, 37, width, device="cuda", dtype=dtype), torch.tensor([4, -5, 0, 2], device="cuda")
        image, taps = (randn(*shape, device="cuda", dtype=dtype) for shape in ((2, 8, 17, width + 12), (8, 1, 3, 3)))
        Generated(lambda x, at: (x[at] * 2).sum(1) + x[0].index_select(0, at % 37 // 2))(x, index)
        Generated(lambda x: x.gather(2, (x > 0).long() * (x.shape[2] - 1)).roll(3, 1) * 2)(x)
        Generated(lambda x, w: F.max_pool2d(x * 2, 3, 1, 1) + F.conv2d(x, w, None, 1, 1, 1, 8))(image, taps)
        Generated(lambda x: F.interpolate(x, (9, 50), mode="bilinear") + F.interpolate(x, (9, 50)))(image)
        Trained(lambda x, w: F.silu(F.group_norm(x, 2, w)).softmax(-1))(image, taps[:, 0, 0, 0].clone())
        Trained(lambda x, w: F.max_pool2d(x * 2, 3, 1, 1).roll(3, 2) + F.conv2d(x, w, None, 1, 1, 1, 8))(image, taps)
        Trained(lambda x: F.interpolate(F.avg_pool2d(x, 3, 1, 1) * x.mean(1, True), scale_factor=2.0).sin())(image)


FAMILIES = {
    family.__name__: family
    for family in (
        linear,
        multi_linear,
        ampere,
        elementwise,
        convolution,
        others,
        generated,
        gathers_and_windows,
        statistics,
    )
}

if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(*FAMILIES)
    else:
        with _native.launches() as ran:
            FAMILIES[sys.argv[1]]()
        torch.cuda.synchronize()
        print(dict(ran))
