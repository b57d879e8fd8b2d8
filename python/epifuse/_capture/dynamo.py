"""Every use of Dynamo's insides. It makes the code and the guards; we keep them, and call them with no frame hook.

Each capture is of a new code object, so it never counts against a limit on recompiles, ours or the user's. Captures
of one name share Dynamo's memory of sizes, which is what makes a length that has changed once dynamic.
"""

import contextlib
import dis
import itertools
import logging
import random
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch import Tensor, fx
from torch._dynamo import trace_rules
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.utils import CleanupManager
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.misc import RandomVariable
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes

from epifuse._capture import draws
from epifuse._capture.calls import NODES, Calls
from epifuse._capture.children import Children, version_of
from epifuse._capture.flag import Uncapturable, capture, is_capturing
from epifuse._capture.scales import take_scales_in
from epifuse._ops.autograd import saving_plainly
from epifuse._ops.routing import PLAIN_TYPES
from epifuse._patterns.functions import function_classes
from epifuse._patterns.spelling import name_of
from epifuse._patterns.swiglu import rescaled_swiglu
from epifuse._pipeline import Optimised, optimise

_entries_of = torch._C._dynamo.eval_frame._debug_get_cache_entry_list
_dynamos_tracing_state = torch_variables.tracing_state_functions
_dynamos_call = InstructionTranslatorBase.call_function
# Its own `call_size` turns the frame hook off and on again, for each length at each call.
_QUICK_UTILS = types.SimpleNamespace(**vars(torch._dynamo.utils) | {"call_size": Tensor.size})
_one_at_a_time = threading.RLock()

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
    allowed = trace_rules._allowed_callable_ids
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

    Only our own code is told the truth, and code that asks so as to get round a ContextVar, which Dynamo cannot trace.
    """
    frame: Any = InstructionTranslator.current_tx().output.current_tx
    is_shim = any("context_var" in each.f_code.co_names for each in (frame, frame.parent) if each)
    if is_shim or str(frame.f_globals.get("__name__")).startswith(("epifuse.", "kernels.")) or not is_capturing():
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


def _call(translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    if not is_capturing():  # another thread's own torch.compile
        return _dynamos_call(translator, function, args, kwargs)
    if (context := translator.output.tracing_context) not in capture.tidying:  # Dynamo may start again
        capture.tidying[context] = _tidying(context)
    limit = None if torch.is_grad_enabled() else draws.rare_limit(translator, function)
    if limit is None:
        try:
            diverted = capture.calls.divert(translator, function, args, kwargs)
        except Uncapturable as error:
            capture.refusal = str(error)  # Dynamo passes on only a traceback
            raise
        return _dynamos_call(translator, *diverted)
    vars(translator.output).setdefault("epifuse_limits", []).append(limit)
    return translator.push(ConstantVariable.create(draws.LIKELY))


def _stays_whole(kind: Any) -> bool:
    """A Function that may need its backward stays the model's own, so that the state it reads then is that of then."""
    return torch.is_grad_enabled() or "enable_grad" in getattr(getattr(kind.forward, "__code__", None), "co_names", ())


@contextlib.contextmanager
def _capturing(calls: Calls) -> Iterator[None]:
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(torch._dynamo.config, name)}
    capture.refusal, capture.tidying = None, {}
    opaque = [rescaled_swiglu, *NODES, *filter(_stays_whole, function_classes())]
    with contextlib.ExitStack() as stack:
        for context in (
            _one_at_a_time,
            torch._dynamo.config.patch(settings),
            mock.patch.object(torch_variables, "tracing_state_functions", _tracing_state),
            mock.patch.object(InstructionTranslatorBase, "call_function", _call),
            mock.patch.object(capture, "is_open", True, create=True),
            mock.patch.object(capture, "calls", calls, create=True),
            _disable_current_modes(),
            as_single_nodes(opaque),
            saving_plainly(),
            warnings.catch_warnings(),
        ):
            stack.enter_context(context)
        warnings.simplefilter("ignore")
        stack.callback(lambda: [step() for steps in vars(capture).pop("tidying").values() for step in steps])
        stack.callback(random.setstate, random.getstate())  # Dynamo's code draws before it reaches the graph
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        yield


def _refuse_what_would_differ(graph: fx.Graph, inputs: list[Any]) -> None:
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


def _reads_through_class(code: types.CodeType) -> bool:
    steps = dis.get_instructions(code) if "__class__" in code.co_names else ()
    return any(
        first.argval == "__class__" and second.opname == "LOAD_ATTR" and not second.argval.startswith("__")
        for first, second in itertools.pairwise(steps)
    )


def _refuse_what_is_unguarded(output: Any) -> None:
    if any(isinstance(each, RandomVariable) for each in output.side_effects.id_to_variable.values()):
        raise Uncapturable("it draws from a `random.Random` of its own")
    if any(map(_reads_through_class, output.tracing_context.traced_code)):
        raise Uncapturable("it reads an attribute through `__class__`")


def _reader_of_inputs(output: Any) -> Callable[[dict[str, Any]], list[Tensor]]:
    """From a call's scope, the tensors that Dynamo's code would hand the graph."""
    sources = [each.source for each in output.graphargs if isinstance(each.example, Tensor)]
    names = [each.name() if callable(each.name) else each.name for each in sources]
    return eval(f"lambda L: [{', '.join(names)}]", {**_get_closure_vars(), "G": output.global_scope})


def _reason(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", error)
    if capture.refusal or isinstance(inner, Uncapturable):
        return capture.refusal or str(inner)
    text = (str(inner).strip() or type(inner).__name__).splitlines()[0][:160]
    return f"it cannot be captured: {text}" if inner is error else f"epifuse failed on its graph: {inner!r:.160}"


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
    fires_hooks: bool  # or does anything else that must not be done twice

    def __init__(self, name: str, exact: bool, scope: dict[str, Any], children: Children, loosens: bool) -> None:
        """`scope` holds the arguments of `_enter`. Raises Uncapturable, and runs none of the forward.

        With `loosens`, adapters' scales are read at each call.
        """
        calls = Calls(scope["module"], children, loosens)
        self._original = _enter.__code__.replace(co_name=name)
        names: dict[str, Any] = {
            "torch": torch,
            "Uncapturable": Uncapturable,
            "__name__": __name__,
            "__builtins__": __builtins__,
        }

        def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            _refuse_what_would_differ(module.graph, inputs)
            module.graph.erase_node(next(node for node in module.graph.nodes if node.target is torch.empty))
            output = InstructionTranslator.current_tx().output
            _refuse_what_is_unguarded(output)
            self.limits = tuple(vars(output).get("epifuse_limits", ()))
            if self.limits and output.random_calls:
                raise Uncapturable("it draws from `random` in more than one way")
            if not take_scales_in(module.graph):
                raise Uncapturable("it does more with an adapter's scale than multiply by it")
            for node in module.graph.nodes:
                node.meta["epifuse_pure"] = node.meta.get("epifuse_pure") or node.target in NODES
            self.optimised, self.reads_block = optimise(module, exact), calls.is_used
            self.fires_hooks = bool(calls.impure)
            if calls.impure:
                if not self.optimised.is_pure or self.optimised.draws:  # so that it could not start again
                    raise Uncapturable(
                        f"{calls.impure}, and the block edits a tensor, changes a mode or draws at random"
                    )
                self._inputs = _reader_of_inputs(output)
            return run

        def run(*inputs: Any) -> Any:
            raise _Captured

        try:
            with _capturing(calls):
                torch.compile(types.FunctionType(self._original, names), backend=backend, fullgraph=True)(**scope)
        except _Captured:
            (compiled,) = (name for name in names if name.startswith("__compiled_fn"))
            names[compiled] = self.optimised.function
        except Exception as error:
            logging.getLogger("epifuse").debug("%s was not captured", name, exc_info=True)
            raise Uncapturable(_reason(error)) from None
        (entry,) = _entries_of(self._original)
        names = {name: _QUICK_UTILS if each is torch._dynamo.utils else each for name, each in names.items()}
        # These only tidy `names`, which is ours, and would print errors if they ran as the interpreter exits.
        CleanupManager.instance.get(entry.code, []).clear()
        self._guards, self.run = entry.guard_manager, types.FunctionType(entry.code, names)
        self.holds: Callable[[dict[str, Any]], bool] = self._guards.root.check

    def state_in(self, scope: dict[str, Any]) -> Any:
        """Changes if a child changes anything that the graph has read."""
        with _disable_current_modes():
            return self.holds(scope) and [(_Same(each), version_of(each)) for each in self._inputs(scope)]

    def is_alive(self) -> bool:
        """Dynamo drops an entry at `torch.compiler.reset`, and when an object that its guards know by address dies."""
        entries = _entries_of(self._original)
        return bool(entries) and entries[0].guard_manager is self._guards
