"""Calls that Dynamo cannot trace, but that a guard can make in its stead."""

import functools
import logging
import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from epifuse import _torch
from epifuse._capture import autocast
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


def _require(error: type[Exception], holds: Any, _message: Any) -> None:
    if not holds:
        raise error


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


def _number_in(variable: Any) -> Any:
    if hasattr(variable.realize(), "sym_num"):
        return variable.evaluate_expr()
    return variable.as_python_constant() if variable.is_python_constant() else None


def _number_from_numpy(function: Any, args: Any, kwargs: Any) -> float | None:
    """Of a call such as `np.sqrt(width)`, at this call's width."""
    called, numpy = value_in(function), sys.modules.get("numpy")
    if not (numpy and type(called) is numpy.ufunc and len(args) == called.nin and not kwargs):
        return None
    function.realize()  # which guards it
    numbers = [_number_in(each) for each in args]
    if not all(type(each) in (int, float) for each in numbers):
        return None
    with numpy.errstate(all="ignore"):
        result = called(*numbers)
    return float(result) if type(result) is numpy.float64 and math.isfinite(result) else None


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
    if called is torch.nn.functional.interpolate and autocast.widens_to_interpolate(args, kwargs):
        return make(autocast.interpolate_widened), args, kwargs
    if called is _torch.check_with and not kwargs:
        return make(_require), args, {}
    if (number := _number_from_numpy(function, args, kwargs)) is not None:
        observer.has_number_from_numpy = True
        return make(_give), [make(number)], {}
    if log := _message_logged_once(function, args, kwargs):
        observer.reads.require_call((log.func, repr(log.args)), lambda: log() is None)
        return make(_give), [make(None)], {}
    return None
