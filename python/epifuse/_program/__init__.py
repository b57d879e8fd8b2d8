"""Translates a graph into programs, which C++ plans, generates kernels for, and runs."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, fx

from epifuse._ops import routing
from epifuse._patterns.matching import Backend
from epifuse._patterns.spelling import changes_metadata
from epifuse._patterns.symbols import Symbols, tensors_in, value_of
from epifuse._program import inference, nvrtc, training
from epifuse._program.prepare import prepare
from epifuse._program.prepare.casts import restore_mode
from epifuse._program.runner import Program
from epifuse._program.span import MakeReplayer
from epifuse._torch import tree_leaves


class _Evaluator:
    is_on = False


@contextlib.contextmanager
def evaluating_on_the_cpu() -> Iterator[None]:
    """For tests: CPU graphs become programs too, as do chains too small to gain. An interpreter runs them there."""
    before, _Evaluator.is_on = _Evaluator.is_on, True
    try:
        yield
    finally:
        _Evaluator.is_on = before


def evaluates_on_the_cpu() -> bool:
    return _Evaluator.is_on


def generates_on(device: torch.device) -> bool:
    if device.type == "cuda":
        return routing.has_kernels(device.index) and nvrtc.is_loaded()
    return device.type == "cpu" and _Evaluator.is_on


def _device_of(graph: fx.Graph) -> torch.device:
    return max(
        (each.device for each in tensors_in(graph)), key=lambda each: each.type != "cpu", default=torch.device("cpu")
    )


def backend_of(graph: fx.Graph) -> Backend:
    """What the generator will make of this graph."""
    is_plain = not changes_metadata(graph) and all(type(each) in routing.PLAIN_TYPES for each in tensors_in(graph))
    if routing.wants_definitions() or not (is_plain and generates_on(_device_of(graph)) and Symbols(graph).cover()):
        return Backend.NONE
    made = tree_leaves([value_of(node) for node in graph.nodes if node.op != "placeholder"])
    has_history = any(isinstance(each, Tensor) and each.grad_fn is not None for each in made)
    if not has_history:
        return Backend.INFERENCE
    return Backend.NONE if routing.is_pipelined() else Backend.TRAINING


def make_programs(graph: fx.Graph, trains: bool, make_replayer: MakeReplayer | None) -> Sequence[Program]:
    """Puts calls of programs in place of the nodes that gain by it."""
    symbols, device = Symbols(graph), _device_of(graph)
    symbols.untie()
    prepare(graph, symbols, trains)
    programs: Sequence[Program] = (
        training.make_programs(graph, symbols, device, _Evaluator.is_on, make_replayer)
        if trains
        else inference.make_programs(graph, symbols, device)
    )
    for node in graph.nodes:
        restore_mode(node)
    return programs
