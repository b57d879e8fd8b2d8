"""A chain of operators as one node of autograd. C++ derives its backward, and says what that needs saved."""

import ctypes
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epifuse import _native
from epifuse._compare import span_of
from epifuse._ops import autocast
from epifuse._ops.autograd import Gradients, apply, needs_definition, recomputing, spread
from epifuse._ops.routing import needs_grad
from epifuse._patterns.spelling import function_of
from epifuse._program import proof
from epifuse._program.builder import Builder
from epifuse._program.definition import eager_graph
from epifuse._program.native import array_of, raise_problem
from epifuse._program.runner import Program, Runner

WANTED, SEEDED, KEPT, READ, CARRIES, ANSWERED = (1 << bit for bit in range(6))  # as in src/passes/derive.hpp


class Definition(NamedTuple):
    """`function` takes the symbols and the operands, which are the inputs and kept values, and gives the results."""

    function: Callable[..., Sequence[Tensor]]
    symbols: int
    operands: Sequence[int]
    results: Sequence[int]
    autocast: torch.dtype | None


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
        self.answers = [bool(self.roles[id_] & ANSWERED) for id_ in forward.inputs]

    def eager(self, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int], again: bool = False) -> list[Tensor]:
        """With `again`, the results can be differentiated."""
        function, symbols, ids, results, dtype = self.definition
        grads, device = inputs[: len(self.seeds)], inputs[0].device

        def stand_in(id_: int, x: Tensor) -> Tensor:
            if again and x.requires_grad:
                return x.view_as(x)
            if x.is_meta:
                x = torch.ones(span_of(x), dtype=x.dtype, device=device).as_strided(x.shape, x.stride())
            return x.detach().requires_grad_(bool(self.roles[id_] & WANTED))

        with recomputing(), torch.autocast(device.type, dtype, enabled=dtype is not None):
            operands = {id_: stand_in(id_, x) for id_, x in zip(ids, inputs[len(grads) :], strict=True)}
            values = dict(zip(results, function(*sizes[:symbols], *operands.values()), strict=True))
        wanted = [x for id_, x in operands.items() if self.roles[id_] & ANSWERED]
        return list(torch.autograd.grad([values[id_] for id_ in self.seeds], wanted, grads, create_graph=again))

    def prove(self, ours: proof.Stage, stage: int, inputs: Sequence[Tensor], sizes: Sequence[int]) -> str:
        return proof.prove_close(ours, functools.partial(self.eager, stage, sizes=sizes), inputs, len(self.seeds))


class Chain(Program):
    """A program with no calls. Its results are its outputs, and then the inputs that it passes on."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.size, self.inputs = len(builder.steps), [builder.ids[node] for node in builder.inputs]
        self._derivatives: dict[tuple[Any, ...], Derivative] = {}

    def choose(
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
        self.finish(builder, outputs)
        self.kept, self.results, self.operands = kept, [*outputs, *passed], sorted([*self.inputs, *kept])
        self.passed = [self.inputs.index(id_) for id_ in passed]
        self.places = [[*self.inputs, *outputs].index(snapshots.get(id_, id_)) for id_ in self.operands]
        answers = Derivative(self, self.inputs, set(outputs) - set(snapshots.values()), kept).answers
        self._without_edges = [place for place, is_answered in enumerate(answers) if not is_answered]
        self.seed_order = sorted(range(len(self.results)), key=self.results.__getitem__)
        self._function = function_of(eager_graph(builder, range(self.size), self.operands, self.results, kept))

    def derivative(self, wanted: tuple[bool, ...], seeded: tuple[bool, ...], dtype: torch.dtype | None) -> Derivative:
        key = wanted, seeded, dtype
        if key not in self._derivatives:
            inputs = {id_ for id_, flag in zip(self.inputs, wanted, strict=True) if flag}
            results = {id_ for id_, flag in zip(self.results, seeded, strict=True) if flag}
            made = Derivative(self, inputs, results, self.kept)
            made.definition = Definition(self._function, self.symbols, self.operands, self.results, dtype)
            self._derivatives.setdefault(key, made)
        return self._derivatives[key]

    def run(self, *arguments: Any) -> Sequence[Tensor]:
        sizes, inputs = self.sizes_of(*arguments[: self.symbols]), list(arguments[self.symbols :])
        for place in self._without_edges:  # only compared, measured or detached
            if inputs[place].requires_grad:
                inputs[place] = inputs[place].detach()
        if needs_grad(*inputs):
            return apply(_ChainFunction, self, sizes, *inputs)
        return self.launch(inputs, sizes) + [inputs[place] for place in self.passed]

    def describe(self, source: bool = False) -> str:
        texts = (each.describe(source) for each in self._derivatives.values())
        return super().describe(source) + "".join(f"backward, {text}" for text in texts if "not run yet" not in text)

    def compile(self, capability: int) -> int:
        return super().compile(capability) + sum(each.compile(capability) for each in self._derivatives.values())

    def backward_reasons(self) -> list[str]:
        return [each.last_reason for each in self._derivatives.values() if each.last_reason]


def _layout_of(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


class _ChainFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, sizes: list[int], *inputs: Tensor) -> tuple[Tensor, ...]:
        values = [*inputs, *chain.launch(inputs, sizes)]
        results = (*values[len(inputs) :], *[inputs[place] for place in chain.passed])
        ctx.chain, ctx.sizes, ctx.dtype = chain, sizes, autocast.dtype_on(results[0].device.type)
        roles = chain.derivative(ctx.needs_input_grad[2:], (True,) * len(results), ctx.dtype).roles
        operands = [(values[place], roles[id_] & READ) for id_, place in zip(chain.operands, chain.places, strict=True)]
        # Eager may not have needed an inference tensor, which autograd refuses to save.
        ctx.save_for_backward(*[x.clone() if x.is_inference() else x for x, is_read in operands if is_read])
        ctx.layouts = [None if is_read else _layout_of(x) for x, is_read in operands]
        ctx.leaves = [place for place, x in enumerate(inputs) if x.is_leaf]
        ctx.mark_non_differentiable(
            *[y for y, id_ in zip(results, chain.results, strict=True) if not roles[id_] & CARRIES]
        )
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        chain, saved = ctx.chain, iter(ctx.saved_tensors)
        derivative = chain.derivative(ctx.needs_input_grad[2:], tuple([each is not None for each in grads]), ctx.dtype)
        if not any(derivative.answers):
            return (None,) * len(ctx.needs_input_grad)
        seeds = [grad for place in chain.seed_order if (grad := grads[place]) is not None]
        given = [*seeds, *[next(saved) if layout is None else layout for layout in ctx.layouts]]
        if needs_definition(*seeds):
            found = derivative.eager(0, given, ctx.sizes, again=torch.is_grad_enabled())
            return None, None, *spread(found, derivative.answers)
        found = derivative.launch(given, ctx.sizes)
        answers, starts = list(spread(found, derivative.answers)), [each.data_ptr() for each in (*seeds, *found)]
        for place in ctx.leaves:  # autograd may take a leaf's gradient for its own, if it is dense, and add to it
            answer = answers[place]
            if answer is not None and starts.count(answer.data_ptr()) > 1 and span_of(answer) == answer.numel():
                answers[place] = answer.clone()
        return None, None, *answers
