"""Keeps a capture from disturbing the rest of the process. Whatever is changed here, other threads do not notice."""

import contextlib
import gc
import logging
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from epifuse._torch import FOR_DYNAMOS_LOGS, validates_distributions


class _OnThisThread:
    """Passes for the pattern of a filter of warnings."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, *_: Any) -> bool:
        return threading.get_ident() == self._thread

    def replacing(self, owner: Any, name: str, own: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
        usual = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args, **kwargs: (own if self.match() else usual)(*args, **kwargs))


def works_alone() -> bool:
    """Whether this is the main thread, and any other is a daemon, such as a progress bar's."""
    main = threading.main_thread()
    return threading.get_ident() == main.ident and all(each.daemon or each is main for each in threading.enumerate())


def _giving(answer: Any) -> Callable[..., Any]:
    return lambda *_: answer


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    here, usual_filter = _OnThisThread(), logging.Logger.filter
    ignored: Any = ("ignore", here, Warning, None, 0)
    filters: Any = warnings.filters

    def filter_record(logger: logging.Logger, record: logging.LogRecord) -> Any:
        # Until its own handler has had a record, and found nowhere to write it, Dynamo describes every tensor.
        for handler in list(logger.handlers) if record.name == "torch.__trace" else ():
            if type(handler).__module__.startswith("torch."):
                handler.handle(record)
        return not record.name.startswith("torch") and usual_filter(logger, record)

    with contextlib.ExitStack() as stack:
        stack.enter_context(here.replacing(logging.Logger, "filter", filter_record))
        # Dynamo would rewind the generators, and so other threads would draw their numbers again. A trace draws none.
        for owner, name in (random, "setstate"), (torch.random, "set_rng_state"), (torch.cuda, "get_rng_state"):
            stack.enter_context(here.replacing(owner, name, _giving(None)))
        for path, name, answer in FOR_DYNAMOS_LOGS:
            if hasattr(sys.modules.get(path), name):
                stack.enter_context(here.replacing(sys.modules[path], name, _giving(answer)))
        if gc.isenabled() and works_alone():  # a trace would set off full collections, for a tenth of its time
            stack.callback(gc.enable)
            gc.disable()
        stack.callback(torch.distributions.Distribution.set_default_validate_args, validates_distributions())
        filters.insert(0, ignored)
        stack.callback(lambda: ignored in filters and filters.remove(ignored))
        yield
