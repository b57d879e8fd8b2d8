"""A span: chains and products that follow one another, as one node of autograd with one program each way."""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, fx

from epifuse import _native
from epifuse._compare import span_of
from epifuse._ops import autocast, routing
from epifuse._ops.autograd import Gradients, apply, needs_definition, spread, through_definition
from epifuse._ops.blas import tell_conditions
from epifuse._patterns.history import is_resident
from epifuse._patterns.symbols import value_of
from epifuse._program.builder import ABSENT
from epifuse._program.definition import ones_laid_out
from epifuse._program.gradients import ANSWERED, CARRIES, KEPT, READ, SEEDED, WANTED
from epifuse._program.native import Native, array_of, hand_over, raise_problem
from epifuse._program.rules import with_kept_value
from epifuse._program.span_calls import Calls
from epifuse._torch import clear_saved_tensors, copy_each, is_graph_kept, set_grad_enabled, top_saved_hooks

_DeriveChain = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_int), ctypes.POINTER(ctypes.c_int64)
)


class Replayer(Protocol):
    problem: str

    def replayed(self, lengths: list[int], inputs: list[Tensor], *symbols: Any) -> Sequence[Tensor] | None: ...


class Replayed(NamedTuple):
    function: Callable[..., Sequence[Tensor]]  # of the sizes, the route and the inputs
    copied: int  # how many of those inputs a replay must copy
    calls_cudnn: bool
    repeats: bool  # whether two runs have the same bits
    generator: torch.Generator | None  # that it draws from


MakeReplayer = Callable[[Replayed], Replayer]


class Span(Native):
    """It takes the graph's symbols and then its inputs, of which the resident ones come last if it is replayed."""

    def __init__(self, calls: Calls, outputs: Sequence[fx.Node], make_replayer: MakeReplayer | None = None) -> None:
        super().__init__()
        builder = calls.builder
        self.add(builder.steps)
        self.steps, self.device, self.make_replayer = builder.steps, builder.device, make_replayer
        self.definitions, self.chains, self.casts = calls.definitions, calls.chains, calls.casts
        self.stores = calls.stores
        self.outputs, self.count = [builder.ids[node] for node in outputs], len(builder.inputs)
        self.copied = sum(not is_resident(node) for node in builder.inputs)
        # Holding these costs no memory.
        self.lasting = [is_resident(x) or (value_of(x).is_leaf and value_of(x).requires_grad) for x in builder.inputs]
        self.symbols, self._sizes_of = len(builder.symbols.nodes), builder.symbols.function(list(builder.sizes))
        self.multiplies_on_gpu = bool(calls.products) and self.device.type == "cuda"
        self.calls_cudnn, self.keeps_state_on_host = calls.may_call_cudnn, calls.keeps_state_on_host
        self.adds_in_any_order = calls.may_call_cudnn or calls.scatters  # going backward
        self.generator = torch.cuda.default_generators[self.device.index] if calls.draws else None
        self._has_half = any(step.dtype == torch.float16 for step in self.steps)
        self.apart: Callable[..., Sequence[Tensor]] | None = None  # the same, with a node for each call
        self._plans: dict[tuple[bool, ...], _Plan] = {}

    def run(self, *arguments: Any) -> Sequence[Tensor]:
        inputs = list(arguments[self.symbols :])
        wanted = tuple([x.requires_grad for x in inputs]) if torch.is_grad_enabled() else ()
        plan = self._plans.get(wanted) or self._plans.setdefault(wanted, _Plan(self, wanted))
        if self.apart and self._must_run_apart(plan, inputs):
            return self.apart(*arguments)
        for place in plan.without_edges:
            inputs[place] = inputs[place].detach()
        sizes, route = self._sizes_of(*arguments[: self.symbols]), routing.program_route(self._has_half)
        state = self.generator.get_state() if self.generator else None
        try:
            set_grad_enabled(False)
            values = [
                *inputs,
                *(plan.forward.replayed(inputs, sizes, route) or plan.forward.run(sizes, route, *inputs)),
            ]
        except Exception:
            if self.apart is None:
                raise
            values = []
        finally:
            set_grad_enabled(bool(wanted))
        if self.apart and not values:  # it meets any error again, with PyTorch's own message
            if self.generator and state is not None:
                self.generator.set_state(state)
            return self.apart(*arguments)
        if plan.stored:  # as in eager, their versions stay
            copy_each([inputs[place].data for place in self.stores], [values[place] for place in plan.stored])
        if not plan.trains:
            return [values[place] for place in plan.results]
        return apply(_SpanFunction, (self, plan, sizes, state), values, *inputs)[: len(self.outputs)]

    def _must_run_apart(self, plan: "_Plan", inputs: Sequence[Tensor]) -> bool:
        """Such as to share the casts of an earlier call under this autocast, which a recompute would not have."""
        if routing.is_watched() or (self.generator and torch.cuda.is_current_stream_capturing()):
            return True
        weights = [inputs[place] for place, _ in plan.casts]
        return bool(weights) and top_saved_hooks(False) is None and autocast.has_kept_any(weights)

    def source_of(self, id_: int) -> int:
        """The value that this one is, if a chain has only passed it on."""
        return self.source_of(self.steps[id_].inputs[0]) if id_ != ABSENT and self.steps[id_].inputs else id_

    def describe(self, source: bool = False) -> str:
        calls = (
            self.chains[id_].describe(source) if id_ in self.chains else f"{self.steps[id_].name}\n"
            for id_ in self.definitions
        )
        ways = (way for plan in list(self._plans.values()) for way in (plan.forward, *plan.backwards.values()))
        problems = dict.fromkeys(way.replayer.problem for way in ways if way.replayer and way.replayer.problem)
        return "".join([*calls, *(f"# not replayed: {each}\n" for each in problems)])


class _Way(Native):
    """One of a span's programs. See src/passes/span.hpp."""

    def __init__(self, span: Span, asked: Sequence[int], dtype: torch.dtype | None, is_backward: bool) -> None:
        super().__init__()
        errors: list[BaseException] = []

        def derive_chain(call: int, roles: Any, sizes: Any) -> int:
            try:
                found = span.chains[call].derive(roles, dtype)
            except BaseException as error:
                errors.append(error)
                return -1
            for place, size in enumerate(found):
                sizes[place] = size
            return len(found)

        roles = array_of(ctypes.c_int, asked)
        problem = _native.ask("program_split", span.handle, self.handle, is_backward, roles, _DeriveChain(derive_chain))
        if errors:
            raise errors[0]
        raise_problem(problem)
        self.roles, self._multiplies_on_gpu = list(roles), span.multiplies_on_gpu
        self.answers = [bool(each & ANSWERED) for each in self.roles[: span.count]]
        self.replayer: Replayer | None = None

    def replay_with(self, span: Span, copied: int, is_backward: bool) -> None:
        if span.make_replayer and not span.keeps_state_on_host:
            repeats, generator = (not span.adds_in_any_order, None) if is_backward else (True, span.generator)
            self.replayer = span.make_replayer(Replayed(self.run, copied, span.calls_cudnn, repeats, generator))

    def replayed(self, inputs: list[Tensor], sizes: list[int], route: int) -> Sequence[Tensor] | None:
        return self.replayer.replayed([*sizes, route], inputs, sizes, route) if self.replayer else None

    def run(self, sizes: list[int], route: int, *inputs: Tensor) -> Sequence[Tensor]:
        if self._multiplies_on_gpu:
            tell_conditions()
        return self.launch(inputs, sizes, route)


class _Plan:
    """For one choice of the inputs that want a gradient. A place is one among the inputs and forward's results."""

    def __init__(self, span: Span, wanted: Sequence[bool]) -> None:
        self.dtype = autocast.dtype_on(span.device.type)
        given, stored = {*span.outputs, *span.stores.values()}, [*span.stores.values()]
        asked = [WANTED * any(wanted[id_ : id_ + 1]) | KEPT * (id_ in given) for id_ in range(len(span.steps))]
        self.forward = _Way(span, asked, self.dtype, is_backward=False)
        self.forward.replay_with(span, span.copied, is_backward=False)
        roles, inputs, results = self.forward.roles, range(span.count), [*map(span.source_of, span.outputs)]
        items = [id_ for id_ in range(span.count, len(roles)) if id_ in (*results, *stored) or roles[id_] & READ]
        self.saved_ids = [id_ for id_ in (*items, *inputs) if roles[id_] & READ]
        self.results, self.saved, self.stored = (
            [*map([*inputs, *items].index, ids)] for ids in (results, self.saved_ids, stored)
        )
        carries = tuple(bool(roles[id_] & CARRIES) for id_ in span.outputs)
        self.constants = [place for place, flag in zip(self.results, carries, strict=True) if not flag]
        saved = dict(zip(self.saved_ids, self.saved, strict=True))
        self.casts = [(weight, saved[cast]) for weight, cast in span.casts.items() if cast in saved]
        self.backwards: dict[tuple[bool, ...], _Way] = {}
        self.answers = self.backward(span, carries).answers
        self.trains = any(self.answers)
        # Those that are only compared, measured or detached.
        self.without_edges = [place for place, flag in enumerate(wanted) if flag and not self.answers[place]]
        unsaved = [place for place in inputs if place not in saved]
        self.held, self.measured = ([each for each in unsaved if span.lasting[each] is flag] for flag in (True, False))
        self.handled = [place for place in self.measured if self.answers[place]]

    def backward(self, span: Span, seeded: tuple[bool, ...]) -> _Way:
        if seeded not in self.backwards:
            seeds = set(itertools.compress(span.outputs, seeded))
            asked = [roles | SEEDED * (id_ in seeds) for id_, roles in enumerate(self.forward.roles)]
            made = _Way(span, asked, self.dtype, is_backward=True)
            copied = [id_ for id_ in self.saved_ids if not span.copied <= id_ < span.count]
            made.replay_with(span, len(seeds) + 1 + len(copied), is_backward=True)
            self.backwards.setdefault(seeded, made)
        return self.backwards[seeded]


class _SpanFunction(torch.autograd.Function):
    """After the span's results comes a handle for each input that is neither saved nor held. It takes no memory, and
    second derivatives flow back through it to that input.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], values: list[Tensor], *inputs: Tensor) -> Any:
        """`values` are the inputs, and then all that the forward program has given."""
        ctx.span, ctx.plan, ctx.sizes, ctx.state = call
        plan, ctx.notes, ctx.owns_saved = ctx.plan, values[-1], top_saved_hooks(False) is None
        handles = [inputs[place] for place in plan.handled]
        handles = [x.new_empty_strided(x.shape, [0] * x.dim()) for x in handles]
        saved = [values[place] for place in plan.saved]
        # Eager may not have needed an inference tensor, which autograd refuses to save.
        ctx.save_for_backward(*[x.clone() if x.is_inference() else x for x in saved], *handles)
        ctx.held = [inputs[place] for place in plan.held]
        ctx.layouts = [(x.shape, x.stride(), x.dtype, x.device) for x in [inputs[place] for place in plan.measured]]
        ctx.leaves = [place for place, x in enumerate(inputs) if x.is_leaf]
        if plan.casts and ctx.owns_saved:
            autocast.keep([(inputs[weight], values[cast]) for weight, cast in plan.casts])
        ctx.mark_non_differentiable(*[values[place] for place in plan.constants])
        ctx.set_materialize_grads(False)
        # Autograd would make a view of an input that is passed on, with other strides for its axes of size 1.
        return *[values[place].detach() if place < len(inputs) else values[place] for place in plan.results], *handles

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        plan, results = ctx.plan, grads[: len(ctx.plan.results)]
        way = plan.backward(ctx.span, tuple([each is not None for each in results]))
        seeds = [each for each in results if each is not None]
        if not any(way.answers):
            answers: list[Any] = [None] * len(way.answers)
        elif needs_definition(*seeds):
            answers = list(_by_definition(ctx, way.answers, results))
        else:
            answers = _answers(ctx, way, seeds)
        for place, grad in zip(plan.handled, grads[len(results) :], strict=True):
            if grad is not None:
                answers[place] = grad if answers[place] is None else answers[place] + grad
        return None, None, *answers


def _answers(ctx: Any, way: _Way, seeds: list[Tensor]) -> list[Any]:
    given = [*seeds, ctx.notes, *ctx.saved_tensors[: len(ctx.plan.saved)]]
    route, is_wide = (
        max(routing.forced.code, routing.AUTO),
        routing.gives_wide_products(ctx.plan.dtype, ctx.span.device),
    )
    found = way.replayed(given, [*ctx.sizes, False, is_wide], route)
    if found is None:
        clear_saved_tensors(ctx)  # unless the graph is kept
        del given[: len(seeds)]
        hand_over(given)
        found = way.run([*ctx.sizes, ctx.owns_saved and not is_graph_kept(), is_wide], route, *seeds)
    answers, starts = list(spread(found, way.answers)), [each.data_ptr() for each in (*seeds, *found)]
    # Autograd may take a leaf's gradient for its own, if it is dense, and add to it.
    for place in ctx.leaves if len(set(starts)) < len(starts) else ():
        answer = answers[place]
        if answer is not None and starts.count(answer.data_ptr()) > 1 and span_of(answer) == answer.numel():
            answers[place] = answer.clone()
    return answers


@contextlib.contextmanager
def _drawing_again(generator: torch.Generator | None, state: Tensor) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if generator:
            stack.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
        yield


def _by_definition(ctx: Any, needed: Sequence[bool], grads: Sequence[Tensor | None]) -> Gradients:
    """No gradient depends on a value that was not saved, so any will do in its place."""
    span, plan, tensors = ctx.span, ctx.plan, ctx.saved_tensors
    saved = dict(zip(plan.saved_ids, tensors, strict=False))
    handles, held = zip(plan.handled, tensors[len(saved) :], strict=True), zip(plan.held, ctx.held, strict=True)
    stand_ins = {place: ones_laid_out(*layout) for place, layout in zip(plan.measured, ctx.layouts, strict=True)}
    inputs = stand_ins | saved | dict([*handles, *held])
    definition = functools.partial(_define, span, plan.dtype, ctx.sizes[: span.symbols], stand_ins | saved)
    with torch.autocast(span.device.type, enabled=False), _drawing_again(span.generator, ctx.state):
        return through_definition(definition, [inputs[place] for place in range(span.count)], needed, grads)


def _define(
    span: Span, dtype: torch.dtype | None, symbols: Sequence[int], known: dict[int, Tensor], *inputs: Tensor
) -> list[Tensor]:
    values = {id_: with_kept_value(known.get(id_), x) for id_, x in enumerate(inputs)}
    with torch.autocast(span.device.type, dtype, enabled=dtype is not None):
        for call, end in itertools.pairwise([*span.definitions, len(span.steps)]):
            given, items = span.steps[call].inputs, range(call + 1, end)
            saved = [known.get(span.source_of(id_)) for id_ in (*given, *items)]
            results = span.definitions[call](symbols, [values.get(id_) for id_ in given], saved)
            values |= {id_: with_kept_value(known.get(id_), y) for id_, y in zip(items, results, strict=False)}
    return [values[id_] for id_ in span.outputs]
