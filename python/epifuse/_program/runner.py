"""A program as the C++ runner has it, and the stages that the runner hands back."""

import abc
import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from epifuse import _native
from epifuse._ops import failures, routing
from epifuse._ops.blas import tell_conditions
from epifuse._patterns.spelling import function_of
from epifuse._program import proof
from epifuse._program.builder import Builder
from epifuse._program.definition import eager_graph

_STAGE = "int program, int stage, Tensor[] inputs, int[] sizes"
SUMS = {"layer_norm", "rms_norm", "group_norm", "mean", "sum"}
_GEMMS = {"call mlp", "call multi_linear"}
# By their names, since releases add to them.
_SETTABLE = [name[4:] for name in dir(torch._C) if name.startswith("_set_cudnn_") and "tf32" not in name]
_CUDNN_SETTINGS = [getattr(torch._C, f"_get{name}") for name in _SETTABLE if hasattr(torch._C, f"_get{name}")]
_CUDNN_SETTINGS.append(torch.are_deterministic_algorithms_enabled)
_library = torch.library.Library("epifuse_program", "DEF")
_library.define("run(int program, Tensor[] inputs, int[] sizes, int route) -> Tensor[]")
_library.define(f"run_unproved({_STAGE}) -> Tensor[]")
_library.define(f"in_python({_STAGE}, str reason) -> Tensor[]")
_library.define(f"prove({_STAGE}) -> str")
_RUN, _call_boxed = torch.ops.epifuse_program.run.default._handle, torch._C._dispatch_call_boxed
_by_address = weakref.WeakValueDictionary[int, "Native"]()


class _Left(threading.local):
    reasons: tuple[str, ...] = ()
    error: BaseException | None = None  # which C++ could not carry whole


left_to_pytorch = _Left()


def array_of(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


def raise_problem(problem: str | None) -> None:
    if problem:
        raise RuntimeError(problem)


class Native(abc.ABC):
    """Owns a runner, and answers when that hands a stage back."""

    def __init__(self) -> None:
        self.address = _native.library.epifuse_program_new()
        self.handle = ctypes.c_void_p(self.address)
        self.last_reason = ""  # why a stage was last left to PyTorch
        weakref.finalize(self, _native.library.epifuse_program_delete, self.handle)
        _by_address[self.address] = self

    @abc.abstractmethod
    def eager(self, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]: ...

    @abc.abstractmethod
    def prove(self, ours: proof.Stage, eager: proof.Stage, stage: int, inputs: Sequence[Tensor]) -> str: ...

    def launch(self, inputs: Sequence[Tensor], sizes: Sequence[int], route: int = routing.AUTO) -> list[Tensor]:
        results = _call_boxed(_RUN, self.address, inputs, sizes, route)
        if left_to_pytorch.error is not None:
            error, left_to_pytorch.error = left_to_pytorch.error, None
            _native.ask("take_failure")
            raise error
        if failures.pending.value:
            failures.raise_failure()
        return results

    def describe(self, source: bool = False) -> str:
        return str(_native.ask("program_describe", self.handle, source))

    def compile(self, capability: int) -> int:
        """Compiles the kernels of the last run for a GPU that need not be here. Returns how many there are."""
        count = ctypes.c_int()
        raise_problem(_native.ask("program_compile", self.handle, capability, ctypes.byref(count)))
        return count.value


class Program(Native):
    """Once finished, it takes the graph's symbols and then the builder's inputs, and returns the outputs' values."""

    def __init__(self, builder: Builder) -> None:
        super().__init__()
        for name, dtype, inputs, sizes, scalars in builder.steps:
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
        self.symbols, self.sizes_of = len(builder.symbols.nodes), builder.symbols.function(builder.sizes)
        self._has_half = any(step.dtype == torch.float16 for step in builder.steps)
        self._has_gemm = builder.device.type == "cuda" and any(step.name in _GEMMS for step in builder.steps)
        self._functions: dict[int, Callable[..., Any]] = {}

    def finish(self, builder: Builder, outputs: Sequence[int]) -> None:
        count = _native.library.epifuse_program_finish(self.handle, array_of(ctypes.c_int, outputs), len(outputs))
        stages = [[self._stage_list(stage, which, len(builder.steps)) for which in range(3)] for stage in range(count)]
        self._graphs = [eager_graph(builder, nodes, inputs, results) for nodes, inputs, results in stages]
        self._sums = [any(builder.steps[each].name in SUMS for each in stage[0]) for stage in stages]
        self._approvers = {
            at: builder.approvers[ids[0]] for at, (ids, *_) in enumerate(stages) if ids[0] in builder.approvers
        }

    def _stage_list(self, stage: int, which: int, most: int) -> list[int]:
        ids = (ctypes.c_int * (4 * most))()
        return ids[: _native.library.epifuse_program_stage(self.handle, stage, which, ids)]

    def run(self, *arguments: Any) -> Sequence[Tensor]:
        route = routing.forced.code or (routing.PORTABLE if self._has_half and routing.sums_in_half() else routing.AUTO)
        sizes = self.sizes_of(*arguments[: self.symbols])
        if self._has_gemm:
            tell_conditions()
        if self._approvers:
            sizes.append(hash(tuple([setting() for setting in _CUDNN_SETTINGS])))
        return self.launch(arguments[self.symbols :], sizes, route)

    def eager(self, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        if stage not in self._functions:
            self._functions[stage] = function_of(self._graphs[stage])
        return self._functions[stage](*sizes[: self.symbols], *inputs)

    def prove(self, ours: proof.Stage, eager: proof.Stage, stage: int, inputs: Sequence[Tensor]) -> str:
        if stage in self._approvers:
            return proof.verdict(lambda _: "" if self._approvers[stage](*inputs) else "no", inputs[0].device)
        return proof.prove_exact(ours, eager, inputs, self._sums[stage])

    def backward_reasons(self) -> list[str]:
        """Why any backward pass was left to PyTorch."""
        return []


def _in_python(address: int, stage: int, inputs: list[Tensor], sizes: list[int], reason: str) -> list[Tensor]:
    if reason and reason not in left_to_pytorch.reasons[-8:]:
        left_to_pytorch.reasons = (*left_to_pytorch.reasons[-8:], reason)
    program = _by_address[address]
    program.last_reason = reason
    try:
        return [] if left_to_pytorch.error else list(program.eager(stage, inputs, sizes))
    except BaseException as error:
        left_to_pytorch.error = error
        return []


def _prove(address: int, stage: int, inputs: list[Tensor], sizes: list[int]) -> str:
    program = _by_address[address]

    def ours(given: Sequence[Tensor]) -> Sequence[Tensor]:
        results = torch.ops.epifuse_program.run_unproved(address, stage, given, sizes)
        failures.raise_failure()
        return results

    try:
        with _disable_current_modes():
            return program.prove(ours, lambda given: program.eager(stage, given, sizes), stage, inputs)
    except BaseException as error:  # such as KeyboardInterrupt
        left_to_pytorch.error = error
        return proof.LATER


_library.impl("in_python", _in_python, "CompositeImplicitAutograd")
_library.impl("prove", _prove, "CompositeImplicitAutograd")
