"""Follows a trace one instruction at a time: notes what it reads, and stops it where it would part from Python."""

import contextvars
import inspect
import itertools
import random
import sys
from typing import Any

from torch import Tensor, fx, nn

from epifuse._capture import layouts
from epifuse._capture.branches import Branches
from epifuse._capture.cache_indices import CacheIndices
from epifuse._capture.flag import Uncapturable
from epifuse._capture.kv_cache import is_narrowed
from epifuse._capture.lengths import Lengths
from epifuse._capture.narrowing import OwnFlag, OwnLayer, Unanswerable
from epifuse._capture.reads import Reads, is_literal
from epifuse._capture.variables import expression_for, is_given, tensor_node_in, value_in
from epifuse._patterns.spelling import example_of
from epifuse._torch import (
    ATTENTION_SETTINGS,
    SET_ATTENTION,
    UNGUARDED_FACTS,
    AttrSource,
    ConstantVariable,
    DictVariable,
    ExitVariable,
    RandomVariable,
    TupleVariable,
    UsersContextVariable,
    Variable,
)


def _is_stand_in(value: Any) -> bool:
    """For a ContextVar. It is set only while it is traced."""
    return isinstance(getattr(value, "__dict__", {}).get("context_var"), contextvars.ContextVar)


def _only_resets_a_stand_in(translator: Any, handler: Any) -> bool:
    """As `finally: VARIABLE.reset(token)` does. An error in a graph leaves that nothing to do."""
    rest = translator.instructions[translator.indexof[handler] + 1 :]
    body = itertools.takewhile(lambda each: each.opname != "RERAISE", rest)
    match [(each.opname, each.argval) for each in body if each.opname not in ("PRECALL", "CALL", "POP_TOP")]:
        case [("LOAD_GLOBAL", name), (_, "reset"), (load, _)]:
            return load.startswith("LOAD_FAST") and _is_stand_in(translator.f_globals.get(name))
    return False


def _is_handled(translator: Any) -> bool:
    """Whether an error here would run an `except`, a `finally` or an `__exit__` other than PyTorch's."""
    entry, handlers = getattr(translator.current_instruction, "exn_tab_entry", None), []
    while entry is not None and entry.target not in handlers:
        handlers.append(entry.target)
        entry = entry.target.exn_tab_entry
    # Comprehensions and generators have entries too, of another kind. Python 3.10 has no such table.
    depth = sum(each.opname == "PUSH_EXC_INFO" and not _only_resets_a_stand_in(translator, each) for each in handlers)
    depth = depth if sys.version_info >= (3, 11) else len(translator.block_stack)
    exits = [each.ctx for each in translator.stack if type(each) is ExitVariable] if depth else []
    return depth > sum(not isinstance(each, UsersContextVariable) for each in exits)


def _frames_of(translator: Any) -> list[Any]:
    return [translator, *_frames_of(translator.parent)] if translator is not None else []


def _is_foreign(member: Any) -> bool:
    return inspect.isroutine(member) and not (getattr(member, "__module__", None) or "torch").startswith("torch")


def _is_new_and_empty(variable: Any) -> bool:
    return type(variable) is DictVariable and variable.source is None and not variable.items


def _attention_settings() -> list[Any]:
    return [setting() for setting in ATTENTION_SETTINGS]


class Observer:
    def __init__(self, output: Any, may_branch: bool) -> None:
        self.branches, self._may_branch = Branches(output), may_branch
        self.output, self.reads, self._lengths = output, Reads(output), Lengths()
        self.handles_errors = False  # round some operator
        self.reads_whole_cache = self.has_number_from_numpy = False
        self.limits: list[float] = []  # see draws.py
        self.asked_for_strides: dict[fx.Node, None] = {}
        self.cache_indices = CacheIndices(self.reads)
        self.stale: set[int] = set()  # ids of objects that have changed unseen
        self._suspended: set[Any] = set()  # generators that wait inside a `try`
        self._frames: set[Any] = set()

    def before_step(self, translator: Any) -> None:
        if translator not in self._frames:
            self._frames.add(translator)
            for variable in list(translator.symbolic_locals.values()):
                self.reads.note_object(variable)
            function: Any = getattr(translator, "funcvar", None)
            if inspect.isfunction(value_in(function)) and function.source is None:
                self.reads.note_function(value_in(function))
        self._suspended.discard(translator)
        instruction, stack = translator.instructions[translator.instruction_pointer], translator.stack
        if self._may_branch:
            self.branches.before_step(translator, instruction.opname)
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            self._attribute(translator, stack[-1], instruction.argval)
        elif instruction.opname in ("IS_OP", "COMPARE_OP"):
            self.reads.note_comparison(*stack[-2:])
        elif instruction.opname == "CONTAINS_OP":
            if _is_new_and_empty(stack[-1]):  # a guard on the key would give each block that has its own a graph
                stack[-2] = ConstantVariable.create(None)
            self.reads.note_comparison(stack[-2], stack[-2])
        elif instruction.opname in ("BINARY_SUBSCR", "STORE_SUBSCR", "BINARY_OP"):
            self.cache_indices.before_subscript(stack)
        elif instruction.opname == "RETURN_VALUE" and translator.parent is None:
            result = stack[-1].realize()
            for item in result.items if type(result) is TupleVariable else [result]:
                if item is result or not is_narrowed(value_in(item)):  # see `kv_cache.widened`
                    self._refuse_own_layer_in(item)

    def after_step(self, translator: Any) -> None:
        if translator.stack:
            self.reads.note_object(translator.stack[-1])
        if translator.current_instruction.opname in ("YIELD_VALUE", "YIELD_FROM") and _is_handled(translator):
            self._suspended.add(translator)
        made = []
        for node in reversed(self.output.graph.nodes):
            if node.op == "placeholder" or node.meta.get("epifuse_seen"):
                break
            node.meta["epifuse_seen"] = True
            made.append(node)
        for node in reversed(made):
            self._lengths.note(node)
        if made and not self.handles_errors:
            self.handles_errors = bool(self._suspended) or any(map(_is_handled, _frames_of(translator)))

    def _attribute(self, translator: Any, variable: Any, name: str) -> None:
        owner, node = value_in(variable), tensor_node_in(variable)
        if (node or isinstance(owner, Tensor)) and name in UNGUARDED_FACTS:
            raise Uncapturable(f"it reads a tensor's {name}")
        if id(owner) in self.stale:
            raise Uncapturable("it looks at its cache after a block has added to it")
        if node and name in layouts.QUESTIONS:
            self.asked_for_strides[node] = None
        if name == "__class__" and is_narrowed(owner):
            raise Uncapturable("it reads the class of its cache")
        self.reads_whole_cache |= name == OwnLayer.for_reading.__name__ and is_narrowed(owner)
        self.reads.note_attribute(variable, name)

    def before_call(self, translator: Any, function: Any, args: Any) -> Any:
        """Returns the arguments to call it with."""
        called = value_in(function)
        if (called is getattr or called is hasattr) and len(args) > 1 and args[1].is_python_constant():
            self._attribute(translator, args[0], args[1].as_python_constant())
        elif (called is isinstance or called is type) and args and is_narrowed(own := value_in(args[0])):
            return [Variable.build(translator, own.whole_cache, AttrSource(args[0].source, "whole_cache")), *args[1:]]
        elif called is Unanswerable:
            raise Uncapturable(args[0].as_python_constant())
        elif called is id and args:
            self.reads.note_comparison(args[0], args[0])
        elif inspect.isroutine(called) and isinstance(getattr(called, "__self__", None), random.Random):
            raise Uncapturable("it draws from `random`")
        elif isinstance(called, type) and hasattr(called, "__del__"):
            raise Uncapturable(f"it makes a {called.__name__}, which does something when it is freed")
        return args

    def is_cached(self, function: Any) -> bool:
        called = value_in(function)
        is_cache = inspect.getattr_static(called, "cache_info", None) is not None
        return is_cache and not str(getattr(called, "__module__", "")).startswith("torch.")

    def after_cached_call(self, function: Any, args: Any, kwargs: Any, result: Any, before: tuple[int, int]) -> None:
        """Only a function from constants to a constant can be asked again at each call."""
        name, parts = getattr(value_in(function), "__name__", "a function"), (*args, *kwargs.values(), result)
        is_constant = all(each.is_python_constant() and is_literal(each.as_python_constant()) for each in parts)
        if not is_constant or self.progress() != before or hasattr(function.realize(), "obj"):
            raise Uncapturable(f"it calls {name}, whose results are cached")
        keywords = {key: each.as_python_constant() for key, each in kwargs.items()}
        given = tuple(each.as_python_constant() for each in args)
        self.reads.note_cached_call(value_in(function), given, keywords, result.as_python_constant())

    def _refuse_own_layer_in(self, holder: Any) -> None:
        def look_at(variable: Any) -> None:
            if is_narrowed(value_in(variable)) or is_narrowed(value_in(holder)):
                raise Uncapturable("it hands its cache on")

        Variable.visit(look_at, holder)

    def progress(self) -> tuple[int, int]:
        return len(self.output.graph.nodes), self.edited_objects()

    def edited_objects(self) -> int:
        effects = self.output.side_effects
        return sum(each.source is not None and effects.is_modified(each) for each in effects.id_to_variable.values())

    def changes_what_it_was_given(self) -> bool:
        """But for its own layer of a cache."""
        effects = self.output.side_effects
        given = [each for each in effects.id_to_variable.values() if is_given(each)]
        owns = [own for own in map(value_in, given) if type(own) is OwnLayer]
        spared = {id(each) for own in owns for each in (own, own.layer)}
        spared |= {id(flag) for flag in map(value_in, given) if type(flag) is OwnFlag and flag.value}  # and set again
        edited = (each for each in given if effects.is_modified(each) and id(value_in(each)) not in spared)
        return not all(map(self._is_left_as_it_was, edited))

    def _is_left_as_it_was(self, variable: Any) -> bool:
        """As by `self.table = self.table.to(x)`."""
        state, stores = getattr(value_in(variable), "__dict__", {}), self.output.side_effects.store_attr_mutations
        if _is_stand_in(value_in(variable)):
            return True
        inputs = {
            id(example_of(each)): each.meta["grapharg"] for each in self.output.graph.find_nodes(op="placeholder")
        }
        stored = {name: example_of(tensor_node_in(each)) for name, each in stores.get(variable, {}).items()}
        return isinstance(value_in(variable), nn.Module) and all(
            each is not None and id(each) in inputs and inputs[id(each)].example is state.get(name)
            for name, each in stored.items()
        )

    def finish(self, graph: fx.Graph) -> None:
        effects = self.output.side_effects
        if self._suspended:
            raise Uncapturable("it leaves a generator inside a `try`")
        if self.output.random_calls or any(
            isinstance(each, RandomVariable) for each in effects.id_to_variable.values()
        ):
            raise Uncapturable("it draws from `random`")
        for variable, stores in effects.store_attr_mutations.items():
            owner = value_in(variable)
            for name, stored in stores.items() if variable.source is not None else ():
                self._refuse_own_layer_in(stored)
                if isinstance(owner, nn.Module) and inspect.isfunction(getattr(type(owner), name, None)):
                    raise Uncapturable(f"it replaces a module's {name} as it runs")
        for variable in effects.id_to_variable.values():
            if (
                is_given(variable)
                and effects.is_modified(variable)
                and expression_for(variable.source).endswith("__dict__")
            ):
                raise Uncapturable("it edits an object through `vars`")
        if any(node.target in SET_ATTENTION for node in graph.nodes):  # which ends by setting what the trace found
            found = _attention_settings()
            self.reads.require_call(_attention_settings, lambda: _attention_settings() == found)
        used = {getattr(node.target, "__name__", node.target) for node in graph.nodes}
        # We have it as a Python float, from which these would make another dtype.
        if self.has_number_from_numpy and (used & {"tensor", "as_tensor", "asarray"} or self.edited_objects()):
            raise Uncapturable("it may keep a number of NumPy's, or make a tensor of it")
        for name, member in (*vars(Tensor).items(), *vars(nn.Parameter).items()):
            if _is_foreign(member) and not used.isdisjoint([name, name.strip("_"), name.strip("_")[1:]]):
                raise Uncapturable(f"Tensor.{name} has been replaced")
