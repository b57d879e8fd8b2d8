"""One module that `fuse` has taken over: chooses how each call runs, runs it, and remembers what ran."""

import collections
import contextlib
import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _hooks
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

from epifuse import _native
from epifuse._capture import kv_cache
from epifuse._capture.children import Children, Opaque, Run, Surprise, child_at, children_of, running, treatment_of
from epifuse._capture.draws import draws_as_likely
from epifuse._fuse.checkpoint import chosen_once
from epifuse._fuse.graphs import Graphs, graphs_of, kind_of_call
from epifuse._ops import routing
from epifuse._ops.autograd import top_saved_hooks
from epifuse._program import generates_on
from epifuse._program.runner import left_to_pytorch

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture

NO_GAIN = "it has nothing that we run faster"
_MOST_CAPTURES = 8  # by one module, for one kind of call
_CALLS_BETWEEN_LOOKS = 64
_PATIENCE, _REST = 4, 16  # after so many calls with no graph to run, only one in so many looks for one
_CHECKPOINT_MODES = (_CachingTorchDispatchMode, _CachedTorchDispatchMode)  # which get to see our products
_WIDE, _FEW_ROWS = 1024, 8

# While it is set, it runs each capture in place of `Site.run_capture`.
auditor = contextvars.ContextVar[Callable[..., Any] | None]("auditor", default=None)


class Exactness(NamedTuple):
    in_eval: bool
    in_training: bool


class Refusal(NamedTuple):
    reason: str
    tries_children: bool = True
    call: tuple[Any, ...] | None = None  # if it has just been noted for this kind of call
    capture: "Capture | None" = None
    is_lasting: bool = False


class Ran(NamedTuple):
    capture: "Capture"
    kernels: int  # a bit for each of _native.KERNELS
    gemm_obstacle: bytes | None
    left: tuple[str, ...]  # why generated kernels did not run


def _watcher() -> str | None:
    """What would miss the operators that we fuse."""
    if routing.wants_definitions():
        return "the reference route was asked for, or it is being traced or transformed"
    if (
        _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
    ):
        return "there are global hooks"
    modes = torch._C._len_torch_function_stack() and torch.overrides._get_current_function_mode_stack()
    is_watched = torch._C._len_torch_dispatch_stack() and not all(
        type(mode) in _CHECKPOINT_MODES for mode in _get_current_dispatch_mode_stack()
    )
    if is_watched or (modes and not all(type(mode) is DeviceContext for mode in modes)):
        return "a mode is watching PyTorch's operators"
    return None


def _input_problem(x: Any) -> str | None:
    if not isinstance(x, Tensor):
        return None
    if not (routing.has_kernels(x.get_device()) if x.is_cuda else x.is_cpu and routing.has_kernels(-1)):
        return f"we have no kernels for {x.device}"
    # On a few wide rows cuBLAS is fastest, and reaching it through our Python costs more than fusing saves.
    width = x.shape[1 if x.ndim == 4 else -1] if x.is_cuda and x.ndim > 1 else 0  # an image has its channels second
    if width >= _WIDE and x.numel() <= _FEW_ROWS * width and (torch.is_grad_enabled() or not generates_on(x.device)):
        return "on so few rows the host is the limit"
    return None


def _obstacle_in(children: Children) -> str | None:
    for path, treatment in children:
        if isinstance(treatment, Opaque) and not treatment.is_linear:
            return f"{path} has {treatment.what}"
    return None


class Site:
    """It holds no module and no tensor, so that it serves replicas and keeps nothing alive."""

    def __init__(
        self, exactness: Exactness, open_children: Callable[[nn.Module, Exactness], dict[str, "Site"]]
    ) -> None:
        self.exactness = exactness
        self.last: Ran | Refusal | None = None
        self.children: dict[str, Site] | None = None  # taken over once it has run its own forward
        self.ban: str | None = None
        self.rescales = False  # see _patterns/swiglu.py
        self._open_children = open_children
        self._graphs: Graphs | None = None
        self._captures: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self._refusals: dict[tuple[Any, ...], str] = {}
        self._surprises: dict[Capture, str] = {}
        self._refused_calls = 0
        self._idle_calls = 0
        self._idle_mode: tuple[bool, bool] | None = None
        self._special: list[str] = []  # the children that were last found to need a treatment
        self._indexed_child: str | None = None

    def refuse_always(self, reason: str) -> None:
        self.ban, self.last = reason, Refusal(reason, False)

    def __reduce__(self) -> Any:
        """For a module whose class another library has replaced, and so copies by its own rules."""
        return Site, (self.exactness, self._open_children)

    def run(self, forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hooks, mode = top_saved_hooks(False), (module.training, torch.is_grad_enabled())
        self._idle_calls = self._idle_calls + 1 if mode == self._idle_mode else 0
        if hooks is None and self._idle_calls > _PATIENCE and self._idle_calls % _REST:
            return forward(module, *args, **kwargs)
        scope = {"forward": forward, "module": module, "args": args, "kwargs": kwargs}
        if hooks is None:
            choice = self.choose(scope)
            self._idle_mode = mode if isinstance(choice, Refusal) and choice.is_lasting else None
        else:
            unfused: tuple[int, Capture | Refusal] = (
                routing.forced.code,
                Refusal("it was not fused in the forward pass"),
            )
            route, choice = chosen_once(hooks[0], self, lambda: (routing.forced.code, self.choose(scope)), unfused)
            if not isinstance(choice, Refusal):
                self._narrow_cache(scope)  # which a recompute has not done
                with routing.force(route) if route != routing.forced.code else contextlib.nullcontext():
                    return self.run_capture(choice, scope)
        if not isinstance(choice, Refusal):
            try:
                audit = auditor.get()
                return audit(self, choice, scope, args, kwargs) if audit else self.run_capture(choice, scope)
            except Exception as error:
                if not choice.optimised.is_pure or choice.fires_hooks or isinstance(error, torch.OutOfMemoryError):
                    raise
                # If the fault is the model's, its forward now raises it, or catches it.
                choice = Refusal(f"its graph raised {type(error).__name__}: {error}", False)
        return self._run_own(choice, forward, module, args, kwargs)

    def run_capture(self, capture: "Capture", scope: dict[str, Any]) -> Any:
        library = _native.library
        library.epifuse_take_recent_kernels()
        left_to_pytorch.reasons = ()
        if capture.reads_block:
            run, outer = Run(scope["module"], lambda: capture.state_in(scope)), vars(running).get("run")
            try:
                running.run = run
                result = capture.run(**scope)
            except Surprise as error:
                return self._start_again(capture, scope, run, error)
            finally:
                running.run = outer  # type: ignore[assignment]
        else:
            result = capture.run(**scope)
        self.last = Ran(
            capture, library.epifuse_take_recent_kernels(), library.epifuse_last_obstacle(), left_to_pytorch.reasons
        )
        return result

    def _start_again(self, capture: "Capture", scope: dict[str, Any], run: Run, error: Surprise) -> Any:
        """The block's own forward takes over, and no hook fires twice."""
        self._surprises[capture] = str(error)
        if not capture.optimised.is_pure or capture.optimised.draws:
            raise RuntimeError(
                f"{error}. The block edits a tensor or draws at random, so it cannot start again"
            ) from None
        with run.replaying():
            return self._run_own(
                Refusal(str(error)),
                scope["forward"],
                scope["module"],
                *kv_cache.widened(scope["args"], scope["kwargs"]),
            )

    def _run_own(self, refusal: Refusal, forward: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.last = refusal
        if refusal.tries_children and self.children is None:
            self.children = self._open_children(module, self.exactness)
        try:
            return forward(module, *args, **kwargs)
        except Exception:
            if self._graphs and refusal.call:  # it was this input that could not be captured, and not the module
                self._refusals.pop(refusal.call, None)
                self._graphs.refusals.pop(refusal.call, None)
            raise

    def choose(self, scope: dict[str, Any]) -> "Capture | Refusal":
        """May narrow a cache in `scope`. It runs none of the model, so whatever it raises is ours."""
        try:
            problem = self.ban or _watcher()
            if problem:
                return Refusal(problem, False)
            if not torch._C._len_torch_dispatch_stack():
                return self._choose(scope)
            with _disable_current_modes():
                return self._choose(scope)
        except Exception as error:
            return Refusal(f"epifuse failed on it: {error!r:.160}", False, is_lasting=True)

    def _choose(self, scope: dict[str, Any]) -> "Capture | Refusal":
        module, args, kwargs = scope["module"], scope["args"], scope["kwargs"]
        problem = _input_problem(args[0] if args else next(iter(kwargs.values()), None))
        if problem:
            return Refusal(problem, False)
        children = self._treatments(module) if self._special else ()
        if problem := _obstacle_in(children):
            return Refusal(problem)
        call = (*kind_of_call(module, self.exactness[module.training], args, kwargs), children)
        graphs = self._graphs or self._look_again(module)
        if problem := self._narrow_cache(scope):
            return Refusal(problem)
        if problem := self._refusal(graphs, call, module):
            return Refusal(problem, is_lasting=True)
        capture: Capture | str | None = graphs.find(call, scope)
        if capture is None:
            call = (*call[:-1], children_of(module))
            capture = self._capture(call, scope)
        if isinstance(capture, str):
            return Refusal(capture, call=call)
        if capture in self._surprises:
            return Refusal(self._surprises[capture])
        if not (capture.optimised.rewrites or capture.optimised.programs):
            return Refusal(NO_GAIN, False, capture=capture, is_lasting=True)
        if capture.limits and not draws_as_likely(capture.limits):
            return Refusal("it drew a rare branch", False)
        return capture

    def _look_again(self, module: nn.Module) -> Graphs:
        """A module of another make, as after an adapter or a quantiser, starts afresh."""
        graphs = graphs_of(module)
        if graphs is not self._graphs:
            self._graphs, self._indexed_child = graphs, kv_cache.indexed_child(module)
            self._refusals, self._refused_calls, self._captures = {}, 0, collections.Counter()
        return graphs

    def _refusal(self, graphs: Graphs, call: tuple[Any, ...], module: nn.Module) -> str | None:
        reason = self._refusals.get(call) or graphs.refusal(call)
        if reason:
            self._refused_calls += 1
            if self._refused_calls % _CALLS_BETWEEN_LOOKS == 1 and self._look_again(module) is not graphs:
                return None
        return reason

    def _capture(self, call: tuple[Any, ...], scope: dict[str, Any]) -> "Capture | str":
        module, children = scope["module"], call[-1]
        self._special = [path for path, _ in children]
        if problem := _obstacle_in(children):
            return problem
        graphs = self._look_again(module)
        if known := graphs.find(call, scope) or graphs.refusal(call):
            return known
        if self._captures[call] >= _MOST_CAPTURES:
            return f"what it reads has changed more than {_MOST_CAPTURES} times"
        for device in {
            each.device for each in tree_leaves((scope["args"], scope["kwargs"])) if isinstance(each, Tensor)
        }:
            generates_on(device)  # here, where its warning is not silenced
        capture = graphs.add(call, scope, children)
        if isinstance(capture, str):
            self._refusals[call] = capture
        else:
            self._captures[call] += 1
        return capture

    def _treatments(self, module: nn.Module) -> Children:
        """Guards notice a child that comes to need one."""
        found = ((path, treatment_of(child_at(module, path))) for path in self._special)
        return tuple([(path, treatment) for path, treatment in found if treatment])

    def _narrow_cache(self, scope: dict[str, Any]) -> str | None:
        if self._indexed_child is None:
            return None
        kind, index = kv_cache.cache_class(), getattr(child_at(scope["module"], self._indexed_child), "layer_idx", None)
        args, kwargs = list(scope["args"]), dict(scope["kwargs"])
        for holder, places in (args, range(len(args))), (kwargs, list(kwargs)):
            for place in places:
                if isinstance(holder[place], kind):
                    holder[place] = kv_cache.own_layer(holder[place], index) if isinstance(index, int) else None
                    if holder[place] is None:
                        return "its cache cannot be taken layer by layer"
        scope.update(args=tuple(args), kwargs=kwargs)
        return None
