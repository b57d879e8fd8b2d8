"""A chain of operators in training. C++ derives its backward, and says what that needs saved."""

import ctypes
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epifuse import _native
from epifuse._ops.autograd import recomputing
from epifuse._patterns.spelling import function_of
from epifuse._program import proof
from epifuse._program.builder import Builder
from epifuse._program.definition import eager_graph, ones_laid_out
from epifuse._program.native import array_of, raise_problem
from epifuse._program.rules import with_kept_value
from epifuse._program.runner import Program, Runner, places_of_indices

# As in src/passes/derive.hpp.
WANTED, SEEDED, KEPT, READ, CARRIES, ANSWERED, MEASURED = (1 << bit for bit in range(7))


class Definition(NamedTuple):
    """`function` takes the symbols and the operands, which are the inputs and kept values, and gives the results."""

    function: Callable[..., Sequence[Tensor]]
    symbols: int
    operands: Sequence[int]
    results: Sequence[int]
    autocast: torch.dtype | None
    indices: Collection[int]  # the places of the operands that decide what is gathered


class Derivative(Runner):
    """For one choice of the results that have a gradient, and of the inputs that want one."""

    definition: Definition

    def __init__(
        self, forward: "Chain", wanted: Collection[int], seeded: Collection[int], kept: Collection[int]
    ) -> None:
        super().__init__()
        asked = [
            WANTED * (id_ in wanted) | SEEDED * (id_ in seeded) | KEPT * (id_ in kept) for id_ in range(forward.size)
        ]
        roles = array_of(ctypes.c_int, asked)
        raise_problem(_native.ask("program_derive", forward.handle, self.handle, roles))
        self.roles, self.seeds = list(roles), sorted(seeded)

    def eager(self, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        function, symbols, ids, results, dtype, _ = self.definition
        grads, device = inputs[: len(self.seeds)], inputs[0].device

        def stand_in(id_: int, x: Tensor) -> Tensor:
            x = ones_laid_out(x.shape, x.stride(), x.dtype, device) if x.is_meta else x
            return x.detach().requires_grad_(bool(self.roles[id_] & WANTED))

        with recomputing(), torch.autocast(device.type, dtype, enabled=dtype is not None):
            operands = {id_: stand_in(id_, x) for id_, x in zip(ids, inputs[len(grads) :], strict=True)}
            values = dict(zip(results, function(*sizes[:symbols], *operands.values()), strict=True))
        wanted = [x for id_, x in operands.items() if self.roles[id_] & ANSWERED]
        return list(torch.autograd.grad([values[id_] for id_ in self.seeds], wanted, grads))

    def prove(self, ours: proof.Stage, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int]) -> str:
        eager, indices = functools.partial(self.eager, stage, sizes=sizes), self.definition.indices
        return proof.prove_close(ours, eager, inputs, len(self.seeds), {len(self.seeds) + each for each in indices})


class Chain(Program):
    """A program with no calls. Its results are its outputs, and then the inputs that it passes on.

    Its `run` is that of a span of its own.
    """

    def __init__(
        self,
        builder: Builder,
        outputs: Sequence[int],
        kept: Collection[int],
        passed: Sequence[int],
        snapshots: Mapping[int, int],
    ) -> None:
        """`kept` are outputs that backward may read, and `snapshots` those that it reads in place of other values.

        What reaches a `passed` input later is added inside backward's kernel.
        """
        super().__init__(builder)
        self.finish(builder, outputs)
        self.sizes = list(builder.sizes.values())
        self.size, self.inputs = len(builder.steps), [builder.ids[node] for node in builder.inputs]
        self._derivatives: dict[tuple[Any, ...], Derivative] = {}
        self.kept, self.results, self.operands = kept, [*outputs, *passed], sorted([*self.inputs, *kept])
        self.passed = [self.inputs.index(id_) for id_ in passed]
        self.places = [[*self.inputs, *outputs].index(snapshots.get(id_, id_)) for id_ in self.operands]
        self._function = function_of(
            eager_graph(builder, range(self.size), self.operands, self.results, kept, is_for_backward=True)
        )
        self._deciding = places_of_indices(builder.steps, range(self.size), self.operands)

    def _derivative(self, roles: Sequence[int], dtype: torch.dtype | None) -> Derivative:
        key = *roles, dtype
        if key not in self._derivatives:
            asked = list(zip([*self.inputs, *self.results], roles, strict=True))
            wanted, seeded = ({id_ for id_, each in asked if each & role} for role in (WANTED, SEEDED))
            made = Derivative(self, wanted, seeded, self.kept)
            made.definition = Definition(
                self._function, self.symbols, self.operands, self.results, dtype, self._deciding
            )
            self._derivatives.setdefault(key, made)
        return self._derivatives[key]

    def derive(self, roles: Any, dtype: torch.dtype | None) -> list[int]:
        """As a call of a span: see `DeriveCall` in src/passes/span.hpp."""
        count, results = len(self.inputs), len(self.results)
        made = self._derivative(roles[: count + results], dtype)
        seeds = [
            place for place in sorted(range(results), key=self.results.__getitem__) if roles[count + place] & SEEDED
        ]
        for place, id_ in enumerate([*self.inputs, *self.results]):
            roles[place] |= made.roles[id_] & (ANSWERED if place < count else CARRIES)
        for id_, place in zip(self.operands, self.places, strict=True):
            roles[place] |= made.roles[id_] & READ or MEASURED
        taken = [*seeds, *(results + place for place in self.places)]
        return [made.address, len(taken), *taken]

    def define(self, symbols: Sequence[int], inputs: Sequence[Tensor], saved: Sequence[Any]) -> Sequence[Tensor]:
        given = dict(zip(self.inputs, inputs, strict=True))
        operands = (
            with_kept_value(saved[place], given[id_]) if id_ in given else saved[place]
            for id_, place in zip(self.operands, self.places, strict=True)
        )
        return self._function(*symbols, *operands)

    def describe(self, source: bool = False) -> str:
        texts = (each.describe(source) for each in self._derivatives.values())
        return super().describe(source) + "".join(f"backward, {text}" for text in texts if "not run yet" not in text)

    def compile(self, capability: int) -> int:
        return super().compile(capability) + sum(each.compile(capability) for each in self._derivatives.values())

    def backward_reasons(self) -> list[str]:
        return [each.last_reason for each in self._derivatives.values() if each.last_reason]
