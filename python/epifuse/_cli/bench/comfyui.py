"""ComfyUI's own sampler, with our node and without it."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from epifuse._cli import comfy_jobs
from epifuse._cli.bench.case import Case, Checkouts, usual_dtype
from epifuse._cli.bench.timing import wall
from epifuse._cli.comfy_jobs import FLUX, WAN, Job
from epifuse.compat.comfyui import EpifuseModel

_STEPS = 4


def _case(name: str, job: Job, patcher: Any, steps: int = _STEPS, **others: Any) -> Case:
    patchers = {"epifuse": EpifuseModel().fuse(patcher)[0], "eager": patcher}
    candidates = {key: functools.partial(job.sample, each, steps) for key, each in patchers.items()}
    return Case(name, candidates | others, clock=functools.partial(wall, rounds=5))


def comfyui(found: Checkouts) -> Iterator[Case]:
    if found.comfyui is None:
        return
    comfy, dtype = comfy_jobs.comfy_from(found.comfyui), usual_dtype()
    wan = comfy_jobs.job(comfy, "WAN21_T2V", WAN, (1, 16, 5, 60, 104), (512, 4096), dtype=dtype)
    yield _case("Wan 1.3B", wan, wan.patcher)
    comfy.model_management.unload_all_models()
    flux = comfy_jobs.job(comfy, "Flux", FLUX, (1, 16, 128, 128), (512, 4096), dtype=dtype, weights=torch.float8_e4m3fn)
    yield _case("FLUX.1-dev, float8 weights", flux, flux.patcher)
    comfy.model_management.unload_all_models()
    with mock.patch.object(comfy.model_management, "vram_state", comfy.model_management.VRAMState.NO_VRAM):
        anew = (flux.with_lora(flux.patcher, 1 / each) for each in itertools.count(2))
        others = {
            "a new strength": lambda: flux.sample(EpifuseModel().fuse(next(anew))[0], 1),
            "eager at a new strength": lambda: flux.sample(next(anew), 1),
        }
        yield _case("FLUX.1-dev, low-VRAM LoRA, one step", flux, flux.with_lora(flux.patcher, 1.0), 1, **others)
    comfy.model_management.unload_all_models()
