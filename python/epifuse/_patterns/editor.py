"""Edits a graph, and keeps the record of what was done and what nearly was."""

import dataclasses
import enum
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from epifuse._patterns.spelling import example_of, is_barrier, name_of

INEXACT = "it would round differently"
_LEFTOVERS = ("getitem", "getattr", "size", "floordiv", "chunk", "split", "zeros_like", "tensor", "zeros", "new_zeros")


class Sequel(enum.Enum):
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


def _is_edited_after(value: fx.Node, last: fx.Node) -> bool:
    return any(user > last and user.args[:1] == (value,) and is_barrier(user) for user in value.users)


class Editor:
    def __init__(self, graph: fx.Graph, exact: bool, sequel: Sequel) -> None:
        self.graph, self.exact, self.sequel = graph, exact, sequel
        self.rewrites: dict[fx.Node, Finding] = {}
        self.misses: list[Finding] = []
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

    def allows(
        self, kind: str, detail: str, nodes: Sequence[fx.Node], exact: bool, saved: Sequence[fx.Node] = ()
    ) -> bool:
        """`saved` are the inputs that the new call keeps for backward, where eager may keep something else."""
        reason = self.obstacle(nodes) or (INEXACT if self.exact and not exact else None)
        if not reason and any(_is_edited_after(each, max(nodes)) for each in saved):
            reason = "its input, which we would save for backward, may be edited later"
        if reason:
            self.miss(kind, detail, nodes, reason)
        return reason is None

    def call(self, function: Callable[..., Any], arguments: Sequence[Any], like: fx.Node) -> fx.Node:
        node = self.graph.call_function(function, tuple(arguments))
        node.meta = {**like.meta, "epifuse_pure": True}
        return node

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
    ) -> fx.Node:
        """Puts one call in place of `nodes`. With `item`, it gives a pair: what they gave, and its first argument."""
        last = max(nodes)
        with self.graph.inserting_before(last):
            new = self.call(function, arguments, last)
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
        if node._erased:
            return
        inputs = node.all_input_nodes
        self.graph.erase_node(node)
        for each in inputs:
            if not each.users and name_of(each) in _LEFTOVERS:
                self.erase(each)
