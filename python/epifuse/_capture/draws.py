"""Lets a capture pass `if random.random() < 0.001`, with which speech models log now and then.

The graph takes the likely branch. Each call makes the draws first, and they are put back if one goes the other way.
"""

import random
from collections.abc import Sequence
from typing import Any

LIKELY = 0.5
_RARE = 0.02


def rare_limit(translator: Any, function: Any) -> float | None:
    """The constant with which the call in hand is compared, if that is a draw and will seldom pass it."""
    if getattr(function, "value", None) is not random.random:
        return None
    constant, use = translator.instructions[translator.instruction_pointer :][:2]
    is_compared = (constant.opname, use.opname) == ("LOAD_CONST", "COMPARE_OP") and type(constant.argval) is float
    return constant.argval if is_compared and min(constant.argval, 1 - constant.argval) <= _RARE else None


def draws_as_likely(limits: Sequence[float]) -> bool:
    return all((random.random() - limit) * (LIKELY - limit) > 0 for limit in limits)
