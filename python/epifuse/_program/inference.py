"""A graph that needs no gradient becomes long programs, which call PyTorch's products and attention themselves."""

import contextlib
import operator
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, fx

from epifuse._patterns.passes import Answers, run_pass
from epifuse._patterns.spelling import name_of
from epifuse._patterns.symbols import Symbols, is_symbolic, value_of
from epifuse._program.builder import FREE, Builder, Untranslatable
from epifuse._program.calls import CALLS
from epifuse._program.nodes import ANSWERS, insert_call
from epifuse._program.prepare.casts import is_outside_autocast
from epifuse._program.rules import FRESH, SPLITS, VIEWS, has_tensor_for_size, translate
from epifuse._program.runner import Program
from epifuse._torch import tree_leaves


def _is_seen_with_history(node: fx.Node) -> bool:
    """Our views of a weight need no gradient, and PyTorch multiplies by one that does in another way."""
    if not any(each.requires_grad for each in tree_leaves(value_of(node))):
        return False
    keys = {user: name_of(user) or user.target for user in node.users}
    return any(
        key not in (*FRESH, "detach") and (key not in VIEWS or _is_seen_with_history(user))
        for user, key in keys.items()
    )


class _Translation:
    def __init__(self, symbols: Symbols, device: torch.device) -> None:
        self.builder = Builder(symbols, device)
        self.computed = self.in_python = 0
        self._calls: dict[fx.Node, int] = {}

    def add(self, node: fx.Node) -> None:
        builder, name = self.builder, name_of(node) or node.target
        builder.result = value_of(node)
        if node.target is operator.getitem and node.args[0] in self._calls:
            source, index = cast(tuple[fx.Node, int], node.args)
            return builder.name(node, self._calls[source] + 1 + index % len(value_of(source)))
        with contextlib.suppress(Untranslatable, TypeError):
            if not _is_seen_with_history(node) and name in SPLITS:
                if node.args and all(map(builder.suits, builder.result)) and not has_tensor_for_size(node):
                    return None  # each part is a slice
            elif not _is_seen_with_history(node):
                first = len(builder.steps)
                builder.name(node, translate(builder, node))
                self.computed += any(step.name not in FREE for step in builder.steps[first:])
                self.computed += name == "batch_norm"  # which takes eager three kernels
                return None
        with contextlib.suppress(Untranslatable, TypeError):
            if name in CALLS and not is_outside_autocast(node):
                return self._add_results(node, CALLS[name](builder, *node.args, **node.kwargs))
        label = name if isinstance(name, str) else getattr(name, "__name__", "")
        inputs = [builder.any_tensor(each) for each in node.all_input_nodes if not is_symbolic(each)]
        self.in_python += 1
        return self._add_results(node, builder.add(f"call python:{label}", inputs))

    def _add_results(self, node: fx.Node, call: int) -> None:
        builder = self.builder
        builder.origins[call], results = node, value_of(node)
        for each in [results] if isinstance(results, Tensor) else results:
            builder.add("item", dtype=each.dtype)
        if isinstance(results, Tensor):
            builder.name(node, call + 1)
        else:
            self._calls[node] = call


def make_programs(graph: fx.Graph, symbols: Symbols, device: torch.device) -> list[Program]:
    """Puts a call of a program in place of each run of nodes that gains by it."""
    programs: list[Program] = []

    def translate_all(nodes: Sequence[fx.Node]) -> tuple[Builder, int, int]:
        translation = _Translation(symbols, device)
        for node in nodes:
            translation.add(node)
        return translation.builder, translation.computed, translation.in_python

    def make_program(before: fx.Node, builder: Builder, outputs: Sequence[fx.Node]) -> list[fx.Node]:
        programs.append(Program(builder))
        programs[-1].finish(builder, [builder.ids[node] for node in outputs])
        return insert_call(programs[-1], builder, before, outputs)

    own: Answers = {
        "translate": translate_all,
        "program": make_program,
        "is_ours": lambda node: node.meta.get("epifuse_pure"),
    }
    run_pass("cut_for_inference", graph, answers={**ANSWERS, **own})
    return programs
