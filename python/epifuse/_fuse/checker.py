"""Checks captures' guards for one block, by a shortcut while what they look at stays as it is."""

import collections
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture
    from epifuse._capture.unchanged import Shortcut

_MOST_CAPTURES = 64


class Checker:
    def __init__(self) -> None:
        self._shortcuts: dict[Capture, Shortcut | None] = {}
        self._untaken: Shortcut | None = None  # the latest, until it has once been found open
        self._long_ways: collections.Counter[Capture] = collections.Counter()

    def holds(self, capture: "Capture", scope: dict[str, Any], passed: set[Hashable] | None = None) -> bool:
        """For arguments that have passed before, `passed` gathers what other blocks need not check again just now."""
        shortcut = self._shortcuts.get(capture)
        if shortcut is None or not _is_open(shortcut, scope):
            return capture.holds(scope) and self._note_long_way(capture, scope, shortcut)
        self._untaken = None
        if passed is not None:
            if shortcut.subject in passed:
                return True
            passed.add(shortcut.subject)
        return capture.holds(scope, shortcut.rest)

    def _note_long_way(self, capture: "Capture", scope: dict[str, Any], closed: "Shortcut | None") -> bool:
        if len(self._long_ways) > _MOST_CAPTURES:
            self._shortcuts, self._long_ways = {}, collections.Counter()
        self._long_ways[capture] += 1
        failed, self._untaken = closed if closed is self._untaken else None, None
        # Ever more seldom, for a block that is changed again and again.
        if failed or ((count := self._long_ways[capture]) > 1 and count.bit_count() == 1):
            shortcut = capture.shortcuts.from_now(scope, failed)
            is_sound = shortcut is not None and capture.holds(scope) and _is_open(shortcut, scope)
            self._shortcuts[capture] = shortcut if is_sound else None
            self._untaken = None if failed else shortcut
        return True


def _is_open(shortcut: "Shortcut", scope: dict[str, Any]) -> bool:
    try:
        return shortcut.is_open(scope)
    except (AttributeError, LookupError, TypeError):  # the call has other arguments
        return False
