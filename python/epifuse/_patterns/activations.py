"""Finds an activation. The patterns are the definitions themselves, traced, and a few other common spellings."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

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


class Activated(NamedTuple):
    name: str
    exact: bool
    input: Any
    nodes: list[fx.Node]


@functools.cache
def _patterns() -> list[tuple[str, bool, fx.Node]]:
    patterns = []
    for name, exact, spelling in [*((name, True, each) for name, each in ACTIVATIONS.items()), *_OTHER_SPELLINGS]:
        graph = fx.Graph()
        result = spelling(fx.Proxy(graph.placeholder("x"), fx.proxy.GraphAppendingTracer(graph)))  # type: ignore[arg-type]
        if name != "identity":
            patterns.append((name, exact, result.node))  # type: ignore[attr-defined]
    return patterns


def _is_scalar_zero(node: Any) -> bool:
    name = name_of(node)
    if name == "tensor":
        return isinstance(node.args[0], (int, float)) and node.args[0] == 0
    return name in ("zeros", "new_zeros") and node.args[-1:] in (((),), ([],))


def _match(pattern: Any, node: Any, found: dict[fx.Node, Any]) -> dict[fx.Node, Any] | None:
    """Extends `found`, which maps the pattern's nodes to the graph's."""
    if not isinstance(pattern, fx.Node):
        return found if isinstance(node, (int, float, str)) and node == pattern else None
    if pattern in found:
        return found if found[pattern] is node else None
    if pattern.op == "placeholder":
        return {**found, pattern: node} if isinstance(node, fx.Node) else None
    name = str(name_of(pattern))
    if name == "zeros_like":
        like = read(node, name)
        is_zero = _is_scalar_zero(node) or (like and _match(pattern.args[0], like["input"], found))
        # It may be like x, where the pattern's is like x minus its shift.
        is_zero = is_zero or (like and _match(pattern.args[0].args[0], like["input"], found))  # type: ignore[union-attr]
        return found if is_zero else None
    wanted, given = read(pattern, name), read(node, name)
    if wanted is None or given is None:
        return None
    operands = list(given.values())
    for order in (operands, operands[::-1]) if name in ("add", "mul", "logaddexp") else (operands,):
        attempt: dict[fx.Node, Any] | None = {**found, pattern: node}
        # Last operand first, so that a zeros_like is checked against an input that is already bound.
        for part, operand in reversed(list(zip(wanted.values(), order, strict=True))):
            attempt = attempt and _match(part, operand, attempt)
        if attempt:
            return attempt
    return None


def match_activation(node: Any) -> Activated | None:
    """The activation whose last operator is `node`."""
    for name, exact, pattern in _patterns():
        found = _match(pattern, node, {}) if name_of(node) == name_of(pattern) else None
        if found:
            x = next(value for key, value in found.items() if key.op == "placeholder")
            nodes = [value for key, value in found.items() if key.op != "placeholder"]
            zeros = [
                each
                for part in nodes
                for each in part.all_input_nodes
                if name_of(each) == "zeros_like" and each is not x
            ]
            return Activated(name, exact, x, nodes + [zero for zero in zeros if len(zero.users) == 1])
    return None


@functools.cache
def operators_of_patterns() -> frozenset[str]:
    return frozenset(
        str(name_of(node)) for _, _, pattern in _patterns() for node in pattern.graph.nodes if name_of(node)
    )
