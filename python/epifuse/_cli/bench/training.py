"""Whole steps, by wall time: LYNXNet2 with float32 weights under float16 autocast, and a Llama MLP in bfloat16."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import epifuse
from epifuse._cli.bench.case import Case, Thunk, on_route, randn
from epifuse._cli.bench.timing import wall
from epifuse._cli.lynxnet2 import LYNXNet2, denoising_batch

# Channels, bins and frames of DiffSinger's acoustic, pitch and variance models.
SIZES = [(1024, 128, 1041), (512, 64, 1666), (384, 72, 1666)]
BATCH = 48


def twin(model: nn.Module) -> nn.Module:
    """A copy that shares the model's parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def fused(model: nn.Module, exact: bool = True) -> nn.Module:
    model = twin(model)
    epifuse.fuse(model, exact=exact)
    return model


def step(model: Any, inputs: tuple[Tensor, ...], grad: Tensor, autocast: bool) -> Thunk:
    """Forward and backward. It returns the output and the first parameter's gradient, which has been through all."""
    leaves = [*model.parameters(), *(x for x in inputs if x.requires_grad)]

    def run() -> tuple[Tensor, Tensor]:
        with torch.enable_grad(), torch.autocast("cuda", torch.float16, enabled=autocast):
            output = model(*inputs)
        return output.detach(), torch.autograd.grad(output, leaves, grad)[0]

    return run


def lynxnet2_step(channels: int, bins: int, frames: int, glu_type: str) -> tuple[nn.Module, Callable[[Any], Thunk]]:
    with torch.device("cuda"):
        model = LYNXNet2(channels, bins, glu_type=glu_type)
    inputs, noise = denoising_batch(bins, BATCH, frames, "cuda", seed=0)
    grad = (noise / 64).half()
    return model, lambda variant: step(variant, inputs, grad, autocast=True)


def _lynxnet2(channels: int, bins: int, frames: int, glu_type: str) -> Case:
    model, step_of = lynxnet2_step(channels, bins, frames, glu_type)
    ours = step_of(fused(model, exact=False))
    candidates = {
        "epifuse": ours,
        "eager": step_of(model),
        "compile": step_of(torch.compile(model, dynamic=False)),
        "portable": on_route("portable", ours),
        "exact": step_of(fused(model)),
    }
    name = f"LYNXNet2 step, C = {channels}, {glu_type}"
    return Case(name, candidates, exact=False, clock=lambda each: wall(each, rounds=5), measures_memory=True)


def _inference() -> Case:
    with torch.device("cuda"):
        model = LYNXNet2().eval()
    inputs, _ = denoising_batch(model.bins, 1, 2000, "cuda", seed=0)

    def forward(variant: Any) -> Thunk:
        return torch.autocast("cuda", torch.float16)(lambda: variant(*inputs))

    variants = {"epifuse": fused(model, exact=False), "eager": model, "compile": torch.compile(model, dynamic=False)}
    candidates = {name: forward(variant) for name, variant in variants.items()}
    return Case("LYNXNet2 inference, C = 1024, 1 x 2000", candidates, exact=False, clock=wall)


class LlamaMLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def _llama() -> Case:
    with torch.device("cuda"):
        model = LlamaMLP(4096, 14336).bfloat16()
    x, grad = randn(16384, 4096).requires_grad_(), randn(16384, 4096)
    variants = {"epifuse": fused(model), "eager": model, "compile": torch.compile(model, dynamic=False)}
    candidates = {name: step(variant, (x,), grad, autocast=False) for name, variant in variants.items()}
    return Case("Llama MLP step, 16384 x 4096 -> 14336", candidates, exact=False, clock=wall, measures_memory=True)


def training() -> Iterator[Case]:
    for size in SIZES:
        for glu_type in ("atanglu", "softsign_glu"):
            yield _lynxnet2(*size, glu_type)
    yield _inference()
    yield _llama()
