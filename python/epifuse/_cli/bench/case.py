"""One row of the benchmark."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import epifuse
from epifuse._cli.bench.timing import Clock, graph_replay
from epifuse._compare import distance, inexactness
from epifuse._ops.routing import force
from epifuse._torch import tree_leaves

Thunk = Callable[[], Any]


class Checkouts(NamedTuple):
    """Where other projects' source is, if anywhere."""

    diffsinger: Path | None = None
    zipvoice: Path | None = None
    comfyui: Path | None = None


@dataclasses.dataclass
class Case:
    """`candidates` has "epifuse" and "eager", and perhaps "compile", "floor" and others."""

    name: str
    candidates: dict[str, Thunk]
    exact: bool = True
    clock: Clock = graph_replay

    def check(self) -> None:
        """Raises unless our result is eager's: bit for bit, or if not `exact` to within rounding."""
        ours, eager = (tree_leaves(self.candidates[name]()) for name in ("epifuse", "eager"))
        for actual, expected in zip(ours, eager, strict=True):
            problem = inexactness(actual, expected) if self.exact else distance(actual, expected)
            if problem:
                raise RuntimeError(f"{self.name}: {problem}")


def peak_megabytes(function: Thunk) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def twin(model: nn.Module) -> nn.Module:
    """A copy that shares the model's parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def fused(model: nn.Module, **options: bool) -> nn.Module:
    model = twin(model)
    epifuse.fuse(model, **options)
    return model


def on_route(route: str | int, function: Thunk) -> Thunk:
    def routed() -> Any:
        with epifuse.route(route) if isinstance(route, str) else force(route):
            return function()

    return routed


def beside(name: str, ours: Thunk, eager: Callable[..., Any], inputs: Iterable[Any], **others: Thunk) -> Case:
    """Our call beside `eager(*inputs)`, and that under `torch.compile`."""
    compiled = torch.compile(eager, dynamic=False)
    return Case(
        name, {"epifuse": ours, "eager": lambda: eager(*inputs), "compile": lambda: compiled(*inputs), **others}
    )


def usual_dtype() -> torch.dtype:
    """Bfloat16, unless the GPU has none."""
    lacks_it = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if lacks_it else torch.bfloat16


def randn(*shape: int, dtype: torch.dtype | None = None, device: str = "cuda") -> Tensor:
    return torch.randn(shape, dtype=dtype or usual_dtype(), device=device)


def layer(width: int, depth: int) -> tuple[Tensor, Tensor]:
    return randn(width, depth) * depth**-0.5, randn(width)
