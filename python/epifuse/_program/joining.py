"""Joins chains and products that follow one another into spans, wherever one node can pass for eager's graph."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

from torch import fx

from epifuse._ops.dropout import draw_mask_for_new
from epifuse._patterns.history import SHARES_TENSORS, ends_of, is_resident, needs_gradient, note_ends
from epifuse._patterns.spelling import is_barrier, name_of
from epifuse._program.attention import attention_of
from epifuse._program.builder import Builder
from epifuse._program.nodes import fits, function_for_nodes, is_view, put_call, splits
from epifuse._program.rules import SPLITS
from epifuse._program.span import MakeReplayer, Span
from epifuse._program.span_calls import Calls, chain_of, draws, product_of
from epifuse._program.symbols import elements_of, is_symbolic, value_of
from epifuse._program.training import LEAST_LAUNCHES, Chainer

# What these cost the host in PyTorch, counted in its simple operators.
_COSTS = {"linear": 3, "scaled_dot_product_attention": 2}
_MOST_MASKED = 2**23  # elements. A mask that is drawn inside a span takes a pass over so many


def _is_item(node: fx.Node) -> bool:
    """Whether it takes one of another node's tensors."""
    return node.target is operator.getitem and isinstance(value_of(node.args[0]), (tuple, list)) and fits(node)


class _Run:
    """Nodes that follow one another. Every backward pass that comes to one of them comes to all."""

    def __init__(self) -> None:
        self.nodes: dict[fx.Node, None] = {}
        self._ends: frozenset[fx.Node] | None = None
        self._draws = False

    def add(self, node: fx.Node, items: Sequence[fx.Node]) -> None:
        self.nodes |= dict.fromkeys([node, *items])
        self._ends = ends_of(node) if needs_gradient(node) else self._ends
        self._draws |= draws(node)

    def suits(self, node: fx.Node) -> bool:
        return not needs_gradient(node) or self._ends in (None, ends_of(node))

    def can_follow(self, node: fx.Node) -> bool:
        """The order of draws must stay. So must that in which gradients reach a tensor, which gives it its strides."""
        if node.op == "output" or is_barrier(node) or node.meta.get(SHARES_TENSORS) or (self._draws and draws(node)):
            return False
        shared = [each for each in node.all_input_nodes if needs_gradient(node) and needs_gradient(each)]
        return self.nodes.keys().isdisjoint([*node.all_input_nodes, *(user for each in shared for user in each.users)])


def _inputs_of(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    read = dict.fromkeys(each for node in nodes for each in node.all_input_nodes)
    inside = set(nodes)
    return [each for each in read if each not in inside and not is_symbolic(each)]


class _Joiner:
    def __init__(self, chainer: Chainer) -> None:
        self.chainer, self.graph, self.exposure = chainer, chainer.graph, chainer.exposure

    def _builder(self) -> Builder:
        return Builder(self.chainer.symbols, self.chainer.device)

    def _is_call(self, node: fx.Node) -> bool:
        if node.target is draw_mask_for_new:
            return elements_of(node) < _MOST_MASKED
        builder = self._builder()
        if name_of(node) == "linear" and (product := product_of(node, builder)):
            return not (needs_gradient(product.parameters[0]) and self.exposure.endangers(product.x, [node], node))
        return bool(chain_of(node) or product_of(node, builder) or attention_of(node, builder))

    def _is_loose(self, node: fx.Node) -> bool:
        """Whether it was left out of any chain, and could be one. Autograd must know of views that others see."""
        values = node.users if name_of(node) in SPLITS else [node]
        is_seen = is_view(node) and any(self.exposure.reaches(each, node) for each in values)
        return not (_is_item(node) or is_seen) and self.chainer.has_rule(node)

    def _runs(self, is_member: Callable[[fx.Node], bool]) -> Iterator[list[fx.Node]]:
        """It moves what lies in a run's way ahead of it, if it can."""
        for item in reversed(list(filter(_is_item, self.graph.nodes))):
            item.all_input_nodes[0].append(item)
        note_ends(self.graph)
        run = _Run()
        for node in [each for each in self.graph.nodes if not _is_item(each)]:
            items = sorted(filter(_is_item, node.users))
            joins, is_slight = is_member(node), is_view(node) or node.target is draw_mask_for_new
            if (is_slight or not joins) and run.can_follow(node):
                for each in (node, *items) if run.nodes else ():
                    next(iter(run.nodes)).prepend(each)
                continue
            if not (joins and run.suits(node)):
                yield list(run.nodes)
                run = _Run()
            if joins and (run.nodes or not is_slight):
                run.add(node, items)

    def _is_worth_it(self, run: Sequence[fx.Node]) -> bool:
        calls = set(filter(self._is_call, run))
        costs = [_COSTS.get(str(name_of(node)), LEAST_LAUNCHES) for node in calls]
        others = sum(not (node in calls or _is_item(node)) for node in run)
        return bool(calls) and any(map(needs_gradient, run)) and sum(costs) + others > LEAST_LAUNCHES + 1

    def chain_loose_nodes(self) -> None:
        runs = list(self._runs(lambda node: self._is_call(node) or self._is_loose(node)))
        for run in filter(self._is_worth_it, runs):
            are_loose = {node: splits(node) or self._is_loose(node) for node in run}
            for is_loose, nodes in itertools.groupby(run, are_loose.__getitem__):
                if is_loose:
                    self.chainer.chain(list(nodes))

    def join(self, make_replayer: MakeReplayer | None) -> None:
        for node in self.graph.nodes:
            if chain := chain_of(node):
                items = sorted(node.users, key=lambda item: item.args[1])  # type: ignore[arg-type, return-value]
                chain.run_alone = Span(Calls(self._builder(), [node], _inputs_of([node])), items).run
        for run in filter(self._is_worth_it, list(self._runs(self._is_call))):
            inputs = sorted(_inputs_of(run), key=is_resident)
            calls = Calls(self._builder(), run, inputs)
            builder, inside = calls.builder, set(run)
            outputs = sorted((node for node in run if not inside.issuperset(node.users)), key=builder.ids.__getitem__)
            if outputs:
                span = Span(calls, outputs, make_replayer)
                span.apart = function_for_nodes(run, [*builder.symbols.nodes, *inputs], outputs)
                put_call(span, builder, run[-1].next, outputs, inside)


def join_into_spans(chainer: Chainer, make_replayer: MakeReplayer | None) -> None:
    joiner = _Joiner(chainer)
    joiner.chain_loose_nodes()
    joiner.join(make_replayer)
