"""Most guards are on a block's own modules. Once they have held, they are skipped until any of those dicts changes."""

import ast
import collections
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from epifuse import _torch
from epifuse._capture import words
from epifuse._capture.guards import Check
from epifuse._capture.variables import function_of_scope

# Dynamo's tests, by what their answer depends on. Any other stays with Dynamo.
_OF_IDENTITY = {"ID_MATCH", "TYPE_MATCH", "TRUE_MATCH", "FALSE_MATCH", "NONE_MATCH", "NOT_NONE"}
_OF_CONSTANTS = {*_OF_IDENTITY, "EQUALS_MATCH", "LENGTH_CHECK"}
_OF_DICTS = {*_OF_IDENTITY, "DICT_LENGTH", "DICT_CONTAINS"}
_OF_TENSORS = {*_OF_IDENTITY, "TENSOR_MATCH", "NO_TENSOR_ALIASING", "DIMENSION_DYNAMIC_MARKING_GUARD"}
_CONSTANTS = (int, float, bool, str, type(None), torch.dtype, torch.device)
_ITS_DICT, _BY_KEY, _BY_PLACE = "GetGenericDictGuardAccessor", "DictGetItemGuardAccessor", "place"


class _Guard(NamedTuple):
    """One of Dynamo's tree of them."""

    manager: Any
    tests: set[str]
    children: list[tuple[str, Any, "_Guard"]]  # how each is reached, and by what key or place


def _key_in(text: str) -> Any:
    try:
        return ast.literal_eval(text.removeprefix(_BY_KEY))
    except (SyntaxError, ValueError):
        return None


def _tree_of(manager: Any) -> _Guard:
    tests = (
        each for each in manager.get_leaf_guards() if "'_dynamo_dynamic_indices')" not in str(each.verbose_code_parts())
    )
    children = []
    for accessor, child in zip(manager.get_accessors(), manager.get_child_managers(), strict=True):
        how = accessor.repr().partition("(")[0]
        children.append((how, _key_in(accessor.repr()) if how == _BY_KEY else None, _tree_of(child)))
    for place, pair in getattr(manager, "get_key_value_managers", dict)().items():
        children += [(how, place, _tree_of(each)) for how, each in zip(("key", _BY_PLACE), pair, strict=True) if each]
    return _Guard(manager, {type(each).__name__ for each in tests}, children)


def _all_in(guard: _Guard, without: Container[int]) -> Iterator[_Guard]:
    if id(guard.manager) not in without:
        yield guard
        for *_, child in guard.children:
            yield from _all_in(child, without)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


class _Survey:
    """Of one block: the words and tensors to watch, and the guards whose answers depend on nothing else."""

    def __init__(self, guard: _Guard, module: nn.Module) -> None:
        self.addresses: list[int] = []
        self.tensors: dict[str, Tensor] = {}  # by the Python that fetches each
        self.settled: set[int] = set()  # ids of managers, which the tree keeps alive
        self._visit(guard, module, "L['module']")

    def _visit(self, guard: _Guard, value: Any, text: str) -> bool:
        if _is_constant(value):
            is_settled = all(each.tests <= _OF_CONSTANTS for each in _all_in(guard, ()))
        elif type(value) in (dict, collections.OrderedDict):
            is_settled = self._visit_dict(guard, value, text)
        elif type(value) in (Tensor, nn.Parameter):
            is_settled = guard.tests <= _OF_TENSORS and not guard.children
            self.tensors |= {text: value} if is_settled else {}
        else:
            is_settled = self._visit_object(guard, value, text)
        if is_settled:
            self.settled.add(id(guard.manager))
        return is_settled

    def _visit_object(self, guard: _Guard, value: Any, text: str) -> bool:
        self.addresses.append(words.class_of(value))
        is_settled = guard.tests <= _OF_IDENTITY
        for how, _, child in guard.children:
            if how == _ITS_DICT and isinstance(value, nn.Module):
                state = object.__getattribute__(value, "__dict__")
                self.addresses.append(words.dict_of(value))
                is_settled &= self._visit(child, state, f"{text}.__dict__")
            else:
                is_settled = False
        return is_settled

    def _visit_dict(self, guard: _Guard, value: dict[Any, Any], text: str) -> bool:
        self.addresses.append(words.version_of_dict(value))
        is_settled = guard.tests <= _OF_DICTS
        for how, key, child in guard.children:
            if how in ("key", _BY_PLACE):  # an OrderedDict's order can change unseen
                key = list(value)[key] if type(value) is dict else None
            if type(key) not in (str, int) or key not in value:
                is_settled = False
            else:
                is_settled &= self._visit(child, key if how == "key" else value[key], f"{text}[{key!r}]")
        return is_settled


class Shortcut(NamedTuple):
    is_open: Check
    rest: Check  # of Dynamo's guards


class Shortcuts:
    """Makes them, for the blocks that share a capture."""

    def __init__(self, root: Any, globals_: dict[str, Any]) -> None:
        self._root, self._globals = root, globals_
        self._tree: _Guard | None = None
        self._rests: dict[frozenset[int], Any] = {}

    def from_now(self, module: nn.Module) -> Shortcut | None:
        """It may be taken if all the guards are found to hold while it is open. It keeps no module or tensor alive."""
        if not words.dicts_have_versions():
            return None
        self._tree = self._tree or _tree_of(self._root)
        own = [each for *_, each in self._tree.children if each.manager.get_source() == "L['module']"]
        if not own:
            return None
        survey, address = _Survey(own[0], module), id(module)
        if (settled := frozenset(survey.settled)) not in self._rests:
            self._rests[settled] = self._root.clone_manager(lambda each: id(each) not in settled)
        others = (each for each in _all_in(self._tree, survey.settled) if "NO_TENSOR_ALIASING" in each.tests)
        tensors, given = ", ".join(survey.tensors), "".join(f"id({each.manager.get_source()}), " for each in others)
        names: dict[str, Callable[..., bool]] = {
            "are_unchanged": words.Words(survey.addresses).are_unchanged,
            "are_alike": _torch.TensorGuards(
                *survey.tensors.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None
            ).check,
            "are_others": frozenset(map(id, survey.tensors.values())).isdisjoint,
        }
        text = f"id(L['module']) == address and are_unchanged() and are_alike({tensors}) and are_others(({given}))"
        return Shortcut(
            function_of_scope(text, self._globals, {**names, "address": address}), self._rests[settled].check
        )
