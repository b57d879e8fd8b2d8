"""A program as the C++ runner has it."""

import contextlib
import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse import _native
from epifuse._ops import routing
from epifuse._ops.failures import call_native
from epifuse._ops.operators import uncounted
from epifuse._program.builder import Step
from epifuse._torch import handle_of, without_dispatch_modes

STAGE = "int program, int stage, Tensor[] inputs, int[] sizes"
library = torch.library.Library("epifuse_program", "DEF")
_WHOLE = "int program, Tensor[] inputs, int[] sizes, int route"
library.define(f"run({_WHOLE}) -> Tensor[]")
library.define("hand_over(Tensor[] inputs) -> ()")
library.define(f"compile_side_by_side({_WHOLE}) -> ()")
library.define(f"run_unproved({STAGE}) -> Tensor[]")
_RUN, _HAND_OVER, _COMPILE, _RUN_UNPROVED = (
    handle_of(getattr(torch.ops.epifuse_program, name).default)
    for name in ("run", "hand_over", "compile_side_by_side", "run_unproved")
)


def array_of(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


def raise_problem(problem: str | None) -> None:
    if problem:
        raise RuntimeError(problem)


def hand_over(inputs: list[Tensor]) -> None:
    """The last of this thread's next launch. It empties the list, so that each can go after its last reader."""
    call_native(_HAND_OVER, (inputs,))
    inputs.clear()


class Native:
    """Owns a runner."""

    def __init__(self, home: torch.device | None = None) -> None:
        """`home` is for the stages that have no input."""
        self.address = _native.library.epifuse_program_new(home.index if home and home.type == "cuda" else -1)
        self.handle = ctypes.c_void_p(self.address)
        weakref.finalize(self, _native.library.epifuse_program_delete, self.handle)

    def add(self, steps: Sequence[Step]) -> None:
        for name, dtype, inputs, sizes, scalars in steps:
            problem = _native.ask(
                "program_add",
                self.handle,
                name.encode(),
                str(dtype).removeprefix("torch.").encode(),
                array_of(ctypes.c_int, [len(inputs), len(sizes), len(scalars)]),
                array_of(ctypes.c_int, inputs),
                array_of(ctypes.c_int64, [number for size in sizes for number in size]),
                array_of(ctypes.c_double, scalars),
            )
            raise_problem(problem)

    def cut_into_stages(self, outputs: Sequence[int]) -> int:
        """Returns how many there are."""
        return _native.library.epifuse_program_finish(self.handle, array_of(ctypes.c_int, outputs), len(outputs))

    def launch(self, inputs: Sequence[Tensor], sizes: Sequence[int], route: int = routing.AUTO) -> list[Tensor]:
        return call_native(_RUN, (self.address, inputs, sizes, route))

    def compile_side_by_side(self, inputs: Sequence[Tensor], sizes: Sequence[int], route: int) -> None:
        with contextlib.suppress(Exception), uncounted(), without_dispatch_modes():  # the run meets any error again
            call_native(_COMPILE, (self.address, inputs, sizes, route))

    def run_unproved(self, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        return call_native(_RUN_UNPROVED, (self.address, stage, inputs, sizes))

    def describe(self, source: bool = False) -> str:
        return str(_native.ask("program_describe", self.handle, source))

    def compile(self, capability: int) -> int:
        """Compiles the kernels of the last run for a GPU that need not be here. Returns how many there are."""
        count = ctypes.c_int()
        raise_problem(_native.ask("program_compile", self.handle, capability, ctypes.byref(count)))
        return count.value
