"""In a graph that trains, each chain between two of PyTorch's calls becomes a node of autograd.

A chain runs as late as it can, beside its reader. Views that others see stay PyTorch's: autograd must know of them.
"""

import itertools
import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import fx

from epifuse._patterns.history import Exposure, ends_of, needs_gradient, note_ends
from epifuse._patterns.spelling import example_of, is_barrier, memory_of, name_of
from epifuse._program.builder import COMPUTED, FREE, Builder, Untranslatable
from epifuse._program.gradients import ANSWERED, READ, Chain, Derivative
from epifuse._program.nodes import fits, is_view, put_call, splits, views_seen_outside
from epifuse._program.orders import SUMS
from epifuse._program.prepare.editing import insert
from epifuse._program.rules import SPLITS, assigned, restrided, snapshot, translate
from epifuse._program.symbols import LARGE, Symbols, elements_of, value_of

_NO_DERIVATIVE = {"pad", "group_norm", "softmax", "log_softmax", "batch_norm"}
# A node of ours costs the host about what this many of PyTorch's do. Two pay on a large tensor.
LEAST_LAUNCHES = 5


def _is_watched(node: fx.Node) -> bool:
    """Whether someone may ask for its whole gradient, which then cannot be left inside a kernel."""
    return any(
        user.op == "output"
        or name_of(user) in ("register_hook", "retain_grad")
        or (is_view(user) and user.args[0] is node and _is_watched(user))
        for user in node.users
    )


def _feeds_concatenation(node: fx.Node, elements: int, among: Collection[fx.Node]) -> bool:
    """Whether it leads, at its full size, to a part of a concatenation. Keeping it would take a kernel of its own."""
    users = (user for user in node.users if user in among)
    return elements >= LARGE and any(
        name_of(user) == "cat" if elements_of(user) > elements else _feeds_concatenation(user, elements, among)
        for user in users
    )


def _body_and_views(nodes: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """What a chain of these works out, and the views among that which PyTorch must make too. The rest comes first."""
    seen = views_seen_outside(nodes)
    body: list[fx.Node] = []
    for node in nodes:  # autograd joins the gradients of an input's parts, where we would pad each with zeros
        if not (node in seen or splits(node)) or node.args[0] in body:
            body.append(node)
    return body, [node for node in body if node in seen]


def _first_with_the_same_ends(body: list[fx.Node]) -> list[fx.Node]:
    """Those that may share a node with the first that has a history, or none if all may."""
    trained = list(filter(needs_gradient, body))
    apart: set[fx.Node] = set()
    for node in body:
        if (node in trained and ends_of(node) != ends_of(trained[0])) or not apart.isdisjoint(node.all_input_nodes):
            apart.add(node)
    return [node for node in trained if node not in apart] if apart else []


def _can_be_copied(node: fx.Node) -> bool:
    return value_of(node).dtype in (*COMPUTED, torch.bool)


def _roles(chain: Chain, builder: Builder, outputs: Iterable[fx.Node], kept: Iterable[fx.Node]) -> list[int]:
    wanted = filter(needs_gradient, builder.inputs)
    return Derivative(chain, *({builder.ids[node] for node in each} for each in (wanted, outputs, kept))).roles


class Chainer:
    def __init__(self, graph: fx.Graph, symbols: Symbols, device: torch.device, at_any_size: bool) -> None:
        self.graph, self.symbols, self.device, self.at_any_size = graph, symbols, device, at_any_size
        self.chains: list[Chain] = []
        note_ends(graph)
        self.exposure = Exposure(graph)
        self.turns = {node: turn for turn, node in enumerate(graph.nodes)}  # in eager
        self.turns_of_reading: dict[tuple[fx.Node, fx.Node], int] = {}  # by a chain, and its input
        self.saved: set[int | None] = set()  # the memory that earlier chains hold for backward
        # Those that have a rule and no place yet, each with the count of barriers before it.
        barriers = itertools.accumulate(map(is_barrier, graph.nodes))
        self.waiting = {node: count for node, count in zip(graph.nodes, barriers, strict=True) if self.has_rule(node)}

    def _translate(self, nodes: Iterable[fx.Node]) -> Builder:
        builder = Builder(self.symbols, self.device)
        for node in nodes:
            builder.result = value_of(node)
            if name_of(node) not in SPLITS:
                builder.name(node, translate(builder, node))
        return builder

    def has_rule(self, node: fx.Node) -> bool:
        try:
            parts = list(node.users) if name_of(node) in SPLITS else [node]
            return fits(node) and _NO_DERIVATIVE.isdisjoint(step.name for step in self._translate(parts).steps)
        except (Untranslatable, TypeError):
            return False

    def run(self) -> None:
        earlier: list[fx.Node] = []
        for node in list(self.graph.nodes):
            if node in self.waiting:
                earlier.append(node)
                if not is_view(node) and _is_watched(node):
                    self._provide([node], node.next)
            else:
                self._provide(earlier if node.op == "output" or is_barrier(node) else node.all_input_nodes, node)
        for x in list(filter(needs_gradient, self.graph.nodes)):
            self._keep_order_of_arrival(x)

    def chain(self, nodes: list[fx.Node]) -> None:
        """After `run`, for nodes that follow one another, and that nobody must know to be views."""
        self._replace(nodes, [], nodes[-1].next, era=-1)

    def _keep_order_of_arrival(self, x: fx.Node) -> None:
        """The first gradient to reach x gives the sum its strides. In eager that is the last reader's, and so it stays:
        a reader that has moved past that one reads an alias, made before it.
        """
        readers = [user for user in x.users if needs_gradient(user)]
        last = max(readers, key=lambda user: self.turns_of_reading.get((user, x), self.turns.get(user, -1)), default=x)
        for user in readers if example_of(x) is not None else ():
            if user > last:
                user.replace_input_with(x, insert(last, operator.getitem, x, ..., example=value_of(x)))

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
        sums = [
            node for node in nodes if name_of(node) == "add" and _feeds_concatenation(node, elements_of(node), found)
        ]
        if sums:
            self._provide(sums, before)  # which frees their terms before there is more to hold
            return self._provide(nodes, before)
        inside, after = _body_and_views(nodes)
        if first := _first_with_the_same_ends(inside):
            self._provide(first, before)
            return self._provide(nodes, before)
        era = self.waiting[nodes[0]]
        for node in (*(each for each in nodes if each not in inside), *(each for each in inside if each not in after)):
            before.prepend(node)
        for node in nodes:
            del self.waiting[node]
        is_chained = self._is_worth_it(inside) and self._replace(inside, after, before, era)
        for node in after if is_chained else inside:
            before.prepend(node)

    def _is_worth_it(self, nodes: Collection[fx.Node]) -> bool:
        launches = sum(2 if name_of(node) in SUMS else not is_view(node) for node in nodes)
        is_large = self.at_any_size or max(map(elements_of, nodes), default=0) >= LARGE
        # These two stand for edits in place, and in PyTorch would be copies more.
        return launches >= (2 if is_large else LEAST_LAUNCHES) or any(
            node.target in (assigned, restrided) for node in nodes
        )

    def _replace(self, nodes: list[fx.Node], views: list[fx.Node], before: fx.Node, era: int) -> bool:
        builder, inside = self._translate(nodes), set(nodes) - set(views)
        outputs = [node for node in nodes if node in inside and not inside.issuperset(node.users)]
        if not (outputs and builder.inputs) or len({builder.ids[node] for node in outputs}) < len(outputs):
            return False
        read = self._cheapest_reads(builder, nodes, outputs, before)
        endangered = [node for node in read if self.exposure.endangers(node, nodes, before)]
        if not all(map(_can_be_copied, endangered)):
            return False
        snapshots = {node: insert(before, snapshot, node) for node in endangered}
        builder = self._translate([*nodes, *snapshots.values()]) if snapshots else builder
        self.saved.update(memory_of(snapshots.get(node, node)) for node in read)
        chain, ids, kept = Chain(builder), builder.ids, [node for node in read if node not in builder.inputs]
        largest, ends = max(map(elements_of, [*outputs, *kept])), frozenset().union(*map(ends_of, outputs))
        roles = _roles(chain, builder, outputs, [])
        outputs = sorted({*outputs, *kept, *snapshots.values()}, key=ids.__getitem__)
        readers = {
            x: self._later_readers(x, era, ends)
            for x in builder.inputs
            if roles[ids[x]] & ANSWERED and elements_of(x) >= largest
        }
        passed = [x for x, users in readers.items() if users]
        output_ids, kept_ids, passed_ids = ([ids[node] for node in each] for each in (outputs, kept, passed))
        chain.choose(builder, output_ids, kept_ids, passed_ids, {ids[x]: ids[copy] for x, copy in snapshots.items()})
        uses = {x: [*(each for each in nodes if each in x.users), *readers.get(x, ())] for x in builder.inputs}
        items = put_call(chain, builder, before, [*outputs, *passed], inside | {*snapshots.values()})
        call: Any = items[0].args[0]
        self.turns_of_reading |= {
            (call, x): max((self.turns.get(user, -1) for user in users), default=-1) for x, users in uses.items()
        }
        for x, item in zip(passed, items[len(outputs) :], strict=True):
            for user in readers[x]:
                user.replace_input_with(x, item)
        self.chains.append(chain)
        return True

    def _cheapest_reads(
        self, builder: Builder, nodes: list[fx.Node], outputs: list[fx.Node], before: fx.Node
    ) -> list[fx.Node]:
        """What backward is to read: inputs, and values that are kept where that spares more."""
        chain, ids = Chain(builder), builder.ids

        def reads(kept: list[fx.Node]) -> list[fx.Node]:
            roles = _roles(chain, builder, outputs, kept)
            return [node for node in (*builder.inputs, *kept) if roles[ids[node]] & READ]

        def cost(kept: list[fx.Node]) -> tuple[int, ...]:
            """What could not be copied; the bytes held for it alone; those that are copied; and all that it reads."""
            sizes = {node: elements_of(node) * value_of(node).element_size() for node in reads(kept)}
            copied = [node for node in sizes if self.exposure.endangers(node, nodes, before)]
            held = [node for node in sizes if node in copied or memory_of(node) not in self.saved]
            stuck = sum(not _can_be_copied(node) for node in copied)
            return stuck, *(sum(sizes[node] for node in each) for each in (held, copied, sizes))

        kept: list[fx.Node] = []
        for node in nodes:
            if not is_view(node) and builder.steps[ids[node]].name not in FREE:
                kept = min(kept, [*kept, node], key=cost)
        return reads(kept)

    def _later_readers(self, x: fx.Node, era: int, ends: frozenset[fx.Node]) -> list[fx.Node]:
        """Such as a residual's sum. They must only read x, since what a Function passes on may not be edited."""
        return [
            user for user in x.users if self.waiting.get(user) == era and not is_view(user) and ends_of(user) == ends
        ]
