"""Runs a program, and answers for the stages that the C++ runner hands back."""

import abc
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse import _native
from epifuse._ops import failures, routing
from epifuse._ops.blas import tell_conditions
from epifuse._patterns.spelling import function_of
from epifuse._program import orders, proof
from epifuse._program.builder import Builder, Step
from epifuse._program.definition import eager_graph
from epifuse._program.native import STAGE, Native, library
from epifuse._torch import KERNEL_SETTINGS, without_dispatch_modes

_GEMMS = {"call mlp", "call multi_linear"}
_by_address = weakref.WeakValueDictionary[int, "Runner"]()


class _Left(threading.local):
    reasons: tuple[str, ...] = ()


left_to_pytorch = _Left()


def places_of_indices(steps: Sequence[Step], nodes: Sequence[int], inputs: Sequence[int]) -> set[int]:
    """Among a stage's inputs, of those that decide what is gathered."""
    deciding: set[int] = set()
    for id_ in reversed(nodes):
        if id_ in deciding or steps[id_].name == "gather":
            deciding.update(steps[id_].inputs[id_ not in deciding :])
    return {place for place, id_ in enumerate(inputs) if id_ in deciding}


class Runner(Native, abc.ABC):
    def __init__(self, home: torch.device | None = None) -> None:
        super().__init__(home)
        self.last_reason = ""  # why a stage was last left to PyTorch
        _by_address[self.address] = self

    @abc.abstractmethod
    def eager(self, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]: ...

    @abc.abstractmethod
    def prove(self, ours: proof.Stage, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int]) -> str: ...


class Program(Runner):
    """Once finished, it takes the graph's symbols and then the builder's inputs, and returns the outputs' values."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder.device)
        self.add(builder.steps)
        self._device = builder.device
        self.symbols, self.sizes_of = len(builder.symbols.nodes), builder.symbols.function(list(builder.sizes))
        self._has_half = any(step.dtype == torch.float16 for step in builder.steps)
        self._has_gemm = builder.device.type == "cuda" and any(step.name in _GEMMS for step in builder.steps)
        self._settings = KERNEL_SETTINGS if builder.device.type == "cuda" else []  # some of them ask the driver
        self._awaits_compiling = builder.device.type == "cuda"
        self._functions: dict[int, Callable[..., Any]] = {}

    def finish(self, builder: Builder, outputs: Sequence[int]) -> None:
        count = self.cut_into_stages(outputs)
        stages = [[self._stage_list(stage, which, len(builder.steps)) for which in range(3)] for stage in range(count)]
        self._graphs = [eager_graph(builder, nodes, inputs, results) for nodes, inputs, results in stages]
        self._sums = {}  # for each stage that has any: their orders, and a graph that gives what they sum
        for at, (nodes, inputs, _) in enumerate(stages):
            if any(builder.steps[each].name in (*orders.SUMS, "batch_norm") for each in nodes):
                sums = [builder.orders[each] for each in nodes if each in builder.orders]
                sources = eager_graph(builder, nodes, inputs, [builder.ids[terms.source] for _, terms in sums])
                self._sums[at] = [(order, terms.shape_of) for order, terms in sums], sources
        self._indices = [places_of_indices(builder.steps, nodes, inputs) for nodes, inputs, _ in stages]
        self._approvers = {
            at: builder.approvers[ids[0]] for at, (ids, *_) in enumerate(stages) if ids[0] in builder.approvers
        }

    def _stage_list(self, stage: int, which: int, most: int) -> list[int]:
        ids = (ctypes.c_int * (4 * most))()
        return ids[: _native.library.epifuse_program_stage(self.handle, stage, which, ids)]

    def run(self, *arguments: Any) -> Sequence[Tensor]:
        sizes, route = self.sizes_of(*arguments[: self.symbols]), routing.program_route(self._has_half)
        if self._has_gemm:
            tell_conditions()
        if self._approvers:
            sizes.append(hash(tuple([setting() for setting in self._settings])))
        if self._awaits_compiling and not torch.cuda.is_current_stream_capturing():
            self._awaits_compiling = False
            self.compile_side_by_side(arguments[self.symbols :], sizes, route)
        return self.launch(arguments[self.symbols :], sizes, route)

    def eager(self, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        if stage not in self._functions:
            self._functions[stage] = function_of(self._graphs[stage])
        return self._functions[stage](*sizes[: self.symbols], *inputs)

    def prove(self, ours: proof.Stage, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int]) -> str:
        device = inputs[0].device if inputs else self._device
        if stage in self._approvers:
            return proof.verdict(lambda _: "" if self._approvers[stage](*inputs) else "no", device)
        eager = functools.partial(self.eager, stage, sizes=sizes)
        problem = proof.prove_exact(ours, eager, inputs, device, stage in self._sums, self._indices[stage])
        if problem or stage not in self._sums or device.type != "cuda":
            return problem
        return proof.verdict(lambda _: self._other_order(stage, inputs, sizes), device)

    def _other_order(self, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int]) -> str:
        sums, graph = self._sums[stage]
        pairs = zip(sums, function_of(graph)(*sizes[: self.symbols], *inputs), strict=True)
        problems = (orders.difference(order, shape_of(x), x) for (order, shape_of), x in pairs)
        return next((f"it does not have eager's bits: {each}" for each in problems if each), "")

    def backward_reasons(self) -> list[str]:
        """Why any backward pass was left to PyTorch."""
        return []


def _in_python(address: int, stage: int, inputs: list[Tensor], sizes: list[int], reason: str) -> list[Tensor]:
    try:
        if reason and reason not in left_to_pytorch.reasons[-8:]:
            left_to_pytorch.reasons = (*left_to_pytorch.reasons[-8:], reason)
        program = _by_address[address]
        program.last_reason = reason
        results = [] if failures.carried.error else list(program.eager(stage, inputs, sizes))
        if not all([isinstance(each, Tensor) for each in results]):  # noqa: C419
            raise TypeError("an operator gave another kind of result than it did when it was traced")
        return results
    except BaseException as error:
        failures.carried.error = error
        return []


def _prove(address: int, stage: int, inputs: list[Tensor], sizes: list[int]) -> str:
    try:
        program = _by_address[address]
        with without_dispatch_modes():
            return program.prove(functools.partial(program.run_unproved, stage, sizes=sizes), stage, inputs, sizes)
    except BaseException as error:  # such as KeyboardInterrupt
        failures.carried.error = error
        return proof.LATER


library.define(f"in_python({STAGE}, str reason) -> Tensor[]")
library.define(f"prove({STAGE}) -> str")
library.impl("in_python", _in_python, "CompositeImplicitAutograd")
library.impl("prove", _prove, "CompositeImplicitAutograd")
