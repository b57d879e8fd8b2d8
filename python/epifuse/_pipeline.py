"""From one of Dynamo's graphs to the function that runs in its place. `fuse` and the backend both come through here."""

import dataclasses
import operator
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from epifuse._patterns import rewrite
from epifuse._patterns.cpu import gains_on_cpu
from epifuse._patterns.effects import can_start_again, changes_mode, devices_drawn_on
from epifuse._patterns.matching import Backend, Finding
from epifuse._patterns.symbols import tensors_in
from epifuse._program import backend_of, make_programs
from epifuse._program.runner import Program
from epifuse._replay.outline import Outline, cut, may_call_cudnn, outline, touches_its_inputs
from epifuse._replay.recordable import obstacle_in, process_obstacle
from epifuse._replay.section import section_for_span


class Style(NamedTuple):
    """The options of `optimise`."""

    exact: bool
    replays: bool


@dataclasses.dataclass
class Optimised:
    outline: Outline
    rewrites: list[Finding]
    misses: list[Finding]
    programs: Sequence[Program]
    can_start_again: bool  # if it fails halfway, once its draws are put back
    draws_on: set[torch.device]
    changes_modes: bool
    replay_obstacle: str | None  # why it has no sections
    is_recordable: bool  # as a part of something larger too
    calls_cudnn: bool
    has_eagers_bits: bool  # and no gradients, so that the block's own forward may take its place at any call
    loses_on_cpu: bool
    operators: int  # that eager calls

    function = property(lambda self: self.outline.function)
    graph = property(lambda self: self.outline.graph)
    sections = property(lambda self: self.outline.sections)

    def describe(self, source: bool) -> str:
        """The calls that Python makes, in order, with each program's stages under its own."""
        lines = []
        for node in self.graph.nodes:
            if node.op.startswith("call") and node.target is not operator.getitem:
                lines.append(f"{getattr(node.target, '__name__', node.target)}\n")
                lines.append(
                    textwrap.indent(node.meta["program"].describe(source), "  ") if "program" in node.meta else ""
                )
        problems = filter(None, (self.replay_obstacle, *(each.problem for each in self.sections)))
        return "".join([*lines, *(f"# not replayed: {each}\n" for each in problems)])


def optimise(module: fx.GraphModule, exact: bool, replays: bool = False) -> Optimised:
    graph = module.graph
    backend, effects = (
        backend_of(graph),
        (can_start_again(graph), devices_drawn_on(graph), any(map(changes_mode, graph.nodes))),
    )
    is_on_cpu = all(each.is_cpu for each in tensors_in(graph))
    operators = sum(node.op.startswith("call") for node in graph.nodes)
    found = rewrite(graph, exact, backend)
    loses_on_cpu = is_on_cpu and not gains_on_cpu(found.epilogues)
    may_replay = replays and backend is Backend.INFERENCE
    obstacle = obstacle_in(graph) if may_replay else None
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    recording = may_replay and not obstacle and not touches_its_inputs(calls), may_call_cudnn(calls)
    parts = cut(graph) if may_replay and not obstacle else []
    trains = backend is Backend.TRAINING
    for_spans = section_for_span if replays and trains and not is_on_cpu and not process_obstacle() else None
    programs = [] if backend is Backend.NONE else make_programs(graph, trains, for_spans)
    has_eagers_bits = backend is Backend.INFERENCE and all(each.exact for each in found.rewrites)
    facts = *effects, obstacle, *recording, has_eagers_bits, loses_on_cpu, operators
    return Optimised(outline(graph, module, parts), found.rewrites, found.misses, programs, *facts)
