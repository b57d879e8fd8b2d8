"""Runs every GPU kernel and tiling once, on ragged shapes, for compute-sanitizer. See scripts/gpu-check."""

import contextlib
import itertools

import torch

import epifuse
from epifuse import Layer, _native
from epifuse.compat import k2
from support import FLOATS, HALVES, TILINGS, forced_tiling, misaligned, randn


def train(function, dtype, *shapes, offset=0):
    inputs = [misaligned(randn(*shape, device="cuda", dtype=dtype), offset).requires_grad_() for shape in shapes]
    y = function(*inputs)
    torch.autograd.grad(y, inputs, torch.ones_like(y))


def chain(x, *p):
    layers = [Layer(*p[:2], activation="atan", gated=True), Layer(*p[2:4], activation="gelu")]
    y = epifuse.mlp(x.mT, [*layers, Layer(*p[2:4], activation="silu", gated=True, clamp=1.0), Layer(p[4])])
    return torch.cat(epifuse.multi_linear(y, [p[0], p[0][:40]], [p[1], None]), -1)


def convolve(x, weight, bias):
    return epifuse.norm_conv1d(x, weight, bias, norm="layer", norm_weight=bias, norm_bias=bias)


def main():
    has_hopper = torch.cuda.get_device_capability() == (9, 0)
    shapes = (2, 72, 167), (288, 72), (288,), (144, 144), (144,), (72, 72)
    for dtype, tiling in itertools.product(HALVES, TILINGS if has_hopper else [None]):
        with contextlib.nullcontext() if tiling is None else forced_tiling(tiling):
            train(chain, dtype, *shapes)
    if has_hopper:  # more tiles than clusters, so that stages and turns wrap round
        with forced_tiling(3):
            train(chain, torch.bfloat16, (2, 72, 9000), *shapes[1:])
    for dtype, offset, dim in itertools.product(FLOATS, (0, 1), (1, 2)):
        for function in (epifuse.glu, epifuse.activate):
            train(
                lambda x, b, f=function, dim=dim: f(x, "silu", bias=b, dim=dim),
                dtype,
                (3, 48, 48),
                (48,),
                offset=offset,
            )
        train(convolve, dtype, (3, 45, 136), (136, 1, 31 if dim == 1 else 5), (136,), offset=offset)
        train(lambda x: k2.swoosh_l(x, 0.1), dtype, (9001,), offset=offset)
        k2.swoosh_r_forward_and_deriv(randn(9001, device="cuda", dtype=dtype))
        epifuse.timestep_embedding(torch.arange(9, device="cuda"), 255, dtype=dtype)
    for dtype, offset in itertools.product(HALVES, (0, 1)):
        with torch.autocast("cuda", dtype):
            train(convolve, torch.float32, (3, 45, 136), (136, 1, 31), (136,), offset=offset)
            epifuse.linear(*(randn(*shape, device="cuda") for shape in ((33, 72), (40, 72), (40,))), activation="relu")
    torch.cuda.synchronize()


if __name__ == "__main__":
    with _native.launches() as ran:
        main()
    print(dict(ran))
