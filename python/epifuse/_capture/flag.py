"""Lets traced code tell our capture from the user's own `torch.compile`."""

import threading

from epifuse._ops.routing import constant_while_tracing

capture = threading.local()


class Uncapturable(Exception):
    """Its text says why."""


@constant_while_tracing
def is_capturing() -> bool:
    return getattr(capture, "is_open", False)
