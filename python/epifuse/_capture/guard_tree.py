"""Dynamo's tree of guards, as plain data."""

import ast
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

_KEYED = ("DictGetItem", "TupleGetItem", "GetItem")


class Guard(NamedTuple):
    manager: Any
    tests: set[str]
    pairs: set[str]  # the texts of its tests that it is the same object as another
    children: list[tuple[str, Any, "Guard"]]  # how each is reached, and by what name, key or place


def _step_of(accessor: Any) -> tuple[str, Any]:
    kind, _, argument = accessor.repr().removesuffix(")").partition("(")
    how = kind.removesuffix("GuardAccessor")
    try:
        return how, ast.literal_eval(argument) if how in _KEYED else argument
    except (SyntaxError, ValueError):
        return how, None


def tree_of(manager: Any) -> Guard:
    texts = [(type(each).__name__, str(each.verbose_code_parts())) for each in manager.get_leaf_guards()]
    steps = zip(manager.get_accessors(), manager.get_child_managers(), strict=True)
    children = [(*_step_of(accessor), tree_of(child)) for accessor, child in steps]
    for place, pair in getattr(manager, "get_key_value_managers", dict)().items():
        children += [(how, place, tree_of(each)) for how, each in zip(("key", "value"), pair, strict=True) if each]
    return Guard(
        manager,
        {test for test, text in texts if "'_dynamo_dynamic_indices')" not in text},
        {text for test, text in texts if test == "OBJECT_ALIASING"},
        children,
    )


def all_in(guard: Guard, without: Container[int] = ()) -> Iterator[Guard]:
    """`without` has the ids of managers, which the tree keeps alive."""
    if id(guard.manager) not in without:
        yield guard
        for *_, child in guard.children:
            yield from all_in(child, without)
