"""One run of a capture. If it cannot go on, all that it did is undone, and the block's own forward takes over."""

import contextlib
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from epifuse import _native
from epifuse._capture import kv_cache
from epifuse._capture.children import Run, Surprise, running
from epifuse._capture.draws import draws_as_likely
from epifuse._program.runner import left_to_pytorch

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture


class Ran(NamedTuple):
    capture: "Capture"
    kernels: int  # a bit for each of _native.KERNELS
    gemm_obstacle: bytes | None
    left: tuple[str, ...]  # why generated kernels did not run

    @property
    def is_replay(self) -> bool:
        return bool(self.kernels >> len(_native.KERNELS))

    @property
    def kernel_names(self) -> list[str]:
        return [name for bit, name in enumerate(_native.KERNELS) if self.kernels >> bit & 1]

    def as_replay(self, is_replay: bool) -> "Ran":
        bit = 1 << len(_native.KERNELS)
        return self._replace(kernels=self.kernels & bit - 1 | bit * is_replay)


class GivenUp(NamedTuple):
    reason: str
    is_lasting: bool  # so that this capture would do the same again
    replaying: contextlib.AbstractContextManager[None]  # in which the own forward must run, so that no hook fires twice


def _generators_on(devices: set[torch.device]) -> list[torch.Generator]:
    """Inside a CUDA graph capture a generator cannot be read, and nothing survives an error."""
    gpus = [each.index for each in devices if each.type == "cuda" and not torch.cuda.is_current_stream_capturing()]
    on_cpu = [torch.default_generator] * any(each.type == "cpu" for each in devices)
    return [*on_cpu, *(torch.cuda.default_generators[index] for index in gpus)]


def attempt(
    capture: "Capture", scope: dict[str, Any], may_give_up: bool = True, function: Callable[..., Any] | None = None
) -> tuple[Ran | GivenUp, Any]:
    """What happened, and the block's result. Unless it `may_give_up`, an operator's error is raised.

    `function` runs in place of the graph's.
    """
    optimised, library = capture.optimised, _native.library
    states = [(each, each.get_state()) for each in _generators_on(optimised.draws_on)] if optimised.draws_on else ()
    pythons_state = random.getstate() if capture.limits else None
    trains, run, outer = torch.is_grad_enabled(), None, None
    if capture.reads_block:
        run, outer = Run(scope["module"], lambda: capture.state_in(scope)), vars(running).get("run")
        running.run = run
    library.epifuse_take_recent_kernels()
    left_to_pytorch.reasons = ()
    try:
        if not capture.limits or draws_as_likely(capture.limits):
            result = capture.run_round(function, scope) if function else capture.run(**scope)
            if capture.narrows_cache:
                kv_cache.write_back((*scope["args"], *scope["kwargs"].values()))
                result = kv_cache.widened(result)
            kernels, obstacle = library.epifuse_take_recent_kernels(), library.epifuse_last_obstacle()
            return Ran(capture, kernels, obstacle, left_to_pytorch.reasons), result
        reason, is_lasting = "it drew a rare branch", False
    except Surprise as error:
        reason, is_lasting = str(error), True
    except Exception as error:
        if not (may_give_up and (optimised.can_start_again or capture.undoes_edits)):
            raise
        # If the fault is the model's, its forward now raises it, or catches it.
        reason, is_lasting = f"its graph raised {type(error).__name__}: {error}", False
    finally:
        if run is not None:
            running.run = outer  # type: ignore[assignment]
    torch.set_grad_enabled(trains)
    if run is not None:
        run.undo_edits()
    for generator, state in states:
        generator.set_state(state)
    if pythons_state:
        random.setstate(pythons_state)
    return GivenUp(reason, is_lasting, run.replaying() if run else contextlib.nullcontext()), None
