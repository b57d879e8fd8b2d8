"""diffusers' modules and models, with random bfloat16 weights, after `fuse` and under the compile backend."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from diffusers import FluxTransformer2DModel, SanaTransformer2DModel
from diffusers.models.attention import FeedForward
from diffusers.models.transformers.sana_transformer import GLUMBConv
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
from diffusers.models.transformers.transformer_flux2 import Flux2FeedForward
from torch import Tensor, nn

import epifuse
from epifuse._cli.bench.case import Case, randn
from epifuse._cli.bench.timing import wall
from epifuse._cli.bench.training import SIZES, fused, lynxnet2_step, twin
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
        yield dataclasses.replace(_case(f"host: {name}, 1 row", module, randn(1, 1, width), compiles=False), clock=wall)


def _flux() -> Case:
    model = _build(FluxTransformer2DModel)
    start = time.perf_counter()
    epifuse.fuse(model)
    print(f"  fuse on FLUX.1 took {time.perf_counter() - start:.2f} s")
    epifuse.unfuse(model)
    inputs = {
        "hidden_states": randn(1, 4096, 64),
        "encoder_hidden_states": randn(1, 512, 4096),
        "pooled_projections": randn(1, 768),
        "timestep": torch.rand(1, device="cuda"),
        "img_ids": torch.randint(64, (4096, 3), device="cuda").float(),
        "txt_ids": torch.zeros(512, 3, device="cuda"),
    }
    return _case("FLUX.1 transformer, 4608 tokens", model, compiles=False, return_dict=False, **inputs)


def _sana(batch: int, suffix: str = "") -> Case:
    inputs = randn(batch, 32, 32, 32), randn(batch, 300, 2304), 1000 * torch.rand(batch, device="cuda")
    return _case(
        f"Sana transformer, {batch} x 1024 tokens{suffix}",
        _build(SanaTransformer2DModel),
        *inputs,
        compiles=False,
        return_dict=False,
    )


def modules() -> Iterator[Case]:
    yield from _feed_forwards()
    convolutions = _build(GLUMBConv, 2240, 2240, 2.5, residual_connection=False)
    yield _case("Sana GLUMBConv, 2 x 2240 x 32 x 32", convolutions, randn(2, 32, 32, 2240).permute(0, 3, 1, 2))
    pixel = randn(1, 1, 1, 2240).permute(0, 3, 1, 2)
    yield dataclasses.replace(_case("host: Sana GLUMBConv, 1 pixel", convolutions, pixel, compiles=False), clock=wall)
    yield _sana(2, ", CUDA graph")
    for whole in (functools.partial(_sana, 2), functools.partial(_sana, 4), _flux):
        yield dataclasses.replace(whole(), clock=lambda candidates: wall(candidates, rounds=15))


def _backends(module: nn.Module) -> dict[str, Any]:
    ours = torch.compile(module, backend=epifuse_backend, dynamic=False)
    return {"epifuse": ours, "eager": module, "compile": torch.compile(module, dynamic=False)}


def backend() -> Iterator[Case]:
    inputs = randn(1, 4096, 3072), randn(1, 512, 3072), randn(1, 3072)
    variants = _backends(_build(FluxSingleTransformerBlock, 3072, 24, 128))
    candidates = {name: functools.partial(variant, *inputs) for name, variant in variants.items()}
    yield Case("FLUX.1 single block, 4608 x 3072", dict(candidates), exact=False)

    model, step_of = lynxnet2_step(*SIZES[0], "atanglu")
    steps = {name: step_of(variant) for name, variant in _backends(model).items()}
    yield Case("LYNXNet2 step, C = 1024", steps, exact=False, clock=lambda each: wall(each, rounds=5))
