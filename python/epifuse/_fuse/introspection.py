"""Finds the modules whose change of class the model's own code would see. Those keep the class that they have."""

import dis
import functools
import inspect
import types
from collections.abc import Iterator

from torch import nn

from epifuse._capture.wrappers import original_class

_ITS_NAME = ("__name__", "__qualname__")
_PRINTING = ("FORMAT_", "CONVERT_VALUE")
_CALLING = ("PRECALL", "CALL", "CALL_FUNCTION")


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _with_inner_code(constant) if isinstance(constant, types.CodeType) else ()


def _code_behind_forward(kind: type[nn.Module]) -> list[types.CodeType]:
    """That of its forward, and of the methods that this names."""
    found: list[types.CodeType] = []
    names = ["forward"]
    for name in names:
        for base in kind.__mro__:
            member = vars(base).get(name)
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if inspect.isfunction(function) and not base.__module__.startswith("torch."):
                code = getattr(inspect.unwrap(function), "__code__", function.__code__)
                found += _with_inner_code(code)
                names += {each for part in _with_inner_code(code) for each in part.co_names}.difference(names)
    return found


def _whose_classes_are_read(code: types.CodeType) -> set[str]:
    """The variables x in `type(x)` and `x.__class__`, where more is wanted than the name."""
    if "type" not in code.co_names and "__class__" not in code.co_names:
        return set()
    steps = [step for step in dis.get_instructions(code) if step.opname not in (*_CALLING, "PUSH_NULL")]
    return {
        str((second if first.argval == "type" else first).argval)
        for first, second, third in zip(steps, steps[1:], steps[2:], strict=False)
        if third.argval not in _ITS_NAME
        and not third.opname.startswith(_PRINTING)
        and (
            (first.opname, first.argval) == ("LOAD_GLOBAL", "type")
            or (second.opname, second.argval) == ("LOAD_ATTR", "__class__")
        )
    }


@functools.lru_cache(1024)
def _names_told_apart_by(kind: type) -> frozenset[str]:
    """Any name in code that reads a class may be that of one which it is compared with."""
    names: set[str] = set()
    for code in _code_behind_forward(kind):
        if owners := _whose_classes_are_read(code):
            names.update(code.co_names, code.co_freevars, [kind.__name__] * ("self" in owners))
    return frozenset(names)


def classes_told_apart(model: nn.Module) -> set[type]:
    kinds: set[type] = set(map(original_class, model.modules()))
    names = frozenset().union(*map(_names_told_apart_by, kinds))
    return {kind for kind in kinds if kind.__name__ in names}
