"""Makes the chains and spans that src/passes cuts a graph into, when it trains."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from epifuse._patterns.editing import insert
from epifuse._patterns.history import is_resident
from epifuse._patterns.passes import Answers, run_pass
from epifuse._patterns.spelling import name_of
from epifuse._patterns.symbols import LARGE, Symbols, is_symbolic, value_of
from epifuse._program.builder import Builder, Untranslatable
from epifuse._program.gradients import Chain
from epifuse._program.nodes import ANSWERS, function_for_nodes, insert_call
from epifuse._program.orders import SUMS
from epifuse._program.rules import SPLITS, snapshot, translate
from epifuse._program.span import MakeReplayer, Span
from epifuse._program.span_calls import Calls, draws, saved_as_call

Nodes = Sequence[fx.Node]


def _inputs_of(nodes: Nodes) -> list[fx.Node]:
    read, inside = dict.fromkeys(each for node in nodes for each in node.all_input_nodes), set(nodes)
    return [each for each in read if each not in inside and not is_symbolic(each)]


class _Maker:
    def __init__(self, symbols: Symbols, device: torch.device, make_replayer: MakeReplayer | None) -> None:
        self.builder = functools.partial(Builder, symbols, device)
        self.chains: list[Chain] = []
        self._make_replayer = make_replayer

    def translate(self, nodes: Nodes) -> tuple[Any, ...] | None:
        """As `Translation::of` reads it."""
        builder = self.builder()
        try:
            for node in nodes:
                builder.result = value_of(node)
                if name_of(node) not in SPLITS:
                    builder.name(node, translate(builder, node))
        except (Untranslatable, TypeError):
            return None
        steps = [(name, str(dtype).removeprefix("torch."), *others) for name, dtype, *others in builder.steps]
        return builder, steps, [*builder.ids.items()], builder.inputs

    def chain(self, before: fx.Node, builder: Builder, *lists: Nodes) -> list[fx.Node]:
        outputs, kept, passed, originals, snapshots = ([builder.ids[node] for node in each] for each in lists)
        chain = Chain(builder, outputs, kept, passed, dict(zip(originals, snapshots, strict=True)))
        call, *items = insert_call(chain, builder, before, [*lists[0], *lists[2]])
        chain.run = Span(Calls(self.builder(), [call], builder.inputs), items).run  # type: ignore[method-assign]
        self.chains.append(chain)
        return [call, *items]

    def span(self, before: fx.Node, nodes: Nodes, outputs: Nodes) -> list[fx.Node]:
        inputs = sorted(_inputs_of(nodes), key=is_resident)
        calls = Calls(builder := self.builder(), nodes, inputs)
        span = Span(calls, outputs, self._make_replayer)
        span.apart = function_for_nodes(nodes, [*builder.symbols.nodes, *inputs], outputs)
        return insert_call(span, builder, before, outputs)


def make_programs(
    graph: fx.Graph, symbols: Symbols, device: torch.device, at_any_size: bool, make_replayer: MakeReplayer | None
) -> list[Chain]:
    maker = _Maker(symbols, device, make_replayer)
    own: Answers = {
        "translate": maker.translate,
        "chain": maker.chain,
        "span": maker.span,
        "alias": lambda before, x: insert(before, operator.getitem, x, ..., example=value_of(x)),
        "saved_as_call": lambda node: saved_as_call(node, maker.builder()),
        "draws": draws,
        "sums": lambda node: name_of(node) in SUMS,
    }
    run_pass("cut_for_training", graph, LARGE, at_any_size, answers={**ANSWERS, **own}, functions=[snapshot])
    return maker.chains
