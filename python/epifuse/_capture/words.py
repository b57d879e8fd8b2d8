"""Notices changes to Python's objects from a few words of their memory, with no look at their contents."""

import collections
import ctypes
import functools
import types
import weakref
from collections.abc import Iterable
from typing import Any

from epifuse import _native

Word = ctypes.c_size_t | ctypes.c_uint64 | ctypes.c_uint  # each lies in the object that it tells of

_POINTER = ctypes.sizeof(ctypes.c_size_t)
_TAG_OFFSET = object.__basicsize__ + 46 * _POINTER
_dict_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))


class Words:
    """They are read in order, up to the first that has changed. So each must show that the next is still there.

    The death of any of `living` counts as a change, since another object may take its address.
    """

    def __init__(self, words: Iterable[Word], living: Iterable[object] = ()) -> None:
        has_death = ctypes.c_uint()
        watches = [weakref.ref(each, lambda _: setattr(has_death, "value", 1)) for each in living]
        distinct = {ctypes.addressof(each): each for each in (has_death, *words)}
        self.values = {address: each.value for address, each in distinct.items()}
        triples = [
            number for address, each in distinct.items() for number in (address, ctypes.sizeof(each), each.value)
        ]
        table: Any = (ctypes.c_uint64 * len(triples))(*triples)
        table.needs = has_death, watches
        self.are_unchanged = functools.partial(_native.words_match, table, len(self.values))


def class_of(value: object) -> Word:
    return ctypes.c_size_t.from_address(id(value) + object.__basicsize__ - _POINTER)


def items_of(value: tuple[Any, ...]) -> list[Word]:
    """Its length, and then where each lies."""
    places = (object.__basicsize__, *(tuple.__basicsize__ + _POINTER * place for place in range(len(value))))
    return [ctypes.c_size_t.from_address(id(value) + each) for each in places]


def version_of_dict(value: dict[Any, Any]) -> Word:
    """Up to Python 3.12, any change gives a dict a number that none has had."""
    return ctypes.c_uint64.from_address(id(value) + object.__basicsize__ + _POINTER)


def dict_of(value: object) -> Word:
    return ctypes.c_size_t.from_address(_dict_slot(value))


def is_immutable(kind: type) -> bool:
    return bool(kind.__flags__ & 1 << 8)


def tag_of(kind: type) -> Word:
    """CPython takes it away when the class or one of its bases changes. 0 is no tag."""
    hasattr(kind, "any_name")  # a lookup is what gives it one
    return ctypes.c_uint.from_address(id(kind) + _TAG_OFFSET)


@functools.cache
def classes_have_tags() -> bool:
    kind: Any = type("Probe", (), {})
    before = tag_of(kind).value
    kind.changed = True
    return before not in (0, tag_of(kind).value)


@functools.cache
def _field_offsets() -> dict[str, int]:
    cell = types.CellType(object())

    def function(first: int = 0, *, second: int = 0) -> object:
        return cell

    fields = {"cell_contents": cell, **dict.fromkeys(["__code__", "__defaults__", "__kwdefaults__"], function)}
    return {
        name: offset
        for name, owner in fields.items()
        for offset in range(0, type(owner).__basicsize__, _POINTER)
        if ctypes.c_size_t.from_address(id(owner) + offset).value == id(getattr(owner, name))
    }


def field_of(value: types.FunctionType | types.CellType, name: str) -> Word | None:
    offset = _field_offsets().get(name)
    return None if offset is None else ctypes.c_size_t.from_address(id(value) + offset)


def _assign(owner: Any, _: object) -> None:
    owner.entry = object()


@functools.cache
def dicts_have_versions() -> bool:
    """Each change is made often enough for the interpreter to take its shortcuts."""
    owner, ordered = type("Probe", (), {})(), collections.OrderedDict[int, None]()
    names: dict[str, Any] = {}
    exec("def assign(*_):\n global entry\n entry = object()", names)
    changes = [
        (vars(owner), _assign),
        (vars(owner), lambda owner, turn: object.__setattr__(owner, "entry", object())),
        (vars(owner), lambda owner, turn: setattr(owner, "other", 0) if turn % 2 else delattr(owner, "other")),
        (vars(owner), lambda owner, turn: owner.__dict__.update(entry=object())),
        (ordered, lambda _, turn: ordered.setdefault(0) if turn % 2 else ordered.clear()),
        (names, names["assign"]),
    ]
    for changed, change in changes:
        for turn in range(1, 101):
            before = Words([version_of_dict(changed)])
            change(owner, turn)
            if before.are_unchanged():
                return False
    slot = dict_of(owner)
    return slot.value == id(vars(owner)) and ctypes.addressof(dict_of(owner)) == ctypes.addressof(slot)
