"""From one of Dynamo's graphs to the function that runs in its place. `fuse` and the backend both come through here."""

import dataclasses
import operator
import textwrap
from collections.abc import Callable
from typing import Any

from torch import fx

from epifuse._patterns import rewrite
from epifuse._patterns.editor import Finding, Sequel
from epifuse._patterns.spelling import draws_at_random, function_of, is_barrier
from epifuse._program import make_programs, sequel_of
from epifuse._program.runner import Program


@dataclasses.dataclass
class Optimised:
    function: Callable[..., Any]
    graph: fx.Graph
    rewrites: list[Finding]
    misses: list[Finding]
    programs: list[Program]
    is_pure: bool  # so that the forward may start again if this fails halfway
    draws: bool  # random numbers

    def describe(self, source: bool) -> str:
        """The calls that Python makes, in order, with each program's stages under its own."""
        lines = []
        for node in self.graph.nodes:
            if node.op.startswith("call") and node.target is not operator.getitem:
                lines.append(f"{getattr(node.target, '__name__', node.target)}\n")
                lines.append(
                    textwrap.indent(node.meta["program"].describe(source), "  ") if "program" in node.meta else ""
                )
        return "".join(lines)


def optimise(module: fx.GraphModule, exact: bool) -> Optimised:
    graph = module.graph
    sequel = sequel_of(graph)
    editor = rewrite(graph, exact, sequel)
    draws = any(map(draws_at_random, graph.nodes))
    programs = [] if sequel is Sequel.NONE else make_programs(graph, sequel is Sequel.TRAINING)
    is_pure = not any(map(is_barrier, graph.nodes))
    return Optimised(
        function_of(graph, module), graph, list(editor.rewrites.values()), editor.misses, programs, is_pure, draws
    )
