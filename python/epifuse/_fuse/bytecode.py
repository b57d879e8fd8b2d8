"""Finds, by reading it, what a function does that running it on stand-ins cannot show."""

import contextlib
import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

# These pass stand-ins on without telling them from the real objects.
_TRUSTED = {"torch", "epifuse", *sys.stdlib_module_names}
_ENDS_OF_BLOCKS = ("JUMP", "RETURN", "RAISE", "FOR_ITER", "YIELD")
_INSPECTS = "its forward asks for an object's exact type or identity"


def blind_spot(function: Any, kind: type) -> str | None:
    """Why a recording could not be trusted, for `function` or any that it may call on a module of this kind."""
    pending, seen = [function], set()
    while pending:
        each = _function_in(pending.pop())
        if each is None or each in seen:
            continue
        seen.add(each)
        holders = _captured(each)
        if _is_trusted(each.__globals__.get("__name__", "")):  # but it may be a decorator round one that is not
            pending += holders
            continue
        codes = list(_with_nested(each.__code__))
        reason = next(filter(None, map(_read, codes)), None)
        if reason:
            return reason
        names = {name for code in codes for name in code.co_names}
        holders += [each.__globals__.get(name) for name in names]
        pending += [*holders, *(member for holder in (kind, *holders) for member in _members(holder, names))]
    return None


def _is_trusted(module: str) -> bool:
    return module.partition(".")[0] in _TRUSTED


def _function_in(value: Any) -> types.FunctionType | None:
    for wrapper, inner in ((functools.partial, "func"), (property, "fget"), ((staticmethod, classmethod), "__func__")):
        if isinstance(value, wrapper):
            return _function_in(getattr(value, inner))
    return value if isinstance(value, types.FunctionType) else None


def _captured(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            values.append(cell.cell_contents)
    return values


def _members(holder: Any, names: set[str]) -> list[Any]:
    """What a Python module or a class has under these names."""
    spaces = holder.__mro__ if inspect.isclass(holder) else [holder] if inspect.ismodule(holder) else []
    return [vars(space).get(name) for space in spaces for name in names]


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


@functools.cache
def _read(code: types.CodeType) -> str | None:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
            return "it sets a global or an outer variable"
        compares = step.opname == "IS_OP" and steps[place - 1].opname != "LOAD_CONST"
        if compares or (step.opname == "LOAD_GLOBAL" and step.argval in ("type", "id")):
            end = next((each.opname for each in steps[place:] if any(n in each.opname for n in _ENDS_OF_BLOCKS)), "")
            if not end.startswith("RAISE"):  # where it only words an error
                return _INSPECTS
    return None
