"""Walks the objects that guards look at, and finds the words whose staying the same settles each guard's answer."""

import collections
import ctypes
import gc
import inspect
import types
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from epifuse._capture import words
from epifuse._capture.guard_tree import Guard, all_in
from epifuse._capture.words import Word
from epifuse._torch import buffers_in, children_in, parameters_in

# Dynamo's tests, by what their answer depends on. Any other stays with Dynamo.
_OF_IDENTITY = {"ID_MATCH", "TYPE_MATCH", "TRUE_MATCH", "FALSE_MATCH", "NONE_MATCH", "NOT_NONE", "OBJECT_ALIASING"}
_OF_TUPLES = {*_OF_IDENTITY, "LENGTH_CHECK"}
_OF_CONSTANTS = {*_OF_TUPLES, "EQUALS_MATCH"}
_OF_DICTS = {*_OF_IDENTITY, "DICT_LENGTH", "DICT_CONTAINS"}
_OF_TENSORS = {*_OF_IDENTITY, "TENSOR_MATCH", "NO_TENSOR_ALIASING", "DIMENSION_DYNAMIC_MARKING_GUARD"}
_CONSTANTS = (int, float, bool, str, type(None), torch.dtype, torch.device, types.CodeType)
_DICTS = (dict, collections.OrderedDict)
_FIELDS = {"Code": "__code__", "FuncDefaults": "__defaults__", "FuncKwDefaults": "__kwdefaults__"}
_PLAIN_LOOKUPS = [kind.__getattribute__ for kind in (object, type, types.ModuleType, types.FunctionType)]
_METHODS = (types.FunctionType, classmethod, staticmethod, types.GetSetDescriptorType)
_UNKNOWN: Any = object()


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


def _member_of(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _UNKNOWN)


def _is_always_there(member: Any) -> bool:
    """Unlike a property, which may raise AttributeError."""
    return isinstance(member, _METHODS) or not hasattr(type(member), "__get__")


class Survey:
    """It keeps only constants alive. A word that differs from its `earlier` value is taken to change at each call."""

    def __init__(
        self, roots: list[tuple[Guard, Any]], loose_pairs: Collection[str], earlier: Mapping[int, Any]
    ) -> None:
        self.words: list[Word] = []
        self.living: list[object] = []  # see Words
        self.constants: list[object] = []  # whose addresses must not be taken by others
        self.tensors: dict[int, Tensor] = {}  # by the ids of their managers
        self.reached: dict[int, int] = {}  # from the ids of managers to those of their values
        self.skipped: set[int] = set()  # managers whose guards, and all below, depend on the words and tensors alone
        self.frontier: set[int] = set()  # managers from whose values the other guards start
        self._classes: dict[int, bool] = {}  # whether each is watched
        self._loose_pairs, self._earlier = loose_pairs, earlier
        for guard, value in roots:
            self._visit(guard, value)

    def _visit(self, guard: Guard, value: Any) -> bool:
        self.reached[id(guard.manager)] = id(value)
        if _is_constant(value) and all(each.tests <= _OF_CONSTANTS and not each.pairs for each in all_in(guard)):
            is_skipped = is_understood = True
        else:
            is_skipped = is_understood = self._settles_tests(guard, value) and guard.pairs.isdisjoint(self._loose_pairs)
            for how, key, child in guard.children:
                inner = self._step(value, how, key)
                is_understood &= inner is not _UNKNOWN
                is_skipped &= inner is not _UNKNOWN and self._visit(child, inner)
        if is_skipped:
            self.skipped.add(id(guard.manager))
        if not is_understood:
            self.frontier.add(id(guard.manager))
        return is_skipped

    def _watch(self, word: Word | None) -> bool:
        if word is None or (self._earlier and self._earlier.get(ctypes.addressof(word), word.value) != word.value):
            return False
        self.words.append(word)
        return True

    def _watch_class(self, kind: type) -> bool:
        if id(kind) not in self._classes:
            tag = words.tag_of(kind) if words.classes_have_tags() else None
            self._classes[id(kind)] = words.is_immutable(kind) or bool(tag and tag.value and self._watch(tag))
        return self._classes[id(kind)]

    def _watch_dict(self, value: Any) -> bool:
        return type(value) in _DICTS and self._watch(words.version_of_dict(value))

    def _settles_tests(self, guard: Guard, value: Any) -> bool:
        if type(value) in _DICTS:
            return guard.tests <= _OF_DICTS and (guard.tests <= _OF_IDENTITY or self._watch_dict(value))
        if type(value) in (Tensor, nn.Parameter):
            self.tensors[id(guard.manager)] = value
            return guard.tests <= _OF_TENSORS
        if "NO_HASATTR" in guard.tests and not self._watch_attributes(value):
            return False
        known = _OF_TUPLES if type(value) is tuple else {*_OF_IDENTITY, "NO_HASATTR"}
        return guard.tests <= known and self._watch(words.class_of(value))

    def _watch_attributes(self, value: Any) -> bool:
        """Of a module, unless a property or the like might give one."""
        kind = type(value)
        is_usual = (
            isinstance(value, nn.Module)
            and _member_of(kind, "__getattr__") is nn.Module.__getattr__
            and _member_of(kind, "__getattribute__") is object.__getattribute__
            and all(_is_always_there(member) for base in kind.__mro__[:-1] for member in vars(base).values())
        )
        if not is_usual or not self._watch_dict(self._dict_of(value)):
            return False
        return all(self._watch_dict(table(value)) for table in (parameters_in, buffers_in, children_in))

    def _step(self, value: Any, how: str, key: Any) -> Any:
        """What Dynamo's accessor gives, for as long as the words stay the same."""
        if how == "Type" or (how, key) == ("GetAttr", "__class__"):
            is_plain = how == "Type" or self._member_for(value, key) is vars(object)["__class__"]
            return type(value) if is_plain and self._watch(words.class_of(value)) else _UNKNOWN
        if type(value) in _DICTS:
            return self._item_of(value, how, key)
        if type(value) is tuple:
            return value[key] if how in ("TupleGetItem", "GetItem") and type(key) is int else _UNKNOWN
        if isinstance(value, type):
            return self._from_class(value, how, key) if self._watch_class(value) else _UNKNOWN
        if type(value) is types.FunctionType and how == "Closure":
            return value.__closure__
        name = key if how == "GetAttr" else _FIELDS.get(how)
        if (type(value) is types.FunctionType and name in _FIELDS.values()) or type(value) is types.CellType:
            return self._field_of(value, name)
        if how == "GetGenericDict" or (how, key) == ("GenericGetAttr", "__dict__"):
            return self._dict_of(value)
        return self._attribute_of(value, key, how == "GetAttr") if how.endswith("GetAttr") else _UNKNOWN

    def _item_of(self, table: dict[Any, Any], how: str, key: Any) -> Any:
        if how in ("key", "value"):  # an OrderedDict's order can change unseen
            key = list(table)[key] if type(table) is dict else None
        is_plain = how in ("key", "value", "DictGetItem") and type(key) in (str, int) and key in table
        return (key if how == "key" else table[key]) if is_plain and self._watch_dict(table) else _UNKNOWN

    def _from_class(self, kind: type, how: str, name: Any) -> Any:
        if how in ("TypeMRO", "TypeDict"):
            return kind.__mro__ if how == "TypeMRO" else gc.get_referents(vars(kind))[0]
        if how != "GetAttr" or self._member_for(kind, name) not in (
            None,
            object.__getattribute__,
            type.__getattribute__,
        ):
            return _UNKNOWN
        member = _member_of(kind, name)
        is_plain = inspect.isfunction(member) or not hasattr(type(member), "__get__")
        return member if is_plain and (inspect.isfunction(member) or self._watch_class(type(member))) else _UNKNOWN

    def _field_of(self, owner: Any, name: Any) -> Any:
        value = getattr(owner, name)
        return value if self._watch(words.field_of(owner, name)) and self._watch_identity(value) else _UNKNOWN

    def _watch_identity(self, value: Any) -> bool:
        """For an object that is known by its address, which another may take."""
        if _is_constant(value):
            self.constants.append(value)
            return True
        if type(value).__weakrefoffset__ and not isinstance(value, Tensor):  # `swap_tensors` would refuse it
            self.living.append(value)
            return True
        if not self._watch(words.class_of(value)):
            return False
        if type(value) is tuple:
            return all(map(self._watch, words.items_of(value))) and all(map(self._watch_identity, value))
        return self._watch_dict(value)

    def _member_for(self, value: Any, name: str, asks_the_class: bool = True) -> Any:
        """What its class has by this name, or None. It is unknown if the class looks attributes up in its own way."""
        kind = type(value)
        if asks_the_class and _member_of(kind, "__getattribute__") not in _PLAIN_LOOKUPS:
            return _UNKNOWN
        if not (self._watch(words.class_of(value)) and self._watch_class(kind)):
            return _UNKNOWN
        return None if (member := _member_of(kind, name)) is _UNKNOWN else member

    def _dict_of(self, value: Any) -> Any:
        member = self._member_for(value, "__dict__", asks_the_class=False)
        if not (inspect.isgetsetdescriptor(member) or inspect.ismemberdescriptor(member)) or isinstance(value, Tensor):
            return _UNKNOWN
        state = object.__getattribute__(value, "__dict__")
        is_there = type(value).__dictoffset__ and words.dict_of(value).value == id(state)
        # Its version tells it from a later dict at the same address.
        return state if is_there and self._watch(words.dict_of(value)) and self._watch_dict(state) else _UNKNOWN

    def _attribute_of(self, value: Any, name: str, asks_the_class: bool) -> Any:
        member = self._member_for(value, name, asks_the_class)
        if member is _UNKNOWN or hasattr(type(member), "__get__") or (state := self._dict_of(value)) is _UNKNOWN:
            return _UNKNOWN
        return state.get(name, _member_of(type(value), name))
