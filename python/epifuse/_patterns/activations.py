"""The patterns of activations: their definitions themselves, traced, and a few other common spellings."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._activations import ACTIVATIONS
from epifuse._patterns.spelling import name_of, read


def _gelu_new(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


# The activation, whether this spelling has its bits, and the spelling.
_OTHER_SPELLINGS: list[tuple[str, bool, Callable[[Tensor], Tensor]]] = [
    ("softsign", True, lambda x: x / (1 + x.abs())),
    ("silu", False, lambda x: x * torch.sigmoid(x)),
    ("gelu_tanh", False, _gelu_new),
    ("gelu", False, lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
]


def _tree_of(part: Any) -> Any:
    if not isinstance(part, fx.Node):
        return part
    name = name_of(part)
    return (name, *map(_tree_of, (read(part, name) or {}).values())) if name else ...


@functools.cache
def _traced() -> list[tuple[str, bool, fx.Node]]:
    traced = []
    for name, exact, spelling in [*((name, True, each) for name, each in ACTIVATIONS.items()), *_OTHER_SPELLINGS]:
        graph = fx.Graph()
        result = spelling(fx.Proxy(graph.placeholder("x"), fx.proxy.GraphAppendingTracer(graph)))  # type: ignore[arg-type]
        if name != "identity":
            traced.append((name, exact, result.node))  # type: ignore[attr-defined]
    return traced


@functools.cache
def patterns() -> list[tuple[str, bool, Any]]:
    """As src/passes/match/epilogues.hpp takes them."""
    return [(name, exact, _tree_of(result)) for name, exact, result in _traced()]


@functools.cache
def operators_of_patterns() -> frozenset[str]:
    return frozenset(str(name_of(node)) for _, _, result in _traced() for node in result.graph.nodes if name_of(node))
