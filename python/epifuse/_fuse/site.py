"""One block that `fuse` has taken over: runs each call, and remembers what ran."""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from epifuse._capture.flag import OUR_FAULT
from epifuse._fuse import pace, trial
from epifuse._fuse.attempt import Ran, attempt
from epifuse._fuse.checkpoint import chosen_once
from epifuse._fuse.choice import Chooser
from epifuse._fuse.refusals import Refusal
from epifuse._ops import routing
from epifuse._pipeline import Style
from epifuse._program import evaluates_on_the_cpu
from epifuse._torch import is_stream_capturing, top_saved_hooks

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture

SITE = "_epifuse_site"  # the attribute of a module that holds it
# While it is set, it runs each capture, and returns the block's result.
auditor = contextvars.ContextVar[Callable[..., Any] | None]("auditor", default=None)


class Options(NamedTuple):
    exact_in_eval: bool
    exact_in_training: bool
    replays: bool = True


Exactness = Options  # as stored pickles name it


@functools.cache
def _warn_of_our_fault() -> None:
    routing.warn(
        f"{OUR_FAULT} on a block, which runs its own forward instead. The report that `fuse` returned says why."
    )


def _must_gain() -> bool:
    return pace.is_wanted() and auditor.get() is None and not evaluates_on_the_cpu()


class Site:
    """It holds no module and no tensor, so that it serves replicas and keeps nothing alive."""

    def __init__(self, options: Options, open_children: Callable[[nn.Module, Options, str], dict[str, "Site"]]) -> None:
        self.options, self.chooser = options, Chooser([Style(exact, options.replays) for exact in options[:2]])
        self.name = ""  # in its model, for the profiler
        self.last: Ran | Refusal | None = None
        self.children: dict[str, Site] | None = None  # taken over once it has run its own forward
        self.ban: str | None = None
        self.rescales = False  # see _patterns/swiglu.py
        self._open_children = open_children
        self._paces: dict[tuple[Any, ...], pace.Pace] = collections.defaultdict(pace.Pace)

    def refuse_always(self, reason: str, children: dict[str, "Site"] | None = None) -> None:
        self.ban, self.last, self.children = reason, Refusal(reason, bool(children)), children

    def __reduce__(self) -> Any:
        """For a module whose class another library has replaced, and so copies by its own rules."""
        return Site, (self.options, self._open_children)

    def run(self, forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if trial.is_under_way.get():
            return forward(module, *args, **kwargs)
        x, hooks = pace.first_of(args, kwargs), top_saved_hooks(False)
        paced = self._paces[pace.mode_of(module.training, x)]
        self.chooser.calls += 1
        # In a CUDA graph the host's time counts for nothing.
        if (
            paced.rest > 0
            and hooks is None
            and auditor.get() is None
            and not (paced.has_lost and is_stream_capturing())
        ):
            paced.rest -= 1
            pace.spared.replays += paced.spares_replay
            self.last = paced.refusal
            return forward(module, *args, **kwargs)
        scope = {"forward": forward, "module": module, "args": args, "kwargs": kwargs}
        own = functools.partial(forward, module, *args, **kwargs)
        if hooks is not None:
            return self._run_under_hooks(hooks[0], scope, own)
        if paced.is_racing and type(x) is torch.Tensor and x.is_cuda and _must_gain() and trial.can_run_now():
            return paced.race(functools.partial(self._run_fused, paced, scope, own), own, x.device)
        return self._run_fused(paced, scope, own)

    def _choose(self, scope: dict[str, Any]) -> "Capture | Refusal":
        return Refusal(self.ban, False) if self.ban else self.chooser.choose(scope, _must_gain())

    def _run_fused(self, paced: pace.Pace, scope: dict[str, Any], own: Callable[[], Any]) -> Any:
        args, kwargs = scope["args"], scope["kwargs"]
        choice = self._choose(scope)
        if isinstance(choice, Refusal):
            paced.note_refusal(choice)
            return self._run_own(choice, scope["module"], own)
        if audit := auditor.get():
            return audit(self, choice, {**scope, "args": args, "kwargs": kwargs}, own)
        result = self.run_capture(choice, scope, own)
        if not isinstance(ran := self.last, Ran):
            paced.call_off_race()
            return result
        paced.note_run(choice.optimised, ran.is_replay)
        if choice.awaits_trial and trial.can_run_now():
            result = trial.checked(choice, result, own)
            self.last = Refusal(choice.fault) if choice.fault else self.last
        return result

    def _run_under_hooks(self, pack: Any, scope: dict[str, Any], own: Callable[[], Any]) -> Any:
        """A checkpoint counts what is saved, so a block cannot start again, and a recompute must do as before."""

        def choose() -> tuple[int, "Capture | Refusal"]:
            choice = self._choose(scope)
            if not isinstance(choice, Refusal) and choice.handles_errors:
                choice = Refusal("it has a `try`, and could not start again while hooks see what it saves")
            return routing.forced.code, choice

        unfused: tuple[int, Capture | Refusal] = routing.forced.code, Refusal("it was not fused in the forward pass")
        route, choice = chosen_once(pack, self, choose, unfused)
        if isinstance(choice, Refusal):
            return self._run_own(choice, scope["module"], own)
        self.chooser.narrow_cache(scope)  # which a recompute has not done
        with routing.force(route) if route != routing.forced.code else contextlib.nullcontext():
            return self.run_capture(choice, scope, own, may_give_up=False)

    def run_capture(self, capture: "Capture", scope: dict[str, Any], own: Callable[[], Any], **options: Any) -> Any:
        if capture.has_run:
            outcome, result = attempt(capture, scope, **options)
        else:
            capture.has_run = True
            with self.chooser.costs.first_run(scope["module"]):
                outcome, result = attempt(capture, scope, **options)
        if isinstance(outcome, Ran):
            self.last = outcome
            return result
        if outcome.is_lasting:
            self.chooser.surprises[capture] = outcome.reason
        with outcome.replaying:
            return self._run_own(Refusal(outcome.reason, outcome.is_lasting), scope["module"], own)

    def _run_own(self, refusal: Refusal, module: nn.Module, own: Callable[[], Any]) -> Any:
        self.last = refusal
        if refusal.tries_children and self.children is None:
            self.children = self._open_children(module, self.options, self.name)
        try:
            result = own()
        except Exception:
            self.chooser.forget(refusal)
            raise
        if refusal.reason.startswith(OUR_FAULT):
            _warn_of_our_fault()
        return result
