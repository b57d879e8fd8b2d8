"""diffusers' modules, with random bfloat16 weights, after `fuse` and under the compile backend."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from diffusers.models.attention import FeedForward
from diffusers.models.transformers.sana_transformer import GLUMBConv
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
from diffusers.models.transformers.transformer_flux2 import Flux2FeedForward
from torch import Tensor, nn

from epifuse._cli.bench.case import Case, Checkouts, fused, randn, twin
from epifuse._cli.bench.timing import CALLS_TO_SETTLE, microseconds, wall
from epifuse._cli.bench.training import SIZES, lynxnet2
from epifuse.compiler import backend as epifuse_backend


def _build(kind: Callable[..., Any], *arguments: Any, **options: Any) -> nn.Module:
    with torch.device("meta"):
        module = kind(*arguments, **options).bfloat16()
    module.to_empty(device="cuda")
    for parameter in module.parameters():
        parameter.normal_(0, parameter[0].numel() ** -0.5 if parameter.dim() > 1 else 0.5)
    return module.eval()


def _case(name: str, module: nn.Module, *inputs: Tensor, compiles: bool = True, **options: Any) -> Case:
    # Both are copies, so that they differ in nothing but the patch.
    variants: dict[str, Any] = {"epifuse": fused(module), "eager": twin(module)}
    if compiles:
        variants["compile"] = torch.compile(module, dynamic=False)
    return Case(name, {key: functools.partial(variant, *inputs, **options) for key, variant in variants.items()})


def _host_case(name: str, module: nn.Module, x: Tensor) -> Case:
    case = _case(f"host: {name}", module, x, compiles=False)
    microseconds(case.candidates["epifuse"], CALLS_TO_SETTLE)
    return dataclasses.replace(case, clock=wall)


def _feed_forwards() -> Iterator[Case]:
    for name, build, rows, width in (
        ("FLUX.1 feed-forward", functools.partial(FeedForward, 3072, activation_fn="gelu-approximate"), 4096, 3072),
        (
            "Wan feed-forward",
            functools.partial(FeedForward, 1536, inner_dim=8960, activation_fn="gelu-approximate"),
            32760,
            1536,
        ),
        ("FLUX.2 feed-forward", functools.partial(Flux2FeedForward, 6144), 4096, 6144),
        ("SDXL GEGLU feed-forward", functools.partial(FeedForward, 640, activation_fn="geglu"), 32768, 640),
    ):
        module = _build(build)
        yield _case(f"{name}, {rows} rows", module, randn(1, rows, width))
        yield _host_case(f"{name}, 1 row", module, randn(1, 1, width))


def modules() -> Iterator[Case]:
    yield from _feed_forwards()
    convolutions = _build(GLUMBConv, 2240, 2240, 2.5, residual_connection=False)
    yield _case("Sana GLUMBConv, 2 x 2240 x 32 x 32", convolutions, randn(2, 32, 32, 2240).permute(0, 3, 1, 2))
    pixel = randn(1, 1, 1, 2240).permute(0, 3, 1, 2)
    yield _host_case("Sana GLUMBConv, 1 pixel", convolutions, pixel)


def _backends(module: nn.Module) -> dict[str, Any]:
    ours = torch.compile(module, backend=epifuse_backend, dynamic=False)
    return {"epifuse": ours, "eager": module, "compile": torch.compile(module, dynamic=False)}


def backend(found: Checkouts) -> Iterator[Case]:
    inputs = randn(1, 4096, 3072), randn(1, 512, 3072), randn(1, 3072)
    variants = _backends(_build(FluxSingleTransformerBlock, 3072, 24, 128))
    candidates = {name: functools.partial(variant, *inputs) for name, variant in variants.items()}
    yield Case("FLUX.1 single block, 4608 x 3072", dict(candidates), exact=False)

    workload = lynxnet2(found, SIZES[0])
    steps = {name: functools.partial(workload.call, variant) for name, variant in _backends(workload.model).items()}
    yield Case("LYNXNet2 step, C = 1024", dict(steps), exact=False, clock=lambda each: wall(each, rounds=5))
