"""A checkpoint matches saved tensors by their order alone, so a recompute must take the path that its forward took."""

import collections
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from epifuse._torch import CheckpointFrame

Choice = TypeVar("Choice")


def _frame_of(pack: Any) -> tuple[Any, bool]:
    """The checkpoint whose hook this is, and whether it is recomputing."""
    for cell in getattr(inspect.unwrap(pack), "__closure__", None) or ():
        held = cell.cell_contents
        is_weak = isinstance(held, weakref.ref)
        if isinstance(held() if is_weak else held, CheckpointFrame):
            return held() if is_weak else held, is_weak
    return None, False


def chosen_once(pack: Any, site: object, choose: Callable[[], Choice], otherwise: Choice) -> Choice:
    """`choose()`, or in a recompute what that gave. `otherwise` is for a call that the forward did not make."""
    frame, recomputes = _frame_of(pack)
    if frame is None:
        return choose()
    choices = vars(frame).setdefault("epifuse_choices", collections.defaultdict(list))[site]
    if not recomputes:
        choices.append(choose())
        return choices[-1]
    # Each recompute has a hook of its own.
    left: Iterator[Choice] = vars(pack).setdefault("epifuse_left", {}).setdefault(site, iter(choices))
    return next(left, otherwise)
