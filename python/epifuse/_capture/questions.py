"""Calls that Dynamo cannot trace, but that a guard can make in its stead."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from epifuse import _torch
from epifuse._capture.narrowing import OwnLayer
from epifuse._capture.reads import is_literal
from epifuse._capture.variables import value_in

_ASK_FOR_A_CAPTURE = [each.is_current_stream_capturing for each in (torch.cuda, torch.xpu) if hasattr(each, "graphs")]
_LOGS_ONCE = ("warning_once", "info_once")  # which transformers adds to every logger
Call = tuple[Any, list[Any], dict[str, Any]]


def _give(answer: Any) -> Any:
    return answer


def _fail() -> None:
    raise RuntimeError("there is no such device")


def _outcome_of(ask: Callable[[], bool]) -> bool | None:
    try:
        return ask()
    except RuntimeError:
        return None


def _message_logged_once(function: Any, args: Any, kwargs: Any) -> "functools.partial[Any] | None":
    """After its first time, such a call does nothing."""
    variable = function.realize()
    logger, name = value_in(getattr(variable, "obj", None)), getattr(variable, "name", None)
    if not (isinstance(logger, logging.Logger) and name in _LOGS_ONCE and hasattr(getattr(logger, name), "cache_info")):
        return None
    if kwargs or not all(each.is_python_constant() and is_literal(each.as_python_constant()) for each in args):
        return None
    return functools.partial(getattr(logger, name), *[each.as_python_constant() for each in args])


def answer(translator: Any, observer: Any, function: Any, args: Any, kwargs: Any) -> Call | None:
    """The call to trace instead, if this is one of them."""
    called, make = value_in(function), functools.partial(_torch.SourcelessBuilder.create, translator)
    if any(called is each for each in _ASK_FOR_A_CAPTURE):
        outcome = _outcome_of(called)
        observer.reads.require_call(called, lambda: _outcome_of(called) is outcome)
        return (make(_fail), [], {}) if outcome is None else (make(_give), [make(outcome)], {})
    if called is _torch.mark_static_address and (own := observer.cache_indices.own_layer) is not None and not kwargs:
        return make(OwnLayer.mark_static_address), [own, *args], {}
    if called is torch.nn.functional.scaled_dot_product_attention and hasattr(kwargs.get("is_causal"), "sym_num"):
        return function, args, {**kwargs, "is_causal": make(kwargs["is_causal"].evaluate_expr())}  # a test of a length
    if log := _message_logged_once(function, args, kwargs):
        observer.reads.require_call((log.func, repr(log.args)), lambda: log() is None)
        return make(_give), [make(None)], {}
    return None
