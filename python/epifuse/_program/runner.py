"""A program as the C++ runner has it, and the stages that the runner hands back."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from epifuse import _native
from epifuse._ops import routing
from epifuse._patterns.spelling import function_of
from epifuse._program import proof
from epifuse._program.builder import Builder
from epifuse._program.symbols import is_symbolic, value_of

_STAGE = "int program, int stage, Tensor[] inputs, int[] sizes"
_SUMS = {"layer_norm", "rms_norm", "group_norm", "mean", "sum"}
_library = torch.library.Library("epifuse_program", "DEF")
_library.define("run(int program, Tensor[] inputs, int[] sizes, int route) -> Tensor[]")
_library.define(f"run_unproved({_STAGE}) -> Tensor[]")
_library.define(f"in_python({_STAGE}, str reason) -> Tensor[]")
_library.define(f"prove({_STAGE}) -> str")
_RUN, _call_boxed = torch.ops.epifuse_program.run.default._handle, torch._C._dispatch_call_boxed
_by_address = weakref.WeakValueDictionary[int, "Program"]()


class _Left(threading.local):
    reasons: tuple[str, ...] = ()
    error: BaseException | None = None  # which C++ could not carry whole


left_to_pytorch = _Left()


def _array(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


class Program:
    """Called with the graph's symbols and then the builder's inputs, it returns the values of `outputs`."""

    def __init__(self, builder: Builder, origins: dict[int, fx.Node], outputs: Sequence[fx.Node]) -> None:
        """`origins` has, for each value and call, the node that it stands for."""
        library = _native.library
        self._address = library.epifuse_program_new()
        self._handle = ctypes.c_void_p(self._address)
        weakref.finalize(self, library.epifuse_program_delete, self._handle)
        _by_address[self._address] = self
        for name, dtype, inputs, sizes, scalars in builder.steps:
            problem = _native.ask(
                "program_add",
                self._handle,
                name.encode(),
                str(dtype).removeprefix("torch.").encode(),
                _array(ctypes.c_int, [len(inputs), len(sizes), len(scalars)]),
                _array(ctypes.c_int, inputs),
                _array(ctypes.c_int64, [number for size in sizes for number in size]),
                _array(ctypes.c_double, scalars),
            )
            if problem:
                raise RuntimeError(problem)
        ids = [builder.ids[node] for node in outputs]
        count = library.epifuse_program_finish(self._handle, _array(ctypes.c_int, ids), len(ids))
        stages = [[self._stage_list(stage, which, len(builder.steps)) for which in range(3)] for stage in range(count)]
        self._graphs = [_eager_graph(builder, origins, *stage) for stage in stages]
        self._functions: dict[int, Callable[..., Any]] = {}
        self._sums = [any(builder.steps[each].name in _SUMS for each in stage[0]) for stage in stages]
        self._symbols, self._sizes_of = len(builder.symbols.nodes), builder.symbols.function(builder.sizes)
        self._has_half = any(step.dtype == torch.float16 for step in builder.steps)

    def _stage_list(self, stage: int, which: int, most: int) -> list[int]:
        ids = (ctypes.c_int * (4 * most))()
        return ids[: _native.library.epifuse_program_stage(self._handle, stage, which, ids)]

    def run(self, *arguments: Any) -> list[Tensor]:
        route = routing.forced.code or (routing.PORTABLE if self._has_half and routing.sums_in_half() else routing.AUTO)
        sizes = self._sizes_of(*arguments[: self._symbols])
        results = _call_boxed(_RUN, self._address, arguments[self._symbols :], sizes, route)
        if left_to_pytorch.error is not None:
            error, left_to_pytorch.error = left_to_pytorch.error, None
            raise error
        return results

    def eager(self, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        if stage not in self._functions:
            self._functions[stage] = function_of(self._graphs[stage])
        return self._functions[stage](*sizes[: self._symbols], *inputs)

    def prove(self, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int]) -> str:
        return proof.prove(
            lambda given: torch.ops.epifuse_program.run_unproved(self._address, stage, given, sizes),
            lambda given: self.eager(stage, given, sizes),
            inputs,
            self._sums[stage],
        )

    def describe(self, source: bool = False) -> str:
        return str(_native.ask("program_describe", self._handle, source))

    def compile(self, capability: int) -> int:
        """Compiles the kernels of the last run for a GPU that need not be here. Returns how many there are."""
        count = ctypes.c_int()
        problem = _native.ask("program_compile", self._handle, capability, ctypes.byref(count))
        if problem:
            raise RuntimeError(problem)
        return count.value


def _eager_graph(
    builder: Builder, origins: dict[int, fx.Node], nodes: list[int], inputs: list[int], outputs: list[int]
) -> fx.Graph:
    """The model's own operators for one stage."""
    graph = fx.Graph()
    symbols = [graph.placeholder(f"size_{place}") for place in range(len(builder.symbols.nodes))]
    given = {each: graph.placeholder(f"input_{place}") for place, each in enumerate(inputs)}
    made: dict[fx.Node, Any] = {}

    def copy(node: fx.Node) -> Any:
        example, id_ = value_of(node), builder.ids.get(node)
        if node in made:
            return made[node]
        if id_ in given:
            made[node] = given[id_]
        elif is_symbolic(node):
            made[node] = builder.symbols.call(graph, example, symbols)
        elif isinstance(example, Tensor) and id_ not in nodes and id_ not in outputs:  # only its shape or dtype is read
            shape = [builder.symbols.call(graph, size, symbols) for size in example.shape]
            options = {"dtype": example.dtype, "device": example.device}
            made[node] = graph.call_function(torch.empty_strided, (shape, [0] * len(shape)), options)
        else:
            made[node] = graph.node_copy(node, copy)
            made[node].meta = {}
        return made[node]

    call = origins.get(nodes[0])
    gives_many = (
        call is not None and builder.steps[nodes[0]].name.startswith("call") and not isinstance(value_of(call), Tensor)
    )
    graph.output(copy(call) if call and gives_many else [copy(origins[each]) for each in outputs])
    return graph


def _in_python(address: int, stage: int, inputs: list[Tensor], sizes: list[int], reason: str) -> list[Tensor]:
    if reason and reason not in left_to_pytorch.reasons[-8:]:
        left_to_pytorch.reasons = (*left_to_pytorch.reasons[-8:], reason)
    try:
        return [] if left_to_pytorch.error else list(_by_address[address].eager(stage, inputs, sizes))
    except BaseException as error:
        left_to_pytorch.error = error
        return []


def _prove(address: int, stage: int, inputs: list[Tensor], sizes: list[int]) -> str:
    try:
        return _by_address[address].prove(stage, inputs, sizes)
    except BaseException as error:  # such as KeyboardInterrupt
        left_to_pytorch.error = error
        return proof.LATER


_library.impl("in_python", _in_python, "CompositeImplicitAutograd")
_library.impl("prove", _prove, "CompositeImplicitAutograd")
