"""Keeps a capture from disturbing the rest of the process. Whatever is changed here, other threads do not notice."""

import contextlib
import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from epifuse._torch import validates_distributions


class _OnThisThread:
    """Passes for the pattern of a filter of warnings."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, *_: Any) -> bool:
        return threading.get_ident() == self._thread

    def replacing(self, owner: Any, name: str, own: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
        usual = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args, **kwargs: (own if self.match() else usual)(*args, **kwargs))


def _nothing(*_: Any) -> None:
    pass


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    here, usual_filter = _OnThisThread(), logging.Logger.filter
    ignored: Any = ("ignore", here, Warning, None, 0)
    filters: Any = warnings.filters

    def filter_record(logger: logging.Logger, record: logging.LogRecord) -> Any:
        return not record.name.startswith("torch") and usual_filter(logger, record)

    with contextlib.ExitStack() as stack:
        stack.enter_context(here.replacing(logging.Logger, "filter", filter_record))
        # Dynamo would rewind the generators, and so other threads would draw their numbers again. A trace draws none.
        for owner, name in (random, "setstate"), (torch.random, "set_rng_state"), (torch.cuda, "get_rng_state"):
            stack.enter_context(here.replacing(owner, name, _nothing))
        stack.callback(torch.distributions.Distribution.set_default_validate_args, validates_distributions())
        filters.insert(0, ignored)
        stack.callback(lambda: ignored in filters and filters.remove(ignored))
        yield
