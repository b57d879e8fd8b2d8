"""Which of a model's own `autograd.Function`s a graph may call as they are."""

import dis
import functools
import inspect
import itertools
import random
import types
from collections.abc import MutableMapping, MutableSequence, MutableSet
from typing import Any

import torch
from torch import nn

_EDITS = {"append", "extend", "insert", "update", "setdefault", "pop", "remove", "clear", "setattr"}
_CODE = (types.ModuleType, types.FunctionType, type)


def _is_state(value: Any) -> bool:
    is_object = hasattr(value, "__dict__") and not isinstance(value, _CODE) and not callable(value)
    return is_object or value is random or isinstance(value, (MutableMapping, MutableSequence, MutableSet, nn.Module))


def _may_edit_objects(given: Any, seen: set[Any]) -> bool:
    """From its code, and that of the functions that it names."""
    function = inspect.unwrap(given) if inspect.isfunction(given) else None
    if not inspect.isfunction(function) or function in seen or (function.__module__ or "").startswith("torch."):
        return False
    seen.add(function)
    code = function.__code__
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_ATTR" and "LOAD_FAST" not in before.opname):
            return True
        if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
            return True
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    named = [*cells, *(function.__globals__[name] for name in code.co_names if name in function.__globals__)]
    if not _EDITS.isdisjoint(code.co_names) or any(map(_is_state, named)):
        return True
    return any(_may_edit_objects(each, seen) for each in named)


@functools.lru_cache(1024)
def _can_be_tried(*parts: Any) -> bool:
    return not any(_may_edit_objects(each, set()) for each in parts)


def may_stay_whole(kind: Any) -> bool:
    """One that may need its backward stays the model's own, so that the state it reads then is that of then.

    Dynamo runs its forward once on examples, which must leave no trace.
    """
    may_train = torch.is_grad_enabled() or "enable_grad" in getattr(
        getattr(kind.forward, "__code__", None), "co_names", ()
    )
    return may_train and _can_be_tried(kind.forward, kind.setup_context)
