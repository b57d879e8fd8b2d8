"""Notices changes to Python's objects from a few words of their memory, with no look at their contents."""

import collections
import ctypes
import functools
from collections.abc import Iterable
from typing import Any

from epifuse import _native

_WORD = ctypes.sizeof(ctypes.c_void_p)
_dict_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)


class Words:
    """They are read in order, up to the first that has changed. So each must show that the next is still there."""

    def __init__(self, addresses: Iterable[int], kind: Any = ctypes.c_uint64) -> None:
        size = ctypes.sizeof(kind)
        triples = [number for each in addresses for number in (each, size, kind.from_address(each).value)]
        table = (ctypes.c_uint64 * len(triples))(*triples)
        self.are_unchanged = functools.partial(_native.words_match, table, len(triples) // 3)


def class_of(value: object) -> int:
    return id(value) + object.__basicsize__ - _WORD


def version_of_dict(value: dict[Any, Any]) -> int:
    """Up to Python 3.12, any change gives a dict a number that none has had."""
    return id(value) + object.__basicsize__ + _WORD


def dict_of(value: object) -> int:
    return _dict_slot(("_PyObject_GetDictPtr", ctypes.pythonapi))(value)


def _assign(owner: Any, _: object) -> None:
    owner.entry = object()


@functools.cache
def dicts_have_versions() -> bool:
    """Each change is made often enough for the interpreter to take its shortcuts."""
    owner, ordered = type("Probe", (), {})(), collections.OrderedDict[int, None]()
    changes = [
        (vars(owner), _assign),
        (vars(owner), lambda owner, turn: object.__setattr__(owner, "entry", object())),
        (vars(owner), lambda owner, turn: setattr(owner, "other", 0) if turn % 2 else delattr(owner, "other")),
        (vars(owner), lambda owner, turn: owner.__dict__.update(entry=object())),
        (ordered, lambda _, turn: ordered.setdefault(0) if turn % 2 else ordered.clear()),
    ]
    for changed, change in changes:
        for turn in range(1, 101):
            before = Words([version_of_dict(changed)])
            change(owner, turn)
            if before.are_unchanged():
                return False
    slot = dict_of(owner)
    return ctypes.c_void_p.from_address(slot).value == id(vars(owner)) and dict_of(owner) == slot
