"""Notices a change to any class that a trace has read. Dynamo takes much of a class to be constant."""

import ctypes
import functools
import operator
from collections.abc import Collection, Iterable
from typing import Any

from epifuse._capture.words import Words

# CPython gives each class a tag, and takes it away when that class or one of its bases changes.
_TAG_OFFSET = object.__basicsize__ + 46 * ctypes.sizeof(ctypes.c_void_p)
_IS_IMMUTABLE = 1 << 8


def _tag_of(kind: type) -> ctypes.c_uint:
    hasattr(kind, "any_name")  # a lookup is what gives it one
    return ctypes.c_uint.from_address(id(kind) + _TAG_OFFSET)


@functools.cache
def _has_tags() -> bool:
    kind: Any = type("Probe", (), {})
    before = _tag_of(kind).value
    kind.changed = True
    return before not in (0, _tag_of(kind).value)


class Classes:
    """Watches their methods and properties, and those of their other attributes that have one of these names."""

    def __init__(self, kinds: Iterable[type], names: Collection[str]) -> None:
        self._kinds, self._names = [kind for kind in kinds if not kind.__flags__ & _IS_IMMUTABLE], names
        self._tags, self._members = self._tags_now(), self._members_now()

    def _tags_now(self) -> Words | None:
        tags = [_tag_of(kind) for kind in self._kinds if _has_tags()]
        words = Words(map(ctypes.addressof, tags), ctypes.c_uint)
        return words if tags and all(each.value for each in tags) and words.are_unchanged() else None

    def _members_now(self) -> list[Any]:
        members: list[Any] = []
        for base in dict.fromkeys(base for kind in self._kinds for base in kind.__mro__):
            members.append(base)
            for name, member in () if base.__flags__ & _IS_IMMUTABLE else list(vars(base).items()):
                if name in self._names or callable(member) or hasattr(type(member), "__get__"):
                    members += name, member
        return members

    def are_unchanged(self) -> bool:
        if self._tags and self._tags.are_unchanged():
            return True
        tags, members = self._tags_now(), self._members_now()
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            return False
        self._tags = tags
        return True
