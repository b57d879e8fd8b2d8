"""Training steps of singing and speech models, with float32 weights under autocast."""

import functools
import itertools
import math
import random
import sys
from typing import Any

import torch
from torch import Tensor

from epifuse._cli import checkouts
from epifuse._cli.bench.case import Checkouts, Thunk, fused, on_route, twin
from epifuse._cli.bench.workloads import Make, Workload, build, training_step, zipvoice_inputs
from epifuse._cli.lynxnet2 import denoising_batch
from epifuse.compat import k2

# Channels, bins and frames of DiffSinger's acoustic, pitch and variance models.
SIZES = [(1024, 128, 1041), (512, 64, 1666), (384, 72, 1666)]
_BATCH, _PHONEMES, _TOKENS = 48, 64, 100


def _inexact(workload: Workload) -> Thunk:
    return functools.partial(workload.call, fused(workload.model, exact=False))


def lynxnet2(found: Checkouts, size: tuple[int, int, int], dtype: torch.dtype = torch.float16) -> Workload:
    channels, bins, frames = size
    with torch.device("cuda"):
        model = checkouts.lynxnet2(found.diffsinger, channels, bins)
    inputs, _ = denoising_batch(bins, _BATCH, frames, "cuda", seed=0)
    workload = Workload(model, training_step(model, lambda variant: variant(*inputs), dtype))
    workload.others["inexact"] = lambda: _inexact(workload)
    workload.others["inexact, portable"] = lambda: on_route("portable", _inexact(workload))
    return workload


def _acoustic(found: Checkouts) -> Workload | None:
    if found.diffsinger is None:
        return None
    model, (_, bins, frames) = (
        build(checkouts.acoustic_model, found.diffsinger, _PHONEMES, dtype=torch.float32),
        SIZES[0],
    )
    tokens = torch.randint(1, _PHONEMES, (_BATCH, _TOKENS), device="cuda")
    pitch, mel = (
        100 + 300 * torch.rand(_BATCH, frames, device="cuda"),
        -12 * torch.rand(_BATCH, frames, bins, device="cuda"),
    )

    def forward(variant: Any, length: int = frames) -> Tensor:
        alignment = (1 + torch.arange(length, device="cuda") * _TOKENS // length).repeat(_BATCH, 1)
        output = variant(tokens, alignment, pitch[:, :length].clone(), gt_mel=mel[:, :length].clone(), infer=False)
        return output.aux_out + output.diff_out[0][:, 0].mT

    lengths = itertools.count(frames - 1, -1)
    workload = Workload(model, training_step(model, forward, torch.float16), peers={})
    workload.call_anew = training_step(model, lambda variant: forward(variant, next(lengths)), torch.float16)
    workload.others["inexact"] = lambda: _inexact(workload)
    return workload


def _zipvoice(found: Checkouts) -> Workload | None:
    if found.zipvoice is None:
        return None
    sys.modules["k2"] = k2  # ZipVoice imports it once, and then looks for it there at every call
    model, inputs = build(checkouts.zipvoice_decoder, found.zipvoice, dtype=torch.float32), zipvoice_inputs(8)
    del sys.modules["k2"]
    for module in model.modules():
        if hasattr(module, "mem_cutoff"):  # a balancer rests when more memory than usual is in use
            vars(module.mem_cutoff)["cutoff"] = math.inf

    def forward(variant: Any) -> Tensor:
        random.seed(0)  # so that every step has the same balancers at work
        return variant(*inputs)

    workload = Workload(model, training_step(model, forward, torch.float16), peers={})

    def with_k2(variant: Any) -> tuple[Tensor, ...]:
        sys.modules["k2"] = k2
        try:
            return workload.call(variant)
        finally:
            del sys.modules["k2"]

    workload.others["k2"] = lambda: functools.partial(with_k2, twin(model))
    workload.others["k2, fused"] = lambda: functools.partial(with_k2, fused(model))
    return workload


TRAINING: dict[str, Make] = {
    **{f"LYNXNet2, C = {size[0]}": functools.partial(lynxnet2, size=size) for size in SIZES},
    "LYNXNet2, C = 1024, bfloat16": lambda found: lynxnet2(found, SIZES[0], torch.bfloat16),
    "DiffSinger acoustic model": _acoustic,
    "ZipVoice decoder step": _zipvoice,
}
