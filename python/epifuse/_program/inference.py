"""A graph that needs no gradient becomes long programs, which call PyTorch's products and attention themselves."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, fx

from epifuse._patterns.history import Exposure
from epifuse._patterns.spelling import name_of
from epifuse._program.builder import FREE, Builder, Untranslatable
from epifuse._program.calls import CALLS
from epifuse._program.nodes import fits, put_call, views_seen_outside
from epifuse._program.prepare.casts import is_outside_autocast
from epifuse._program.rules import FRESH, SPLITS, VIEWS, has_tensor_for_size, translate
from epifuse._program.runner import Program
from epifuse._program.symbols import Symbols, is_symbolic, value_of
from epifuse._torch import tree_leaves


def _segments(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """The runs of nodes between those that edit a tensor, change a mode or give something else than tensors."""
    for node in list(graph.nodes):
        if isinstance(value_of(node), (tuple, list)) and fits(node):
            for user in node.users:
                node.append(user)
    segment: list[fx.Node] = []
    for node in list(graph.nodes):
        if fits(node):
            segment.append(node)
        elif node.op not in ("placeholder", "get_attr") and segment:
            yield segment
            segment = []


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


def _is_eagers_view(exposure: Exposure, after: fx.Node, view: fx.Node) -> bool:
    """Whether someone could tell a view from another tensor on the same memory. Eager has none of those we added."""
    return exposure.reaches(view, after) and not view.meta.get("epifuse_pure")


def make_programs(graph: fx.Graph, symbols: Symbols, device: torch.device) -> Iterator[Program]:
    """Puts a call of a program in place of each run of nodes that gains by it."""
    exposure = Exposure(graph)
    for segment in list(_segments(graph)):
        translation = _Translation(symbols, device)
        for node in segment:
            translation.add(node)
        before = segment[-1].next
        views = views_seen_outside(segment, functools.partial(_is_eagers_view, exposure, before))
        builder, inside = translation.builder, set(segment) - views
        outputs = [node for node in segment if node in inside and not inside.issuperset(node.users)]
        # A call that goes back to Python costs the host about what two nodes save it.
        if outputs and (translation.computed >= 2 or len(inside) >= 4 + 3 * translation.in_python):
            program = Program(builder)
            program.finish(builder, [builder.ids[node] for node in outputs])
            put_call(program, builder, before, outputs, inside)
            for node in sorted(views):
                before.prepend(node)
            yield program
