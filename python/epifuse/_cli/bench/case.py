"""One row of the benchmark."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import epifuse
from epifuse._cli.bench.timing import Clock, graph_replay
from epifuse._compare import distance, inexactness

Thunk = Callable[[], Any]


@dataclasses.dataclass
class Case:
    """`candidates` has "epifuse" and "eager", and perhaps "compile", "floor" and others."""

    name: str
    candidates: dict[str, Thunk]
    exact: bool = True
    clock: Clock = graph_replay
    measures_memory: bool = False

    def check(self) -> None:
        """Raises unless our result is eager's: bit for bit, or if not `exact` to within rounding."""
        ours, eager = (tree_leaves(self.candidates[name]()) for name in ("epifuse", "eager"))
        for actual, expected in zip(ours, eager, strict=True):
            problem = inexactness(actual, expected) if self.exact else distance(actual, expected)
            if problem:
                raise RuntimeError(f"{self.name}: {problem}")


def on_route(route: str, function: Thunk) -> Thunk:
    def routed() -> Any:
        with epifuse.route(route):
            return function()

    return routed


def beside(name: str, ours: Thunk, eager: Callable[..., Any], inputs: Iterable[Any], **others: Thunk) -> Case:
    """Our call beside `eager(*inputs)`, and that under `torch.compile`."""
    compiled = torch.compile(eager, dynamic=False)
    return Case(
        name, {"epifuse": ours, "eager": lambda: eager(*inputs), "compile": lambda: compiled(*inputs), **others}
    )


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16, device: str = "cuda") -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


def layer(width: int, depth: int) -> tuple[Tensor, Tensor]:
    return randn(width, depth) * depth**-0.5, randn(width)
