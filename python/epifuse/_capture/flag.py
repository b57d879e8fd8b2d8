"""Lets traced code tell our capture from the user's own `torch.compile`."""

import threading

from epifuse._ops.routing import constant_while_tracing

OUR_FAULT = "epifuse failed"  # the start of a reason that is no doing of the model's
capture = threading.local()


class Uncapturable(Exception):
    """Its text says why."""


class NeedsFixedSizes(Uncapturable):
    """It may still be captured for each size by itself."""


class OnlyAGlance(Uncapturable):
    """A link's trace went only as far as its first cache, so that the next one will know which lengths change."""


@constant_while_tracing
def is_capturing() -> bool:
    return getattr(capture, "is_open", False)
