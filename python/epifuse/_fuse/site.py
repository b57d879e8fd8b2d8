"""One module that `fuse` has taken over: chooses how each call runs, runs it, and remembers what ran."""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from epifuse import _torch
from epifuse._capture import kv_cache
from epifuse._capture.children import Children, Opaque, child_at, children_of, treatment_of
from epifuse._capture.flag import OUR_FAULT
from epifuse._fuse import trial
from epifuse._fuse.attempt import Ran, attempt
from epifuse._fuse.checker import Checker
from epifuse._fuse.checkpoint import chosen_once
from epifuse._fuse.graphs import Graphs, graphs_of, kind_of_call
from epifuse._ops import routing
from epifuse._pipeline import Style
from epifuse._program import generates_on
from epifuse._replay.recordable import process_obstacle
from epifuse._torch import count_dispatch_modes, top_saved_hooks, tree_leaves

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture

NO_GAIN = "it has nothing that we run faster"
_MOST_CAPTURES = 8  # by one module, for one kind of call. It earns another after so many calls, then twice as many
_CALLS_FOR_A_CAPTURE = 1024
_CALLS_BETWEEN_LOOKS = 64
_PATIENCE, _REST = 4, 16  # after so many calls with no graph to run, only one in so many looks for one
_WIDE, _FEW_ROWS = 1024, 8

# While it is set, it runs each capture, and returns the block's result.
auditor = contextvars.ContextVar[Callable[..., Any] | None]("auditor", default=None)


class Options(NamedTuple):
    exact_in_eval: bool
    exact_in_training: bool
    replays: bool = True


Exactness = Options  # as stored pickles name it


class Refusal(NamedTuple):
    reason: str
    tries_children: bool = True
    call: tuple[Any, ...] | None = None  # if it has just been noted for this kind of call
    capture: "Capture | None" = None
    is_lasting: bool = False


@functools.cache
def lack_of_support() -> str | None:
    """Warns once, if this PyTorch cannot be captured with."""
    names = _torch.lacking_for_capture()
    if names:
        routing.warn(
            f"epifuse runs plain PyTorch, because PyTorch {torch.__version__} has no {names}. Upgrade epifuse."
        )
    return names and f"this PyTorch has no {names}"


@functools.cache
def _warn_of_our_fault() -> None:
    routing.warn(
        f"{OUR_FAULT} on a block, which runs its own forward instead. The report that `fuse` returned says why."
    )


def _watcher() -> str | None:
    """What would miss the operators that we fuse."""
    if routing.wants_definitions() or _torch.is_fx_tracing():
        return "the reference route was asked for, or it is being traced or transformed"
    if _torch.has_global_hooks():
        return "there are global hooks"
    # Those of selective checkpointing get to see our products.
    is_watched = count_dispatch_modes() and not all(
        type(each) in _torch.CHECKPOINT_MODES for each in _torch.dispatch_modes()
    )
    modes = _torch.count_function_modes() and _torch.function_modes()
    if is_watched or (modes and not all(type(mode) is _torch.DeviceContext for mode in modes)):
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

    def __init__(self, options: Options, open_children: Callable[[nn.Module, Options], dict[str, "Site"]]) -> None:
        self.options = options
        self._styles = [Style(exact, options.replays) for exact in options[:2]]  # by the module's `training`
        self.last: Ran | Refusal | None = None
        self.children: dict[str, Site] | None = None  # taken over once it has run its own forward
        self.ban: str | None = None
        self.rescales = False  # see _patterns/swiglu.py
        self._open_children = open_children
        self._graphs: Graphs | None = None
        self._checker = Checker()
        self._captures: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self._refusals: dict[tuple[Any, ...], str] = {}
        self._surprises: dict[Capture, str] = {}
        self._calls = self._refused_calls = 0
        self._idle_calls = 0
        self._idle_mode: tuple[bool, bool] | None = None
        self._special: list[str] = []  # the children that were last found to need a treatment
        self._indexed_child: str | None = None

    def refuse_always(self, reason: str, children: dict[str, "Site"] | None = None) -> None:
        self.ban, self.last, self.children = reason, Refusal(reason, bool(children)), children

    def __reduce__(self) -> Any:
        """For a module whose class another library has replaced, and so copies by its own rules."""
        return Site, (self.options, self._open_children)

    def run(self, forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hooks, mode = top_saved_hooks(False), (module.training, torch.is_grad_enabled())
        self._calls += 1
        self._idle_calls = self._idle_calls + 1 if mode == self._idle_mode else 0
        if (hooks is None and self._idle_calls > _PATIENCE and self._idle_calls % _REST) or trial.is_under_way.get():
            return forward(module, *args, **kwargs)
        scope = {"forward": forward, "module": module, "args": args, "kwargs": kwargs}
        own = functools.partial(forward, module, *args, **kwargs)
        if hooks is not None:
            return self._run_under_hooks(hooks[0], scope, own)
        choice = self.choose(scope)
        self._idle_mode = mode if isinstance(choice, Refusal) and choice.is_lasting else None
        if isinstance(choice, Refusal):
            return self._run_own(choice, module, own)
        if audit := auditor.get():
            return audit(self, choice, {**scope, "args": args, "kwargs": kwargs}, own)
        result = self.run_capture(choice, scope, own)
        if choice.awaits_trial and isinstance(self.last, Ran) and trial.can_run_now():
            result = trial.checked(choice, result, own)
            self.last = Refusal(choice.fault) if choice.fault else self.last
        return result

    def _run_under_hooks(self, pack: Any, scope: dict[str, Any], own: Callable[[], Any]) -> Any:
        """A checkpoint counts what is saved, so a block cannot start again, and a recompute must do as before."""

        def choose() -> tuple[int, "Capture | Refusal"]:
            choice = self.choose(scope)
            if not isinstance(choice, Refusal) and choice.handles_errors:
                choice = Refusal("it has a `try`, and could not start again while hooks see what it saves")
            return routing.forced.code, choice

        unfused: tuple[int, Capture | Refusal] = routing.forced.code, Refusal("it was not fused in the forward pass")
        route, choice = chosen_once(pack, self, choose, unfused)
        if isinstance(choice, Refusal):
            return self._run_own(choice, scope["module"], own)
        self.narrow_cache(scope)  # which a recompute has not done
        with routing.force(route) if route != routing.forced.code else contextlib.nullcontext():
            return self.run_capture(choice, scope, own, may_give_up=False)

    def run_capture(
        self, capture: "Capture", scope: dict[str, Any], own: Callable[[], Any], may_give_up: bool = True
    ) -> Any:
        outcome, result = attempt(capture, scope, may_give_up)
        if isinstance(outcome, Ran):
            self.last = outcome
            return result
        if outcome.is_lasting:
            self._surprises[capture] = outcome.reason
        with outcome.replaying:
            return self._run_own(Refusal(outcome.reason, outcome.is_lasting), scope["module"], own)

    def _run_own(self, refusal: Refusal, module: nn.Module, own: Callable[[], Any]) -> Any:
        self.last = refusal
        if refusal.tries_children and self.children is None:
            self.children = self._open_children(module, self.options)
        try:
            result = own()
        except Exception:
            if self._graphs and refusal.call:  # it was this input that could not be captured, and not the module
                self._refusals.pop(refusal.call, None)
                self._graphs.refusals.pop(refusal.call, None)
            raise
        if refusal.reason.startswith(OUR_FAULT):
            _warn_of_our_fault()
        return result

    def choose(self, scope: dict[str, Any]) -> "Capture | Refusal":
        """May narrow a cache in `scope`. It runs none of the model, so whatever it raises is ours."""
        if self.ban:
            return Refusal(self.ban, False)
        try:
            if problem := lack_of_support() or _watcher():
                return Refusal(problem, False)
            if not count_dispatch_modes():
                return self._choose(scope)
            with _torch.without_dispatch_modes():
                return self._choose(scope)
        except Exception as error:
            return Refusal(f"{OUR_FAULT} on it: {error!r:.160}", False, is_lasting=True)

    def _choose(self, scope: dict[str, Any]) -> "Capture | Refusal":
        module, args, kwargs = scope["module"], scope["args"], scope["kwargs"]
        problem = _input_problem(args[0] if args else next(iter(kwargs.values()), None))
        if problem:
            return Refusal(problem, False)
        children = self._treatments(module) if self._special else ()
        if problem := _obstacle_in(children):
            return Refusal(problem)
        call = (*kind_of_call(module, self._styles[module.training], args, kwargs), children)
        graphs = self._graphs or self._look_again(module)
        if problem := self.narrow_cache(scope):
            return Refusal(problem)
        if problem := self._refusal(graphs, call, module):
            return Refusal(problem, is_lasting=True)
        capture: Capture | str | None = graphs.find(call, scope, self._checker)
        if capture is None:
            call = (*call[:-1], children_of(module))
            capture = self._capture(call, scope)
        if isinstance(capture, str):
            return Refusal(capture, call=call)
        if problem := capture.fault or self._surprises.get(capture):
            return Refusal(problem)
        if not (capture.optimised.rewrites or capture.optimised.programs):
            return Refusal(NO_GAIN, False, capture=capture, is_lasting=True)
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
        if known := graphs.find(call, scope, self._checker) or graphs.refusal(call):
            return known
        if self._captures[call] >= _MOST_CAPTURES + (self._calls // _CALLS_FOR_A_CAPTURE).bit_length():
            return f"what it reads has changed more than {_MOST_CAPTURES} times"
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            return "it has a lazy layer, which has yet to draw its weights"
        if problem := graphs.make_room(call):
            return problem
        for device in {
            each.device for each in tree_leaves((scope["args"], scope["kwargs"])) if isinstance(each, Tensor)
        }:
            # Here, where their warnings are not silenced.
            if generates_on(device) and device.type == "cuda" and self.options.replays:
                process_obstacle()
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

    def narrow_cache(self, scope: dict[str, Any]) -> str | None:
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
