"""Translates a graph that needs no gradient into programs, which C++ plans, generates kernels for, and runs."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from epifuse._ops import routing
from epifuse._patterns.spelling import changes_metadata, example_of, has_inplace_flag, is_barrier, name_of
from epifuse._program import nvrtc
from epifuse._program.builder import Builder, Untranslatable
from epifuse._program.calls import CALLS
from epifuse._program.prepare import prepare
from epifuse._program.rules import FRESH, SPLITS, VIEWS, translate
from epifuse._program.runner import Program
from epifuse._program.symbols import Symbols, is_symbolic, value_of

_FREE = ("input", "reshape", "permute", "slice", "select", "unsqueeze", "expand")


class _Evaluator:
    is_on = False


@contextlib.contextmanager
def evaluating_on_the_cpu() -> Iterator[None]:
    """For tests: CPU graphs become programs too, and an interpreter runs their kernels."""
    _Evaluator.is_on = True
    try:
        yield
    finally:
        _Evaluator.is_on = False


def generates_on(device: torch.device) -> bool:
    if device.type == "cuda":
        return routing.has_kernels(device.index) and nvrtc.is_loaded()
    return device.type == "cpu" and _Evaluator.is_on


def _tensors_in(graph: fx.Graph) -> list[Tensor]:
    return [each for each in tree_leaves([value_of(node) for node in graph.nodes]) if isinstance(each, Tensor)]


def _device_of(graph: fx.Graph) -> torch.device:
    return max(
        (each.device for each in _tensors_in(graph)), key=lambda each: each.type != "cpu", default=torch.device("cpu")
    )


def can_generate(graph: fx.Graph) -> bool:
    made = [value_of(node) for node in graph.nodes if node.op != "placeholder"]
    if (
        routing.wants_definitions()
        or changes_metadata(graph)
        or any(type(each) not in routing.PLAIN_TYPES for each in _tensors_in(graph))
    ):
        return False
    has_history = any(isinstance(each, Tensor) and each.grad_fn is not None for each in tree_leaves(made))
    return not has_history and generates_on(_device_of(graph)) and Symbols(graph).cover()


def _gives_tensors(node: fx.Node) -> bool:
    value = value_of(node)
    if isinstance(value, Tensor):
        source = node.args[0] if node.target is operator.getitem else None
        return not isinstance(value_of(source), (tuple, list)) or _fits(source)
    is_unpacked = all(user.target is operator.getitem and isinstance(user.args[1], int) for user in node.users)
    return (
        isinstance(value, (tuple, list))
        and bool(value)
        and is_unpacked
        and all(isinstance(each, Tensor) for each in value)
    )


def _fits(node: Any) -> bool:
    """Whether a program can hold it, if only as a call that goes back to Python."""
    if node.op not in ("call_function", "call_method") or is_barrier(node) or has_inplace_flag(node):
        return False
    takes_item = node.target is operator.getitem
    return _gives_tensors(node) and all(
        takes_item or example_of(each) is not None or is_symbolic(each) for each in node.all_input_nodes
    )


def _segments(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """The runs of nodes between those that edit a tensor, change a mode or give something else than tensors."""
    for node in list(graph.nodes):
        if isinstance(value_of(node), (tuple, list)) and _fits(node):
            for user in node.users:
                node.append(user)
    segment: list[fx.Node] = []
    for node in list(graph.nodes):
        if _fits(node):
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
        self.origins: dict[int, fx.Node] = {}
        self.computed = self.in_python = 0
        self._calls: dict[fx.Node, int] = {}

    def add(self, node: fx.Node) -> None:
        builder, name = self.builder, name_of(node) or node.target
        builder.result = value_of(node)
        if node.target is operator.getitem and node.args[0] in self._calls:
            call, index = self._calls[node.args[0]], node.args[1]  # type: ignore[index]
            return self._name(node, call + 1 + index % len(value_of(node.args[0])))  # type: ignore[operator]
        with contextlib.suppress(Untranslatable, TypeError):
            if name in CALLS:
                return self._add_results(node, CALLS[name](builder, *node.args, **node.kwargs))
            if not _is_seen_with_history(node) and name in SPLITS:
                if node.args and all(map(builder.suits, builder.result)):
                    return None  # each part is a slice
            elif not _is_seen_with_history(node):
                first = len(builder.steps)
                self._name(node, translate(builder, node))
                self.computed += any(step.name not in _FREE for step in builder.steps[first:])
                return None
        label = name if isinstance(name, str) else getattr(name, "__name__", "")
        inputs = [builder.any_tensor(each) for each in node.all_input_nodes if not is_symbolic(each)]
        self.in_python += 1
        return self._add_results(node, builder.add(f"call python:{label}", inputs))

    def _name(self, node: fx.Node, id_: int) -> None:
        self.builder.ids[node] = id_
        self.origins.setdefault(id_, node)

    def _add_results(self, node: fx.Node, call: int) -> None:
        self.origins[call], results = node, value_of(node)
        for each in [results] if isinstance(results, Tensor) else results:
            self.builder.add("item", dtype=each.dtype)
        if isinstance(results, Tensor):
            self._name(node, call + 1)
        else:
            self._calls[node] = call


def _replace(segment: list[fx.Node], translation: _Translation) -> Program:
    graph, builder, inside = segment[0].graph, translation.builder, set(segment)
    outputs = [node for node in segment if not inside.issuperset(node.users)]
    program = Program(builder, translation.origins, outputs)

    def run_program(*arguments: Any) -> list[Tensor]:
        return program.run(*arguments)

    with graph.inserting_before(segment[-1].next):
        results = graph.call_function(run_program, (*builder.symbols.nodes, *builder.inputs))
        results.meta.update(epifuse_pure=True, program=program)
        for place, node in enumerate(outputs):
            result = graph.call_function(operator.getitem, (results, place))
            result.meta.update(node.meta)
            node.replace_all_uses_with(result, delete_user_cb=lambda user: user not in inside)
    for node in reversed(segment):
        graph.erase_node(node)
    return program


def make_programs(graph: fx.Graph) -> list[Program]:
    """Puts a call of a program in place of each run of nodes that gains by it."""
    symbols, device, programs = Symbols(graph), _device_of(graph), []
    symbols.untie()
    prepare(graph, symbols)
    for segment in list(_segments(graph)):
        translation = _Translation(symbols, device)
        for node in segment:
            translation.add(node)
        # A call that goes back to Python costs the host about what two nodes save it.
        if translation.computed >= 2 or len(segment) >= 4 + 3 * translation.in_python:
            programs.append(_replace(segment, translation))
    return programs
