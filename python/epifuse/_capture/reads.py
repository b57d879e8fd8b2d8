"""Guards on what a trace has read and Dynamo's own guards miss."""

import collections
import copy
import enum
import functools
import inspect
import math
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from epifuse._capture.classes import Classes
from epifuse._capture.variables import NOTHING, expression_for, fetch_now, function_of_scope, is_given, value_in
from epifuse._torch import COMPILED_CALL, PLAIN_CALL, guard_absence, tree_leaves

_NUMBERS = (int, float, bool, str, type(None))
_KNOWN_BY_IDENTITY = (type, types.FunctionType, types.ModuleType, enum.Enum)  # to Dynamo's own guards


def is_literal(value: Any) -> bool:
    if type(value) in (list, tuple, set, frozenset):
        return all(map(is_literal, value))
    return type(value) in _NUMBERS


def _has_zero(value: Any) -> bool:
    return is_literal(value) and any(type(each) is float and each == 0 for each in tree_leaves(value))


def _keeps_defaults(function: Callable[[], Any], defaults: Any, keywords: list[Any]) -> bool:
    if (now := function()) is None:
        return True
    return now.__defaults__ is defaults and (
        not keywords or all(map(operator.is_, now.__kwdefaults__.values(), keywords))
    )


def _order_of(table: dict[Any, Any]) -> list[int]:
    """`move_to_end` leaves the order that Dynamo's guards see, which is that of the dict underneath."""
    places = {key: place for place, key in enumerate(dict.keys(table))}
    return [places[key] for key in table]


class Reads:
    def __init__(self, output: Any) -> None:
        self._output = output
        self._kinds: dict[type, None] = dict.fromkeys([Tensor, nn.Parameter])
        self._names: set[str] = set()
        self._absent: set[tuple[Any, str]] = set()
        self._compared: set[type] = set()
        self._checks: dict[Any, Callable[[], bool]] = {}
        self._terms: dict[str, None] = {}

    def require(self, term: str) -> None:
        """Python that must hold, given a call's scope as L."""
        self._terms[term] = None

    def require_call(self, key: Any, check: Callable[[], bool]) -> None:
        self._checks[key] = check

    def note_object(self, variable: Any) -> None:
        value = value_in(variable)
        self._kinds[value if isinstance(value, type) else type(value)] = None
        if isinstance(value, nn.Module):
            for name in COMPILED_CALL, PLAIN_CALL:
                self._require_absent(variable, value, name)
        elif inspect.isfunction(value) and (variable.source is None or value.__module__ == "torch.nn.functional"):
            self.note_function(value)

    def note_function(self, function: Any) -> None:
        """For one whose defaults Dynamo has no way to, or does not read."""
        if (function.__defaults__ or function.__kwdefaults__) and ".polyfills" not in str(function.__module__):
            state = weakref.ref(function), function.__defaults__, [*(function.__kwdefaults__ or {}).values()]
            self._checks[id(function)] = functools.partial(_keeps_defaults, *state)

    def note_attribute(self, variable: Any, name: str) -> None:
        """Whatever gives it now, an entry that appeared in the object's own dict would hide."""
        owner = value_in(variable)
        if owner is NOTHING:
            return
        self._names.add(name)
        self.note_object(variable)
        member = inspect.getattr_static(owner if isinstance(owner, type) else type(owner), name, None)
        if type(member) in (list, set) and is_literal(member):
            self._checks[id(member)] = functools.partial(member.__eq__, copy.deepcopy(member))
        if isinstance(owner, types.ModuleType):
            if name not in vars(owner) and not hasattr(owner, name):
                self._checks[id(owner), name] = lambda: name not in vars(owner)
        elif not isinstance(owner, (type, Tensor, types.FunctionType)) and not inspect.isdatadescriptor(member):
            self._require_absent(variable, owner, name)

    def _require_absent(self, variable: Any, owner: Any, name: str) -> None:
        source = variable.source
        if source is None or (source, name) in self._absent or not type(owner).__dictoffset__:
            return
        self._absent.add((source, name))
        if "SkipGuard" in repr(source):  # a library's own, which Dynamo cannot reach
            return
        if (
            name not in object.__getattribute__(owner, "__dict__")
            and fetch_now(expression_for(source), self._output) is owner
        ):
            self._output.guards.add(source.make_guard(functools.partial(guard_absence, attr=name)))

    def note_comparison(self, first: Any, second: Any) -> None:
        """It may be by identity."""
        kinds = {type(value_in(each)) for each in (first, second)}
        if kinds.isdisjoint(_NUMBERS):
            self._compared |= {each.python_type() for each in (first, second) if each.source is not None}

    def note_cached_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Dynamo goes past the cache, which may hold what the function gave long ago."""
        self._checks[id(function), repr((args, kwargs))] = lambda: repr(function(*args, **kwargs)) == repr(result)

    def _distinct_objects(self) -> list[str]:
        """Those that the trace took for different ones, where it would matter if two were the same."""
        effects = self._output.side_effects
        known = filter(is_given, effects.id_to_variable.values())
        variables = {expression_for(each.source): each for each in known if not each.is_tensor()}
        objects = {text: fetch_now(text, self._output) for text in variables}
        matter = self._compared | {type(objects[text]) for text, each in variables.items() if effects.is_modified(each)}
        texts: dict[type, dict[int, str]] = collections.defaultdict(dict)
        for text, each in objects.items():
            if type(each) in matter and each is not NOTHING and not isinstance(each, _KNOWN_BY_IDENTITY):
                texts[type(each)][id(each)] = text
        return [text for alike in texts.values() if len(alike) > 1 for text in alike.values()]

    def _zeros(self) -> dict[str, Any]:
        """Dynamo takes 0.0 for -0.0."""
        matched = (
            each
            for each in self._output.guards
            if each.inner_create_fn().__name__ in ("CONSTANT_MATCH", "EQUALS_MATCH")
        )
        values = {
            text: fetch_now(text, self._output)
            for text in {expression_for(each.originating_source) for each in matched}
        }
        return {text: value for text, value in values.items() if _has_zero(value)}

    def finish(self) -> Callable[[], Callable[[Any], bool]]:
        """Returns a function to call once the capture is over. That makes the check, which follows Dynamo's own."""
        terms = ["classes_are_unchanged()", *(f"checks[{place}]()" for place in range(len(self._checks)))]
        terms += self._terms
        if objects := self._distinct_objects():
            terms.append(f"len({{{', '.join(f'id({each})' for each in objects)}}}) == {len(objects)}")
        for text, value in self._zeros().items():
            is_number = type(value) is float
            terms.append(
                f"copysign(1, {text}) == {math.copysign(1, value)}" if is_number else f"repr({text}) == {repr(value)!r}"
            )
        for text in map(expression_for, self._output.guard_on_key_order):
            if isinstance(table := fetch_now(text, self._output), collections.OrderedDict) and len(table) > 1:
                terms.append(f"order_of({text}) == {_order_of(table)}")
        check = function_of_scope(
            " and ".join(terms),
            self._output.global_scope,
            {"checks": [*self._checks.values()], "copysign": math.copysign, "order_of": _order_of},
        )
        kinds, names = self._kinds, self._names

        def start_watching() -> Callable[[Any], bool]:
            check.__globals__["classes_are_unchanged"] = Classes(kinds, names).are_unchanged
            return check

        return start_watching
