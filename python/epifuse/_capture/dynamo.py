"""Captures a forward. Dynamo makes the code and the guards; we keep them, and call them with no frame hook.

Each capture is of a new code object, so it never counts against a limit on recompiles, ours or the user's. Captures
of one name share Dynamo's memory of sizes, which is what makes a length that has changed once dynamic.
"""

import contextlib
import functools
import itertools
import logging
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from epifuse import _torch
from epifuse._capture import autocast, causes, comfy, draws, questions
from epifuse._capture.block_calls import BlockCalls
from epifuse._capture.calls import NODES, Calls
from epifuse._capture.flag import OUR_FAULT, Uncapturable, capture, is_capturing
from epifuse._capture.functions import may_stay_whole
from epifuse._capture.guards import Check, Guards
from epifuse._capture.kv_cache import is_narrowed
from epifuse._capture.layouts import check_layout
from epifuse._capture.lengths import choose_free_sizes
from epifuse._capture.linked import run_block
from epifuse._capture.observer import Observer
from epifuse._capture.process import undisturbed
from epifuse._capture.unchanged import Shortcuts
from epifuse._capture.undo import make_undoable
from epifuse._capture.variables import expression_for, is_argument, reader_of
from epifuse._ops.autograd import saving_plainly
from epifuse._ops.routing import PLAIN_TYPES
from epifuse._patterns.effects import can_start_again
from epifuse._patterns.functions import function_classes
from epifuse._patterns.history import RESIDENT
from epifuse._patterns.spelling import example_of, name_of
from epifuse._patterns.swiglu import rescaled_swiglu
from epifuse._pipeline import Optimised, Style, optimise
from epifuse._replay.outline import ANY_ALIGNMENT
from epifuse._torch import RootTranslator, Translator, dynamo_config, dynamo_utils, entries_of, version_of

_dynamos_tracing_state, _dynamos_call, _dynamos_step = (
    _torch.dynamos_tracing_state,
    Translator.call_function,
    Translator.step,
)
# Its own `call_size` turns the frame hook off and on again, for each length at each call.
_QUICK_UTILS = types.SimpleNamespace(**vars(dynamo_utils) | {"call_size": Tensor.size})

# While a capture lasts. A release that lacks one has nothing to turn off.
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "specialize_float": True,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "suppress_errors": False,
    "record_runtime_overhead": False,
    "optimize_ddp": False,
    "allow_rnn": True,
    "caching_precompile": False,
    # These would change what is computed.
    "enable_dynamo_decompositions": False,
    "trace_numpy": False,
    "rewrite_assert_with_torch_assert": False,
    # These would skip guards.
    "skip_guards_on_constant_func_defaults": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "use_lamba_guard_for_object_aliasing": False,
}


class _Captured(BaseException):
    """Stops the first run, before it has done anything."""


def _enter(forward: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise Uncapturable("Dynamo is turned off")
    torch.empty(0)  # so that there is always a graph
    return forward(module, *args, **kwargs)


@contextlib.contextmanager
def as_single_nodes(callables: list[Any]) -> Iterator[None]:
    allowed = _torch.single_node_ids
    added = {id(each) for each in callables if id(each) not in allowed}
    for each in added:
        allowed.add(each)
    try:
        yield
    finally:
        for each in added:
            allowed.remove(each)


def _tracing_state() -> dict[Any, Any]:
    """A model that asks whether it is being compiled must take eager's branch, since the other may round differently.

    Only our own code is told the truth, and code that asks so as to get round a ContextVar or a lock, which Dynamo
    cannot trace.
    """
    frame: Any = RootTranslator.current_tx().output.current_tx
    is_shim = any("context_var" in each.f_code.co_names for each in (frame, frame.parent) if each)
    is_ours = str(frame.f_globals.get("__name__")).startswith(("epifuse.", "kernels."))
    if is_shim or is_ours or comfy.asks_before_looking_for_cancel(frame) or not is_capturing():
        return _dynamos_tracing_state()
    return {each: answer and False for each, answer in _dynamos_tracing_state().items()}


def _tidying(context: Any) -> list[Callable[[], None]]:
    """Undoes what Dynamo would leave behind. `swap_tensors` refuses a weight that has a weak reference, and a frame
    that is caught in a cycle keeps its callers alive, with the model and its activations.
    """
    describer = context.fake_mode.fake_tensor_converter.meta_converter.describer
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    frames = itertools.takewhile(lambda frame: frame.f_code is not Capture.__init__.__code__, callers)
    return [each.clear for each in (context.tensor_to_context, describer.lookup_tensor, *frames)]


def _observer_of(translator: Any) -> Observer:
    output = translator.output
    if id(output) not in capture.observers:  # Dynamo may start again
        capture.observers[id(output)] = Observer(output, may_branch=capture.calls.links)
        capture.tidying += _tidying(output.tracing_context)
    return capture.observers[id(output)]


def _ours(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls our own code from inside Dynamo, which passes on only the traceback of what that raises."""
    try:
        return function(*arguments)
    except Exception as error:
        is_refusal = isinstance(error, Uncapturable)
        reason = (
            (type(error), str(error)) if is_refusal else (Uncapturable, f"{OUR_FAULT} on its trace: {error!r:.160}")
        )
        capture.refusal = capture.refusal or reason
        raise


def _step(translator: Any) -> bool:
    if not is_capturing() or translator.instruction_pointer is None:  # another thread's own torch.compile
        return _dynamos_step(translator)
    observer = _ours(_observer_of, translator)
    _ours(observer.before_step, translator)
    goes_on = _dynamos_step(translator)
    if not translator.output.should_exit:
        _ours(observer.after_step, translator)
    return goes_on


def _call(translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    if not is_capturing():
        return _dynamos_call(translator, function, args, kwargs)
    observer = _observer_of(translator)
    if (limit := None if torch.is_grad_enabled() else draws.rare_limit(translator, function)) is not None:
        observer.limits.append(limit)
        return translator.push(_torch.ConstantVariable.create(draws.LIKELY))
    if answer := _ours(questions.answer, translator, observer, function, args, kwargs):
        return _dynamos_call(translator, *answer)
    args = _ours(observer.before_call, translator, function, args)
    progress = observer.is_cached(function) and observer.progress()
    _dynamos_call(translator, *_ours(capture.calls.divert, translator, function, args, kwargs))
    if progress:
        _ours(observer.after_cached_call, function, args, kwargs, translator.stack[-1], progress)


@contextlib.contextmanager
def _capturing(calls: Calls | BlockCalls) -> Iterator[contextlib.ExitStack]:
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(dynamo_config, name)}
    capture.refusal, capture.tidying, capture.observers = None, [], {}
    opaque = [rescaled_swiglu, run_block, *NODES, *filter(may_stay_whole, function_classes())]
    with contextlib.ExitStack() as stack:
        stack.enter_context(_torch.compile_lock)  # so that no other thread compiles under what follows
        for context in (
            undisturbed(),
            dynamo_config.patch(settings),
            mock.patch.object(_torch.torch_variables, "tracing_state_functions", _tracing_state),
            mock.patch.object(Translator, "call_function", _call),
            mock.patch.object(Translator, "step", _step),
            mock.patch.object(_torch.variable_builder, "_automatic_dynamic", choose_free_sizes),
            mock.patch.object(capture, "is_open", True, create=True),
            mock.patch.object(capture, "calls", calls, create=True),
            _torch.without_dispatch_modes(),
            as_single_nodes(opaque),
            saving_plainly(),
        ):
            stack.enter_context(context)
        stack.callback(capture.observers.clear)
        stack.callback(lambda: [step() for step in vars(capture).pop("tidying")])
        yield stack


def _refuse_what_would_differ(graph: fx.Graph, inputs: list[Any]) -> None:
    autocast.refuse_doubtful_dtypes(graph)
    for each in inputs:
        if isinstance(each, Tensor) and (type(each) not in PLAIN_TYPES or each.layout != torch.strided):
            raise Uncapturable(f"it reads a tensor subclass or a sparse tensor ({type(each).__name__})")
    for node in graph.nodes:
        example = node.meta.get("example_value")
        is_symbolic = isinstance(example, (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool))
        if name_of(node) == "item" or (is_symbolic and free_unbacked_symbols(example)):
            raise Uncapturable("it reads a tensor's values on the host")
        if getattr(node.target, "namespace", None) == "higher_order":
            raise Uncapturable(f"it calls {node.target}, which Dynamo runs in its own way")


class Input(NamedTuple):
    """Of a graph."""

    is_weight: bool  # or anything else that is no argument
    in_layer: tuple[int, str] | None  # if it is a tensor in the block's own layer: which part of a cache, and its name
    is_plain: bool  # so that a link can give it


def _input_of(placeholder: fx.Node) -> Input:
    source, example = placeholder.meta["grapharg"].source, example_of(placeholder)
    if not is_argument(source):
        return Input(True, None, example is not None and not free_symbols(example))
    if example is None or "." not in expression_for(source):
        return Input(False, None, True)
    found = re.fullmatch(
        r"[^.]*(?:\.(self|cross)_attention_cache)?\.(?:layer|layers\.value)\.(\w+)", expression_for(source)
    )
    return Input(False, (int(found[1] == "cross"), found[2]) if found else None, bool(found))


def _refusal_for(error: BaseException) -> Uncapturable:
    inner: Any = getattr(error, "inner_exception", error)
    if capture.refusal or isinstance(inner, Uncapturable):
        kind, reason = capture.refusal or (type(inner), str(inner))
        return kind(reason)
    if inner is error:
        return Uncapturable(f"it cannot be captured: {causes.of_failed_trace(error)}")
    return Uncapturable(f"{OUR_FAULT} on its graph: {inner!r:.160}")


class _Same:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.start = tensor, tensor.data_ptr()

    def __eq__(self, other: Any) -> bool:
        return self.tensor is other.tensor and self.start == other.start


class Capture:
    """A forward's optimised graph, inside Dynamo's code for its arguments, results and side effects."""

    optimised: Optimised
    limits: tuple[float, ...]  # see draws.py
    reads_block: bool  # so that it needs a `children.Run`
    handles_errors: bool  # so that its own forward must take over if an operator fails
    undoes_edits: bool  # of what it was given, so that it can start again all the same
    narrows_cache: bool
    awaits_trial: bool  # against the block's own forward. Only one that changes nothing may have it
    is_pure: bool  # so that it changes nothing but its own layer of a cache, and draws nothing from PyTorch
    can_be_node: bool  # of a link. Beside its arguments it then reads only tensors of fixed sizes
    fault = ""  # that the trial found
    has_run = False
    last_found = 0  # by the count of its Graphs

    def __init__(
        self, name: str, style: Style, scope: dict[str, Any], calls: Calls | BlockCalls, fixes_sizes: bool
    ) -> None:
        """`scope` holds the arguments of `_enter`. Raises Uncapturable, and runs none of the forward."""
        self.narrows_cache = any(map(is_narrowed, (*scope["args"], *scope["kwargs"].values())))
        self._original, guards = _enter.__code__.replace(co_name=name), Guards()
        names: dict[str, Any] = {
            "torch": torch,
            "Uncapturable": Uncapturable,
            "__name__": __name__,
            "__builtins__": __builtins__,
        }
        watches: list[Callable[[], Check]] = []

        def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            observer = _observer_of(RootTranslator.current_tx())
            self._take(module, inputs, style, calls, observer)
            watches.append(observer.reads.finish())
            stack.enter_context(guards.collecting())  # which Dynamo makes next
            return run

        def run(*inputs: Any) -> Any:
            raise _Captured

        try:
            with _capturing(calls) as stack:
                options: Any = {"backend": backend, "fullgraph": True, "dynamic": False if fixes_sizes else None}
                torch.compile(types.FunctionType(self._original, names), **options)(**scope)
        except _Captured:
            (self._graphs_name,) = (name for name in names if name.startswith("__compiled_fn"))
            names[self._graphs_name] = self.optimised.function
        except Exception as error:
            logging.getLogger("epifuse").debug("%s was not captured", name, exc_info=True)
            raise _refusal_for(error) from None
        (entry,) = entries_of(self._original)
        self._guards, self.holds = entry.guard_manager, guards.joined(entry.guard_manager.root, names, watches[-1]())
        self.why_not = functools.partial(guards.why_not, entry.guard_manager.root)
        self.shortcuts = Shortcuts(entry.guard_manager.root, names, guards.sources)
        names = {name: _QUICK_UTILS if each is dynamo_utils else each for name, each in names.items()}
        # These only tidy `names`, which is ours, and would print errors if they ran as the interpreter exits.
        _torch.CleanupManager.instance.get(entry.code, []).clear()
        self.run = types.FunctionType(entry.code, names)
        if not self.holds(scope):
            raise Uncapturable("its trace has read other values than Python would, such as past a cache")

    def _take(self, module: fx.GraphModule, inputs: list[Any], style: Style, calls: Any, observer: Observer) -> None:
        if capture.refusal:  # which Dynamo has taken for an error that the model caught
            raise Uncapturable
        graph = module.graph
        _refuse_what_would_differ(graph, inputs)
        graph.erase_node(next(node for node in graph.nodes if node.target is torch.empty))
        observer.finish(graph)
        self.takes_same_branches = observer.branches.take_out(graph)
        calls.finish(observer.output, graph)
        placeholders, names = graph.find_nodes(op="placeholder"), observer.output.global_scope
        tensors = [each for each in placeholders if example_of(each) is not None]
        self.inputs, changes_objects = [*map(_input_of, placeholders)], observer.changes_what_it_was_given()
        for node in placeholders:
            node.meta[RESIDENT] = "local_name='module'" in repr(node.meta["grapharg"].source)
        checks_layouts = any([check_layout(node) for node in observer.asked_for_strides])  # noqa: C419
        needs = {
            "has a `try`": observer.handles_errors,
            "has a wrapped or adapted layer": calls.is_used,
            "asks for strides": checks_layouts,
        }
        need = next(filter(needs.get, needs), None)  # to start again
        self.undoes_edits = bool(need) and not can_start_again(graph) and make_undoable(graph)
        self.optimised = optimise(module, *style)
        self.limits, self.reads_block = tuple(observer.limits), calls.is_used or self.undoes_edits
        self.handles_errors, edits_nothing = observer.handles_errors, self.optimised.can_start_again
        if calls.impure and (self.optimised.draws_on or self.optimised.changes_modes or not edits_nothing):
            raise Uncapturable(f"{calls.impure}, and the block edits a tensor, changes a mode or draws at random")
        if calls.impure:
            self._inputs = reader_of(tensors, names)
        if need and not (edits_nothing or self.undoes_edits):
            raise Uncapturable(f"it {need}, and could not start again, since it may edit a tensor that it was given")
        has_effects = self.reads_block or self.limits or self.optimised.draws_on or observer.edited_objects()
        self.awaits_trial = edits_nothing and not has_effects
        has_effects = self.reads_block or self.optimised.draws_on or changes_objects
        self.is_pure = edits_nothing and not has_effects
        self.can_be_node = (
            self.is_pure and not observer.reads_whole_cache and all(each.is_plain for each in self.inputs)
        )
        if self.can_be_node:
            weights = [node for node, each in zip(placeholders, self.inputs, strict=True) if each.is_weight]
            aligned = [each for each in tensors if each not in weights and not each.meta.get(ANY_ALIGNMENT)]
            self.weights_in, self.aligned_in = reader_of(weights, names), reader_of(aligned, names)

    def run_round(self, function: Callable[..., Any], scope: dict[str, Any]) -> Any:
        """`run`, with another function in place of the graph's."""
        return types.FunctionType(self.run.__code__, self.run.__globals__ | {self._graphs_name: function})(**scope)

    def state_in(self, scope: dict[str, Any]) -> Any:
        """Changes if a child changes anything that the graph has read."""
        with _torch.without_dispatch_modes():
            return self.holds(scope) and [(_Same(each), version_of(each)) for each in self._inputs(scope)]

    def is_alive(self) -> bool:
        """Dynamo drops an entry at `torch.compiler.reset`, and when an object that its guards know by address dies."""
        entries = entries_of(self._original)
        return bool(entries) and entries[0].guard_manager is self._guards
