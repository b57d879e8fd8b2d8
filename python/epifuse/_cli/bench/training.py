"""LYNXNet2's training step, by wall time, with float32 weights under float16 autocast."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from epifuse._cli import checkouts
from epifuse._cli.bench.case import Case, Checkouts, Thunk, fused, on_route
from epifuse._cli.bench.timing import wall
from epifuse._cli.lynxnet2 import denoising_batch

# Channels, bins and frames of DiffSinger's acoustic, pitch and variance models.
SIZES = [(1024, 128, 1041), (512, 64, 1666), (384, 72, 1666)]
BATCH = 48


def step(model: Any, inputs: tuple[Tensor, ...], grad: Tensor) -> Thunk:
    """Forward and backward. It returns the output and the first parameter's gradient, which has been through all."""
    leaves = list(model.parameters())

    def run() -> tuple[Tensor, Tensor]:
        with torch.enable_grad(), torch.autocast("cuda", torch.float16):
            output = model(*inputs)
        return output.detach(), torch.autograd.grad(output, leaves, grad)[0]

    return run


def lynxnet2_step(found: Checkouts, channels: int, bins: int, frames: int) -> tuple[nn.Module, Callable[[Any], Thunk]]:
    with torch.device("cuda"):
        model = checkouts.lynxnet2(found.diffsinger, channels, bins)
    inputs, noise = denoising_batch(bins, BATCH, frames, "cuda", seed=0)
    grad = (noise / 64).half()
    return model, lambda variant: step(variant, inputs, grad)


def _lynxnet2(found: Checkouts, channels: int, bins: int, frames: int) -> Case:
    model, step_of = lynxnet2_step(found, channels, bins, frames)
    ours = step_of(fused(model, exact=False))
    candidates = {
        "epifuse": ours,
        "eager": step_of(model),
        "compile": step_of(torch.compile(model, dynamic=False)),
        "portable": on_route("portable", ours),
        "exact": step_of(fused(model)),
    }
    name = f"LYNXNet2 step, C = {channels}{'' if found.diffsinger else ', our rewrite'}"
    return Case(name, candidates, exact=False, clock=lambda each: wall(each, rounds=5), measures_memory=True)


def training(found: Checkouts) -> Iterator[Case]:
    for size in SIZES:
        yield _lynxnet2(found, *size)
