"""Opens a model's own `autograd.Function` where it is an activation or a gate whose backward is its derivative."""

import dis
import functools
import inspect
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from epifuse._patterns.activations import operators_of_patterns
from epifuse._patterns.editing import replace
from epifuse._patterns.matching import ends_in_epilogue
from epifuse._patterns.spelling import applies_function, example_of, function_of, name_of, surely_equal
from epifuse._torch import outside_fake_mode

# With no clamp, comparison or sum, two formulas that agree on a wide sample agree everywhere.
_SMOOTH = {"square", "neg", "reciprocal", "exp", "sqrt", "rsqrt", "log", "log1p"}


def _class_of(node: fx.Node) -> Any:
    if not applies_function(node) or node.kwargs:
        return None
    return inspect.getclosurevars(node.target).nonlocals.get("fn_cls")  # type: ignore[arg-type]


def _reads_no_state(function: Callable[..., Any]) -> bool:
    """Nothing guards what it reads, so that must be PyTorch alone."""
    found = inspect.getclosurevars(function)
    return not found.nonlocals and all(
        any(each is known for known in (torch, F, math)) for each in found.globals.values()
    )


def _trace(kind: Any, constants: tuple[Any, ...]) -> fx.Graph | None:
    """The forward's graph, if both directions are smooth arithmetic. `constants` has `...` for each tensor."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    inputs = [
        fx.Proxy(graph.placeholder(f"x{place}"), tracer) if each is ... else each
        for place, each in enumerate(constants)
    ]
    grad = fx.Proxy(graph.placeholder("grad", default_value=None), tracer)
    context = types.SimpleNamespace(needs_input_grad=tuple(each is ... for each in constants))
    context.save_for_backward = lambda *saved: setattr(context, "saved_tensors", saved)
    if kind.setup_context is torch.autograd.Function.setup_context:
        result = kind.forward(context, *inputs)
    else:
        result = kind.forward(*inputs)
        kind.setup_context(context, inputs, result)
    kind.backward(context, grad)
    if not all(node.op == "placeholder" or name_of(node) in operators_of_patterns() | _SMOOTH for node in graph.nodes):
        return None
    graph.output(result.node)
    graph.eliminate_dead_code()
    return graph


def _is_derivative(kind: Any, constants: tuple[Any, ...], graph: fx.Graph) -> bool:
    generator = torch.Generator().manual_seed(0)

    def sample() -> torch.Tensor:
        normal, decades = torch.randn(2, 4096, generator=generator, dtype=torch.float64, device="cpu")
        return normal * 10**decades

    tensors = [sample().requires_grad_() for each in constants if each is ...]
    left, grad = iter(tensors), sample()
    theirs = kind.apply(*(next(left) if each is ... else each for each in constants))
    pairs = zip(*(torch.autograd.grad(y, tensors, grad) for y in (theirs, function_of(graph)(*tensors))), strict=True)
    return all(torch.allclose(a / grad, b / grad, rtol=1e-6, atol=1e-9) for a, b in pairs)


@functools.lru_cache(256)
def _formula(kind: Any, constants: tuple[Any, ...]) -> fx.Graph | None:
    with outside_fake_mode(), torch.enable_grad():
        try:
            is_closed = all(map(_reads_no_state, (kind.forward, kind.backward, kind.setup_context)))
            graph = _trace(kind, constants) if is_closed else None
            return graph if graph and ends_in_epilogue(graph) and _is_derivative(kind, constants, graph) else None
        except Exception:  # it does more than arithmetic
            return None


def function_classes(base: Any = torch.autograd.Function) -> Iterator[Any]:
    for kind in base.__subclasses__():
        yield kind
        yield from function_classes(kind)


def may_open(kind: Any) -> bool:
    """From its code alone: whether it names nothing but arithmetic and its context."""
    parts = [kind.forward, kind.backward]
    if not all(inspect.isfunction(each) and _reads_no_state(each) for each in parts):
        return False
    stored = {step.argval for step in dis.get_instructions(kind.forward) if step.opname == "STORE_ATTR"}
    known = {"torch", "F", "math", "save_for_backward", "saved_tensors", "needs_input_grad", *stored, *_SMOOTH}
    return all(known.issuperset(set(each.__code__.co_names) - operators_of_patterns()) for each in parts)


def open_functions(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        kind, result = _class_of(node), example_of(node)
        tensors = [each for each in node.args if isinstance(each, fx.Node)]
        if (
            kind is None
            or result is None
            or not all(isinstance(each, (fx.Node, int, float, str)) for each in node.args)
        ):
            continue
        examples = list(map(example_of, tensors))
        if not all(x is not None and x.dtype == result.dtype and surely_equal(x.shape, result.shape) for x in examples):
            continue
        formula = _formula(kind, tuple(... if isinstance(each, fx.Node) else each for each in node.args))
        if formula is None:
            continue
        copies = dict(zip(formula.find_nodes(op="placeholder"), [*tensors, node], strict=True))
        with graph.inserting_before(node):
            opened: Any = graph.graph_copy(formula, copies)
        for original, copy in copies.items():
            if original.op != "placeholder":
                copy.meta["example_value"] = result
        replace(node, opened)
