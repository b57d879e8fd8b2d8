"""Checks captures' guards for one block, by a shortcut while its modules stay as they are."""

import collections
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture
    from epifuse._capture.unchanged import Shortcut

_MOST_CAPTURES = 64


class Checker:
    def __init__(self) -> None:
        self._shortcuts: dict[Capture, Shortcut | None] = {}
        self._long_ways: collections.Counter[Capture] = collections.Counter()

    def holds(self, capture: "Capture", scope: dict[str, Any]) -> bool:
        shortcut = self._shortcuts.get(capture)
        if shortcut is not None and _is_open(shortcut, scope):
            return capture.holds(scope, shortcut.rest)
        if not capture.holds(scope):
            return False
        if len(self._long_ways) > _MOST_CAPTURES:
            self._shortcuts, self._long_ways = {}, collections.Counter()
        self._long_ways[capture] += 1
        # Ever more seldom, for a block that changes itself at each call.
        if (count := self._long_ways[capture]) > 1 and count.bit_count() == 1:
            shortcut = capture.shortcuts.from_now(scope["module"])
            is_sound = shortcut is not None and capture.holds(scope) and _is_open(shortcut, scope)
            self._shortcuts[capture] = shortcut if is_sound else None
        return True


def _is_open(shortcut: "Shortcut", scope: dict[str, Any]) -> bool:
    try:
        return shortcut.is_open(scope)
    except (AttributeError, LookupError, TypeError):  # the call has other arguments
        return False
