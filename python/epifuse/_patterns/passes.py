"""Runs one of the passes in src/passes over a graph. Python describes the nodes, and makes the edits."""

import array
import ctypes
import json
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from epifuse import _native
from epifuse._patterns.editing import insert
from epifuse._patterns.effects import edited_by
from epifuse._patterns.history import SHARES_TENSORS, TAKE_MODELS, needs_gradient, saved_in_eager
from epifuse._patterns.spelling import example_of, is_barrier, memories_in, memory_of, name_of, read
from epifuse._patterns.symbols import elements_of, expression_of, value_of
from epifuse._torch import enter_autocast, exit_autocast, is_view

Answers = Mapping[str, Callable[..., Any]]

_NONE, _FLAG, _INTEGER, _REAL, _TEXT, _NODE, _LIST, _ELLIPSIS, _THING, _SYMBOL, _SLICE = range(11)  # see value.cpp
_Python = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)


class _Table:
    """Of the nodes, things and symbols that C++ knows by their places."""

    def __init__(self) -> None:
        self._places: dict[Any, int] = {}
        self._objects: list[Any] = []

    def _place_of(self, key: Any, held: Any = None) -> int:
        if key not in self._places:
            self._places[key] = len(self._objects)
            self._objects.append(held)
        return self._places[key]

    def write(self, value: Any, words: list[int]) -> None:
        """The commonest kinds come first."""
        if value is None or value is ...:
            words += _NONE if value is None else _ELLIPSIS, 0
        elif isinstance(value, int) and abs(value) < 2**63:
            words += _FLAG if isinstance(value, bool) else _INTEGER, value
        elif isinstance(value, (list, tuple, slice)) and not hasattr(value, "_fields"):
            tag, items = (_SLICE, (value.start, value.stop, value.step)) if isinstance(value, slice) else (_LIST, value)
            words += tag, len(items)
            for item in items:
                self.write(item, words)
        elif isinstance(value, str) and value.isascii() and value.isprintable():
            words += _TEXT, len(value), *value.encode()
        elif isinstance(value, fx.Node):
            words += _NODE, self._place_of(value, value)
        elif isinstance(value, float):
            words += _REAL, *struct.unpack("q", struct.pack("d", value))
        elif not isinstance(value, torch.SymInt):
            words += _THING, self._place_of(id(value), value)
        elif value.node.expr.is_number:
            self.write(expression_of(value), words)
        else:
            words += _SYMBOL, *(self._place_of(("size", each * value.node.expr)) for each in (1, 2))

    def objects_in(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self.objects_in, value))
        return self._objects[value["at"]] if isinstance(value, dict) else value


def _name(node: fx.Node) -> str:
    if not node.op.startswith("call"):
        return node.op
    if node.target in (enter_autocast, exit_autocast):
        return "enter_autocast" if node.target is enter_autocast else "exit_autocast"
    is_ours = str(getattr(node.target, "__module__", "")).startswith("epifuse.")
    name = name_of(node) or getattr(node.target, "__name__", "") * is_ours
    return name if name.isascii() and name not in ("placeholder", "get_attr", "output") else ""


def _description(node: fx.Node) -> tuple[Any, ...]:
    """As `Graph::describe` reads it."""
    given, value, x = read(node, str(name_of(node))), value_of(node), example_of(node)
    first = value[0] if isinstance(value, tuple) and value else value
    dtype = str(first.dtype).removeprefix("torch.") if isinstance(first, Tensor) else ""
    is_leaf = x is not None and not is_view(x) and x.is_leaf  # a view may refuse to say
    counts = x is not None and (elements_of(node), elements_of(node) * x.element_size(), memory_of(x) or 0, is_leaf)
    return (
        _name(node),
        node.args,
        ([*node.kwargs], [*node.kwargs.values()]),
        None if given is None else ([*given], [*given.values()]),
        node.all_input_nodes,
        None if x is None or not counts else (dtype, str(x.device), x.shape, *counts),
        dtype,
        value if isinstance(value, (int, torch.SymInt)) else None,
        needs_gradient(node),
        is_barrier(node),
        bool(node.meta.get(SHARES_TENSORS)),
    )


def _redirect(users: Sequence[fx.Node], old: fx.Node, new: fx.Node) -> None:
    for user in users:
        user.replace_input_with(old, new)


_ANSWERS: Answers = {
    "describe": lambda *nodes: [*map(_description, nodes)],
    "move": lambda node, before: before.prepend(node),
    "set_argument": fx.Node.update_arg,
    "redirect": _redirect,
    "erase": lambda node: node.graph.erase_node(node),
    "memories": lambda *nodes: [*memories_in(nodes)],
    "edited": edited_by,
    "saved_in_eager": lambda node: [*map(memory_of, saved_in_eager(node))],
    "takes_models": lambda node: name_of(node) in TAKE_MODELS,
}


def run_pass(name: str, graph: fx.Graph, *options: Any, answers: Answers, functions: Sequence[Any] = ()) -> Any:
    """`answers` are to the pass's own questions, and `functions` those that it may insert calls of."""
    table, outcome = _Table(), dict[str, Any]()
    known = {each.__name__: each for each in (operator.getitem, torch.clone, *functions)}

    def insert_call(before: fx.Node, function: str, arguments: Sequence[Any], like: Any) -> fx.Node:
        if like is None:
            return insert(before, known[function], *arguments)
        is_one = isinstance(like, fx.Node)
        example = value_of(like) if is_one else tuple(map(value_of, like))
        node = insert(before, known[function], *arguments, example=example)
        node.meta = {**(like if is_one else like[0]).meta, **node.meta}
        return node

    own: Answers = {"nodes": lambda: [*graph.nodes], "task": lambda: (name, options), "insert": insert_call}
    every = {**_ANSWERS, **own, **answers, "finish": lambda result: outcome.update(result=result)}

    def answer(text: bytes) -> int | None:
        try:
            question, *arguments = table.objects_in(json.loads(text))
            words: list[int] = []
            table.write(every[question](*arguments), words)
            outcome["words"] = array.array("q", words)
            return outcome["words"].buffer_info()[0]
        except BaseException as error:  # which cannot pass through C++
            outcome["error"] = error
            return None

    problem = _native.ask("run_pass", _Python(answer))
    if problem:
        raise outcome.pop("error", None) or RuntimeError(problem)
    return outcome["result"]
