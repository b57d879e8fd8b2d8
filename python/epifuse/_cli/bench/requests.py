"""A server's long run at random lengths. Each figure is given for every quarter of it, so that any growth shows."""

import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from epifuse._cli import checkouts
from epifuse._cli.bench.case import Case, Checkouts, Thunk, fused, randn
from epifuse._cli.bench.serving import QWEN3_SMALL
from epifuse._cli.bench.timing import microseconds
from epifuse._cli.bench.workloads import build, from_transformers, inference, tokens
from epifuse._cli.lynxnet2 import denoising_batch

_QUARTER = 500  # requests
_EAGER_EVERY = 8  # it draws a length of its own, since the first call at one pays for cuBLAS's and cuDNN's plans
# cuDNN's attention keeps a plan for each length, in eager too, which would hide any growth of ours.
_ATTENTIONS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Server(NamedTuple):
    model: nn.Module
    request: Callable[[int], tuple[Tensor, ...]]
    longest: int
    autocast: bool = False


def _of_tokens(name: str, longest: int, **sizes: Any) -> _Server:
    return _Server(from_transformers(name, **sizes), lambda length: (tokens(1, length),), longest)


def _lynxnet2(found: Checkouts) -> _Server:
    model = build(checkouts.lynxnet2, found.diffsinger, 1024, 128, dtype=torch.float32)
    return _Server(model, lambda frames: denoising_batch(128, 1, frames, "cuda", seed=frames)[0], 2000, autocast=True)


def _resnet(_: Checkouts) -> _Server:
    import timm

    return _Server(build(timm.create_model, "resnet50"), lambda extra: (randn(1, 3, 224, 224 + extra),), 1024)


_SERVERS: dict[str, Callable[[Checkouts], _Server]] = {
    "BERT base": lambda _: _of_tokens("BertModel", 512),
    "BERT base, short": lambda _: _of_tokens("BertModel", 40),  # lengths recur, so recordings come and go
    "Qwen3 0.6B, a prompt": lambda _: _of_tokens("Qwen3Model", 1024, **QWEN3_SMALL),
    "LYNXNet2": _lynxnet2,
    "ResNet-50": _resnet,
}


def _quarter(name: str, server: _Server, ours: nn.Module, chance: random.Random) -> dict[str, float]:
    import psutil

    times: dict[str, list[float]] = {"epifuse": [], "eager": []}

    def request(timed: str) -> dict[str, Thunk]:
        call = inference(server.model, *server.request(chance.randint(8, server.longest))).call
        steps: dict[str, Thunk] = {"epifuse": partial(call, ours), "eager": partial(call, server.model)}
        times[timed].append(microseconds(steps[timed], 1))
        return steps

    for turn in range(_QUARTER):
        request("epifuse")
        if turn % _EAGER_EVERY == 0:
            Case(name, request("eager")).check()
    return {
        **{f"{key} us": statistics.median(each) for key, each in times.items()},
        "reserved MB": torch.cuda.memory_reserved() / 1e6,
        "host MB": psutil.Process().memory_info().rss / 1e6,
    }


def rows(match: str, found: Checkouts) -> Iterator[dict[str, Any]]:
    for name in (each for each in _SERVERS if match in each):
        server, chance = _SERVERS[name](found), random.Random(0)
        ours = fused(server.model)
        torch.cuda.empty_cache()
        with sdpa_kernel(_ATTENTIONS), torch.autocast("cuda", torch.bfloat16, server.autocast):
            quarters = [_quarter(name, server, ours, chance) for _ in range(4)]
        yield {
            "name": name,
            "exact": True,
            "microseconds": {key: quarters[-1][f"{key} us"] for key in ("epifuse", "eager")},
            "quarters": {key: [round(each[key]) for each in quarters] for key in quarters[0]},
        }
