"""Edits a graph, and keeps the record of what was done and what nearly was."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import fx

from epifuse._patterns.spelling import example_of, is_barrier, name_of

Path = tuple[str, ...]
INEXACT = "it would round differently"
_LEFTOVERS = ("getitem", "getattr", "size", "floordiv", "chunk", "split", "zeros_like", "tensor", "zeros", "new_zeros")


@dataclasses.dataclass
class Finding:
    """A rewrite, or with a `reason` a near miss.

    For `fuse`, `scope` names the children, outermost first, whose forwards were running during all of it.
    """

    kind: str
    detail: str
    node: str
    scope: Path
    exact: bool = True
    reason: str = ""


def scope_of(nodes: Iterable[fx.Node]) -> Path:
    levels = zip(*(node.meta.get("scope", ()) for node in nodes), strict=False)
    return tuple(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def _is_edited_after(value: fx.Node, last: fx.Node) -> bool:
    return any(user > last and user.args[:1] == (value,) and is_barrier(user) for user in value.users)


class Editor:
    def __init__(self, graph: fx.Graph, exact: bool, whole_graph: bool) -> None:
        self.graph, self.exact, self.whole_graph = graph, exact, whole_graph
        self.rewrites: dict[fx.Node, Finding] = {}
        self.misses: list[Finding] = []

    def miss(self, kind: str, detail: str, nodes: Sequence[fx.Node], reason: str) -> None:
        self.misses.append(Finding(kind, detail, max(nodes).name, scope_of(nodes), reason=reason))

    def barrier_between(self, first: fx.Node, last: fx.Node, moved: Sequence[fx.Node] = ()) -> str | None:
        """A layer that is called as it is may move any weight, but reaches no other tensor unless it is given it."""
        read = {each for node in moved for each in node.all_input_nodes}
        reads_no_weight = bool(read) and all(example_of(each) is None for each in read)
        node = first.next
        while node < last:
            is_harmless = reads_no_weight and node.meta.get("is_product") and read.isdisjoint(node.all_input_nodes)
            if is_barrier(node) and not is_harmless:
                return f"{node.name} lies between its parts, and may edit a tensor or change a mode"
            node = node.next
        return None

    def obstacle(self, nodes: Sequence[fx.Node]) -> str | None:
        """Why these cannot become one call where the last of them stands."""
        last = max(nodes)
        for node in nodes:
            if node is not last and any(user not in nodes for user in node.users):
                return f"{node.name} is also used elsewhere"
        return self.barrier_between(min(nodes), last, nodes)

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
        """Puts one call in place of `nodes`. With `item`, that item of its result is what they gave."""
        last = max(nodes)
        with self.graph.inserting_before(last):
            new = self.call(function, arguments, last)
            result = new if item is None else self.call(operator.getitem, (new, item), last)
        if item is not None:
            new.meta.pop("example_value", None)
        new.meta["scope"] = scope_of(nodes)
        earlier = [self.rewrites.pop(node) for node in nodes if node in self.rewrites]
        self.rewrites[new] = Finding(
            kind, detail, last.name, scope_of(nodes), exact and all(each.exact for each in earlier)
        )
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
