"""Looks at Dynamo's variables without using them, since a use would add a guard."""

import ast
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import fx

from epifuse._torch import TensorVariable, Variable, guard_helpers

NOTHING: Any = object()


def value_in(variable: Any) -> Any:
    """The real object, function or class that it stands for, or NOTHING."""
    if not isinstance(variable, Variable):
        return NOTHING
    if not variable.is_realized():
        return variable.peek_value()
    state = vars(variable.unwrap())
    return next((state[name] for name in ("value", "fn", "wrapper_obj") if name in state), NOTHING)


def tensor_node_in(variable: Any) -> fx.Node | None:
    is_tensor = (
        isinstance(variable, Variable) and variable.is_realized() and isinstance(variable.unwrap(), TensorVariable)
    )
    return variable.unwrap().proxy.node if is_tensor else None


def is_given(variable: Any) -> bool:
    """Whether it was there before the call. Dynamo gives an object that the trace made a source too, at the end."""
    return variable.source is not None and "TempLocalSource" not in repr(variable.source)


def is_argument(source: Any) -> bool:
    """Whether it is reached from the call's arguments."""
    return "local_name='args'" in repr(source) or "local_name='kwargs'" in repr(source)


def expression_for(source: Any) -> str:
    """Python that fetches it, given a call's scope as L."""
    return source.name() if callable(source.name) else source.name


def function_of_scope(
    expression: str, globals_: dict[str, Any], names: Mapping[str, Any] | None = None
) -> Callable[[Any], Any]:
    return eval(_compiled(f"lambda L: {expression}"), {**guard_helpers(), "G": globals_, **(names or {})})


def reader_of(placeholders: Iterable[fx.Node], globals_: dict[str, Any]) -> Callable[[Any], list[Any]]:
    """From a call's scope, what Dynamo's code would hand the graph for these."""
    return function_of_scope(
        list_of(*(expression_for(each.meta["grapharg"].source) for each in placeholders)), globals_
    )


class _Shared(ast.NodeTransformer):
    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if (text := ast.unparse(node)) in self._names:
            return ast.Name(self._names[text])
        name = self._names[text] = f"_{len(self._names)}"
        self.generic_visit(node)
        return ast.NamedExpr(ast.Name(name), node)


@functools.lru_cache(256)
def list_of(*expressions: str) -> str:
    """It walks each path through the modules once, however many weights lie at its end."""
    return ast.unparse(_Shared().visit(ast.parse(f"[{', '.join(expressions)}]", mode="eval")))


@functools.lru_cache(4096)
def _compiled(text: str) -> Any:
    return compile(text, "<epifuse guard>", "eval")


def fetch_now(expression: str, output: Any) -> Any:
    try:
        return function_of_scope(expression, output.global_scope)(output.local_scope)
    except Exception:  # it names one of Dynamo's own
        return NOTHING
