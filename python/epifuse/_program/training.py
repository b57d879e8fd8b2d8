"""In a graph that trains, each chain between two of PyTorch's calls becomes a node of autograd.

A chain runs as late as it can, beside its reader. Views that others see stay PyTorch's: autograd must know of them.
"""

import itertools
import operator
from collections.abc import Collection, Iterable

import torch
from torch import fx

from epifuse._patterns.spelling import has_inplace_flag, is_barrier, memory_of, name_of, shares_memory
from epifuse._program.builder import FREE, Builder, Untranslatable
from epifuse._program.gradients import READ, Chain, Derivative
from epifuse._program.nodes import fits, put_call
from epifuse._program.rules import SPLITS, VIEWS, assigned, restrided, translate
from epifuse._program.runner import SUMS
from epifuse._program.symbols import LARGE, Symbols, elements_of, value_of

_NO_DERIVATIVE = {"pad", "group_norm"}
# A node of ours costs the host about what this many of PyTorch's do. Two pay on a large tensor.
_HOSTS_WORTH = 5


def _splits(node: fx.Node) -> bool:
    """Whether it is a split, or takes one of the parts."""
    return name_of(node) in SPLITS or (node.target is operator.getitem and name_of(node.args[0]) in SPLITS)


def _is_view(node: fx.Node) -> bool:
    return _splits(node) or (name_of(node) in VIEWS and shares_memory(node, node.args[0]))


def _is_watched(node: fx.Node) -> bool:
    """Whether someone may ask for its whole gradient, which then cannot be left inside a kernel."""
    return any(
        user.op == "output"
        or name_of(user) in ("register_hook", "retain_grad")
        or (_is_view(user) and user.args[0] is node and _is_watched(user))
        for user in node.users
    )


def _goes_into_more(node: fx.Node, elements: int, among: Collection[fx.Node]) -> bool:
    """Whether it leads, at its full size, to a part of a concatenation. Keeping it would take a kernel of its own."""
    users = (user for user in node.users if user in among)
    return elements >= LARGE and any(
        name_of(user) == "cat" if elements_of(user) > elements else _goes_into_more(user, elements, among)
        for user in users
    )


def _body_and_views(nodes: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """What a chain of these works out, and the views among that which PyTorch must make too. The rest comes first."""
    among, seen = set(nodes), set[fx.Node]()
    for node in reversed(nodes):
        if _is_view(node) and any(user not in among or user in seen for user in node.users):
            seen.add(node)
    seen |= {node for node in nodes if _splits(node) and node.args[0] in seen and name_of(node) not in SPLITS}
    body: list[fx.Node] = []
    for node in nodes:  # autograd joins the gradients of an input's parts, where we would pad each with zeros
        if not (node in seen or _splits(node)) or node.args[0] in body:
            body.append(node)
    return body, [node for node in body if node in seen]


def _last_edits(graph: fx.Graph) -> dict[int | None, fx.Node]:
    edits = {}
    for node in graph.nodes:
        is_pytorchs = name_of(node) or isinstance(node.target, torch._ops.OpOverload)
        if (
            is_pytorchs
            and (is_barrier(node) or has_inplace_flag(node))
            and name_of(node) not in ("register_hook", "retain_grad")
        ):
            edits[memory_of(node.kwargs.get("out", node.args[0] if node.args else None))] = node
    return edits


class Chainer:
    def __init__(self, graph: fx.Graph, symbols: Symbols, device: torch.device, at_any_size: bool) -> None:
        self.graph, self.symbols, self.device, self.at_any_size = graph, symbols, device, at_any_size
        self.chains: list[Chain] = []
        self.edits = _last_edits(graph)
        self.saved: set[int | None] = set()  # the memory that earlier chains hold for backward
        # Those that have a rule and no place yet, each with the count of barriers before it.
        barriers = itertools.accumulate(map(is_barrier, graph.nodes))
        self.waiting = {node: count for node, count in zip(graph.nodes, barriers, strict=True) if self._has_rule(node)}

    def _translate(self, nodes: Iterable[fx.Node]) -> Builder:
        builder = Builder(self.symbols, self.device)
        for node in nodes:
            builder.result = value_of(node)
            if name_of(node) not in SPLITS:
                builder.name(node, translate(builder, node))
        return builder

    def _has_rule(self, node: fx.Node) -> bool:
        try:
            parts = list(node.users) if name_of(node) in SPLITS else [node]
            return fits(node) and _NO_DERIVATIVE.isdisjoint(step.name for step in self._translate(parts).steps)
        except (Untranslatable, TypeError):
            return False

    def run(self) -> list[Chain]:
        earlier: list[fx.Node] = []
        for node in list(self.graph.nodes):
            if node in self.waiting:
                earlier.append(node)
                if not _is_view(node) and _is_watched(node):
                    self._provide([node], node.next)
            else:
                self._provide(earlier if node.op == "output" or is_barrier(node) else node.all_input_nodes, node)
        return self.chains

    def _provide(self, wanted: Iterable[fx.Node], before: fx.Node) -> None:
        """Moves these, and the waiting nodes that they need, to this place: as a chain if that pays."""
        found, stack = set(), list(wanted)
        while stack:
            if (node := stack.pop()) in self.waiting and node not in found:
                found.add(node)
                stack += node.all_input_nodes
        nodes = sorted(found)
        if not nodes:
            return
        sums = [node for node in nodes if name_of(node) == "add" and _goes_into_more(node, elements_of(node), found)]
        if sums:
            self._provide(sums, before)  # which frees their terms before there is more to hold
            return self._provide(nodes, before)
        inside, after = _body_and_views(nodes)
        era = self.waiting[nodes[0]]
        for node in (*(each for each in nodes if each not in inside), *(each for each in inside if each not in after)):
            before.prepend(node)
        for node in nodes:
            del self.waiting[node]
        is_chained = self._is_worth_it(inside) and self._replace(inside, after, before, era)
        for node in after if is_chained else inside:
            before.prepend(node)

    def _is_worth_it(self, nodes: Collection[fx.Node]) -> bool:
        launches = sum(2 if name_of(node) in SUMS else not _is_view(node) for node in nodes)
        is_large = self.at_any_size or max(map(elements_of, nodes), default=0) >= LARGE
        # These two stand for edits in place, and in PyTorch would be copies more.
        return launches >= (2 if is_large else _HOSTS_WORTH) or any(
            node.target in (assigned, restrided) for node in nodes
        )

    def _replace(self, nodes: list[fx.Node], views: list[fx.Node], before: fx.Node, era: int) -> bool:
        builder, inside = self._translate(nodes), set(nodes) - set(views)
        computed = [node for node in nodes if not _is_view(node) and builder.steps[builder.ids[node]].name not in FREE]
        outputs = [node for node in nodes if node in inside and not inside.issuperset(node.users)]
        if not (outputs and builder.inputs):
            return False
        chain, ids = Chain(builder), builder.ids
        wanted = {ids[node] for node in builder.inputs if value_of(node).requires_grad}

        def is_edited(node: fx.Node) -> bool:
            return memory_of(node) in self.edits and self.edits[memory_of(node)] >= before

        def reads(kept: list[fx.Node]) -> list[fx.Node]:
            roles = Derivative(chain, wanted, {ids[node] for node in outputs}, {ids[node] for node in kept}).roles
            return [node for node in (*builder.inputs, *kept) if roles[ids[node]] & READ]

        def cost(kept: list[fx.Node]) -> tuple[int, int]:
            """The bytes that would be held for it alone, and then all that backward would read."""
            sizes = [(elements_of(node) * value_of(node).element_size(), memory_of(node)) for node in reads(kept)]
            return sum(size for size, memory in sizes if memory not in self.saved), sum(size for size, _ in sizes)

        kept: list[fx.Node] = []
        for node in computed:
            kept = kept if is_edited(node) else min(kept, [*kept, node], key=cost)
        read = reads(kept)
        if any(map(is_edited, read)):
            return False
        self.saved.update(map(memory_of, read))
        kept = [node for node in kept if node in read]
        outputs = sorted({*outputs, *kept}, key=ids.__getitem__)
        largest = max(map(elements_of, outputs))
        readers = {
            x: self._later_readers(x, era) for x in builder.inputs if ids[x] in wanted and elements_of(x) >= largest
        }
        passed = [x for x, users in readers.items() if users]
        chain.choose(builder, *([ids[node] for node in each] for each in (outputs, kept, passed)))
        items = put_call(chain, builder, before, [*outputs, *passed], inside)
        for x, item in zip(passed, items[len(outputs) :], strict=True):
            for user in readers[x]:
                user.replace_input_with(x, item)
        self.chains.append(chain)
        return True

    def _later_readers(self, x: fx.Node, era: int) -> list[fx.Node]:
        """Such as a residual's sum. They must only read x, since what a Function passes on may not be edited."""
        return [user for user in x.users if self.waiting.get(user) == era and not _is_view(user)]
