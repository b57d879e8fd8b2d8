"""Edits a graph, and keeps the record of what was done and what nearly was."""

import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._ops.form import Form
from epifuse._patterns.history import Exposure, needs_gradient
from epifuse._patterns.spelling import example_of, is_barrier, name_of
from epifuse._torch import is_erased

INEXACT = "it would round differently"
_LEFTOVERS = ("getitem", "getattr", "size", "floordiv", "chunk", "split", "zeros_like", "tensor", "zeros", "new_zeros")


class Backend(enum.Enum):
    """What gets the graph next. A compiler does better on some patterns, so those are left to it."""

    NONE = enum.auto()
    INFERENCE = enum.auto()  # the generator, with no gradient
    TRAINING = enum.auto()  # the generator, which leaves gates to the prebuilt kernels for the sake of their backward
    INDUCTOR = enum.auto()


@dataclasses.dataclass
class Finding:
    """A rewrite, or with a `reason` a near miss."""

    kind: str
    detail: str
    node: str
    exact: bool = True
    reason: str = ""


class Editor:
    def __init__(self, graph: fx.Graph, exact: bool, backend: Backend) -> None:
        self.graph, self.exact, self.backend = graph, exact, backend
        self.rewrites: dict[fx.Node, Finding] = {}
        self.misses: list[Finding] = []
        self.epilogues: list[tuple[Form, Tensor]] = []  # that were rewritten, each with its result
        self.inexact: set[fx.Node] = set()  # of PyTorch's operators, in place of others

    def miss(self, kind: str, detail: str, nodes: Sequence[fx.Node], reason: str) -> None:
        self.misses.append(Finding(kind, detail, max(nodes).name, reason=reason))

    def barrier_between(self, first: fx.Node, last: fx.Node) -> str | None:
        node = first.next
        while node < last:
            if is_barrier(node):
                return f"{node.name} lies between its parts, and may edit a tensor or change a mode"
            node = node.next
        return None

    def obstacle(self, nodes: Sequence[fx.Node]) -> str | None:
        """Why these cannot become one call where the last of them stands."""
        last = max(nodes)
        for node in nodes:
            if node is not last and any(user not in nodes for user in node.users):
                return f"{node.name} is also used elsewhere"
        return self.barrier_between(min(nodes), last)

    @functools.cached_property
    def _exposure(self) -> Exposure:
        return Exposure(self.graph)

    def endangered(self, saved: Sequence[Any], nodes: Sequence[fx.Node]) -> list[fx.Node]:
        """Those of `saved` that a call in place of `nodes` must not keep for backward."""
        if not needs_gradient(max(nodes)):
            return []
        return [each for each in dict.fromkeys(saved) if self._exposure.endangers(each, nodes, max(nodes))]

    def allows(self, kind: str, detail: str, nodes: Sequence[fx.Node], exact: bool) -> bool:
        reason = self.obstacle(nodes) or (INEXACT if self.exact and not exact else None)
        if reason:
            self.miss(kind, detail, nodes, reason)
        return reason is None

    def call(self, function: Callable[..., Any], arguments: Sequence[Any], like: fx.Node) -> fx.Node:
        node = self.graph.call_function(function, tuple(arguments))
        node.meta = {**like.meta, "epifuse_pure": True}
        return node

    def _copy_of(self, value: fx.Node) -> fx.Node:
        copy = self.call(torch.clone, (value,), value)
        copy.meta["example_value"] = value.meta["example_value"].clone()
        return copy

    def item(self, of: fx.Node, place: int, like: fx.Node) -> fx.Node:
        return self.call(operator.getitem, (of, place), like)

    def replace(
        self,
        kind: str,
        detail: str,
        nodes: Sequence[fx.Node],
        exact: bool,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        item: int | None = None,
        saved: Sequence[Any] = (),
    ) -> fx.Node:
        """Puts one call in place of `nodes`. With `item`, it gives a pair: what they gave, and its first argument.

        `saved` are the arguments that it keeps for backward. It gets a copy of any that eager would let be edited.
        """
        last = max(nodes)
        with self.graph.inserting_before(last):
            copies = {each: self._copy_of(each) for each in self.endangered(saved, nodes)}
            new = self.call(function, fx.map_arg(tuple(arguments), lambda each: copies.get(each, each)), last)
            result = new if item is None else self.item(new, item, last)
        if item is not None:
            new.meta["example_value"] = (example_of(last), example_of(arguments[0]))
        earlier = [self.rewrites.pop(node) for node in nodes if node in self.rewrites]
        exact = exact and all(each.exact for each in earlier) and self.inexact.isdisjoint(nodes)
        self.rewrites[new] = Finding(kind, detail, last.name, exact)
        last.replace_all_uses_with(result)
        for node in sorted(set(nodes), reverse=True):
            self.erase(node)
        return new

    def erase(self, node: fx.Node) -> None:
        """Also erases the sizes and constants that only it used."""
        if is_erased(node):
            return
        inputs = node.all_input_nodes
        self.graph.erase_node(node)
        for each in inputs:
            if not each.users and name_of(each) in _LEFTOVERS:
                self.erase(each)
