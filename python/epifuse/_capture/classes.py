"""Notices a change to any class that a trace has read. Dynamo takes much of a class to be constant."""

import operator
from collections.abc import Collection, Iterable
from typing import Any

from epifuse._capture.words import Words, classes_have_tags, is_immutable, tag_of


class Classes:
    """Watches their methods and properties, and those of their other attributes that have one of these names."""

    def __init__(self, kinds: Iterable[type], names: Collection[str]) -> None:
        self._kinds, self._names = [kind for kind in kinds if not is_immutable(kind)], names
        self._tags, self._members = self._tags_now(), self._members_now()

    def _tags_now(self) -> Words | None:
        tags = [tag_of(kind) for kind in self._kinds if classes_have_tags()]
        words = Words(tags)
        return words if tags and all(each.value for each in tags) and words.are_unchanged() else None

    def _members_now(self) -> list[Any]:
        members: list[Any] = []
        for base in dict.fromkeys(base for kind in self._kinds for base in kind.__mro__):
            members.append(base)
            for name, member in () if is_immutable(base) else list(vars(base).items()):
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
