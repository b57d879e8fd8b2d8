"""FLUX.1 under the tools that fit it on a small card. Eager has the same tool switched on."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import epifuse
from epifuse._cli.bench.case import Case
from epifuse._cli.bench.timing import CALLS_TO_SETTLE, microseconds, wall
from epifuse._cli.bench.workloads import flux, with_lora


def _by_groups(kind: str, **options: Any) -> Callable[[Any], object]:
    return lambda model: model.enable_group_offload(torch.device("cuda"), offload_type=kind, use_stream=True, **options)


def _sequentially(model: nn.Module) -> None:
    import accelerate

    accelerate.cpu_offload(model, torch.device("cuda"))


def _wrap_linears(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            vars(layer)["forward"] = lambda x, inner=layer.forward: inner(x)


_TOOLS: dict[str, Callable[[Any], object]] = {
    "no tool": lambda model: None,
    "LoRA": with_lora,
    "float8 casting": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16),
    "every linear layer wrapped": _wrap_linears,
    "offloading by block": _by_groups("block_level", num_blocks_per_group=1),
    "offloading by leaf": _by_groups("leaf_level"),
    "sequential offloading": _sequentially,
}


def small_cards() -> Iterator[Case]:
    workload = flux(1, 2)
    for name, switch_on in _TOOLS.items():
        models = {key: copy.deepcopy(workload.model) for key in ("epifuse", "eager")}
        for model in models.values():
            torch.manual_seed(0)
            switch_on(model)
        epifuse.fuse(models["epifuse"])
        microseconds(functools.partial(workload.call, models["epifuse"]), 2 * CALLS_TO_SETTLE)
        yield Case(
            name,
            {key: functools.partial(workload.call, model) for key, model in models.items()},
            clock=functools.partial(wall, rounds=5),
        )
