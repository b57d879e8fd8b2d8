"""Cuts a graph into the sections that are recorded, and makes each one call."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from epifuse._patterns.effects import changes_mode, edited_by, leaving_modes_on_error
from epifuse._patterns.history import RESIDENT, is_resident
from epifuse._patterns.spelling import example_of, function_of, memories_in, memory_of, name_of, read
from epifuse._patterns.symbols import is_symbolic, value_of
from epifuse._program.nodes import copier, function_for_nodes, is_view, splits
from epifuse._program.rules import RULES
from epifuse._replay.alignment import BLOCK, minds_alignment
from epifuse._replay.section import Section
from epifuse._torch import tree_leaves

ANY_ALIGNMENT = "epifuse_any_alignment"  # in the meta of an input that gives the same bits wherever it lies


class Part(NamedTuple):
    """What must be known of a section before its nodes go into programs."""

    symbols: set[Any]
    calls_cudnn: bool
    has_blocks: bool  # whose weights are no inputs of this graph


class Outline(NamedTuple):
    function: Callable[..., Any]
    sections: list[Section]
    graph: fx.Graph  # which is left whole, for the plan
    root: object
    runs: list[list[fx.Node]]  # of its nodes, one for each part
    parts: list[Part | None]


def boundary() -> None:
    """No program spans one."""


def _symbols_in(nodes: Sequence[fx.Node]) -> set[Any]:
    values = tree_leaves([value_of(each) for node in nodes for each in (node, *node.all_input_nodes)])
    sizes = (size for each in values for size in (each.shape if isinstance(each, Tensor) else [each]))
    return {symbol for size in sizes if hasattr(size, "node") for symbol in size.node.expr.free_symbols}


def _growing_lengths(graph: fx.Graph) -> set[Any]:
    """Of a cache, which the block appends to and hands back."""
    returned, lengths = set(memories_in(graph.output_node().all_input_nodes)), []
    for node in graph.nodes:
        if (call := read(node, "cat")) and memory_of(node) in returned and call["tensors"][0].op == "placeholder":
            lengths += value_of(call["tensors"][0]).shape[call["dim"] :][:1]
    return {symbol for each in lengths if isinstance(each, torch.SymInt) for symbol in each.node.expr.free_symbols}


def touches_its_inputs(nodes: Sequence[fx.Node]) -> bool:
    """An edit would reach only the copy of an input, and `as_strided` might read past it."""
    given = set(memories_in({each for node in nodes for each in node.all_input_nodes}.difference(nodes)))
    for node in nodes:
        touched = node.all_input_nodes if name_of(node) == "as_strided" else edited_by(node)
        if touched is None or not given.isdisjoint(memories_in(touched)):
            return True
    return False


def may_call_cudnn(nodes: Sequence[fx.Node]) -> bool:
    names = (name_of(node) or getattr(node.target, "__name__", "") for node in nodes)
    in_blocks = any(node.meta[BLOCK].calls_cudnn for node in nodes if BLOCK in node.meta)
    return in_blocks or any(word in name for name in names for word in ("conv", "depthwise", "attention"))


def _part_of(nodes: Sequence[fx.Node]) -> Part | None:
    """Mere arithmetic is a kernel or two, and a replay is three launches."""
    if all((name_of(node) or node.target) in RULES or splits(node) or changes_mode(node) for node in nodes):
        return None
    has_blocks = any(BLOCK in node.meta for node in nodes)
    return None if touches_its_inputs(nodes) else Part(_symbols_in(nodes), may_call_cudnn(nodes), has_blocks)


def cut(graph: fx.Graph) -> list[Part | None]:
    """Comes before the programs are made. What reads a growing cache never repeats, so it lies between two sections."""
    for node in graph.find_nodes(op="placeholder"):
        node.meta[ANY_ALIGNMENT] = not minds_alignment(node)
    calls = [node for node in graph.nodes if node.op.startswith("call") and not isinstance(value_of(node), torch.Size)]
    calls = [node for node in calls if not is_symbolic(node)]
    growing = set() if any(map(changes_mode, calls)) else _growing_lengths(graph)
    places = [place for place, node in enumerate(calls) if growing and growing & _symbols_in([node])]
    before, after = (_part_of(calls[: places[0]]), _part_of(calls[places[-1] + 1 :])) if places else (None, None)
    if not (before or after):
        return [_part_of(calls)]
    for node in calls[places[0]], calls[places[-1]].next:
        with graph.inserting_before(node):
            graph.call_function(boundary)
    return [before, None, after]


def _is_work(node: fx.Node) -> bool:
    return node.op.startswith("call") and not is_symbolic(node) and not node.meta.get(RESIDENT)


def _runs_in(graph: fx.Graph) -> list[list[fx.Node]]:
    runs: list[list[fx.Node]] = [[]]
    for node in list(graph.nodes):
        if node.target is boundary:
            graph.erase_node(node)
            runs.append([])
        else:
            runs[-1].append(node)
    return runs


def _results_of(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """What others read, or the tensors that those are views of. PyTorch must make the views that others see."""
    among = set(nodes)

    def sources(node: fx.Node) -> Iterator[fx.Node]:
        if is_view(node):
            yield from itertools.chain(*map(sources, filter(among.__contains__, node.all_input_nodes)))
        else:
            yield node

    return [*dict.fromkeys(each for node in nodes if not among.issuperset(node.users) for each in sources(node))]


def outline(graph: fx.Graph, root: object, parts: list[Part | None]) -> Outline:
    runs = _runs_in(graph)
    if not any(parts):
        return Outline(leaving_modes_on_error(graph, root), [], graph, root, runs, parts)
    outer, made, sections = fx.Graph(), dict[fx.Node, fx.Node](), []
    copy, symbols = copier(outer, made), [*filter(is_symbolic, graph.find_nodes(op="placeholder"))]
    for run, part in zip(runs, parts, strict=True):
        nodes = [*filter(_is_work, run)] if part else []
        among, results = set(nodes), _results_of(nodes)
        read_ = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in among)
        inputs = sorted((each for each in read_ if not is_symbolic(each)), key=_rank_of_input)
        is_plain = bool(results and inputs) and all(example_of(each) is not None for each in (*inputs, *results))
        if not (part and is_plain and (part.has_blocks or any(map(is_resident, inputs)))):
            among = set()
        for node in run:
            if node not in among and node.op != "output" and (node.op == "placeholder" or not is_symbolic(node)):
                copy(node)
        if part and among:
            function = function_for_nodes(nodes, [*symbols, *inputs], results, root)
            loose, copied = (sum(_rank_of_input(each) <= rank for each in inputs) for rank in (0, 1))
            sections.append(Section(function, loose, copied, part.calls_cudnn, part.has_blocks))
            keyed = [each for each in symbols if not part.symbols.isdisjoint(_symbols_in([each]))]
            arguments = [*map(copy, keyed)], [*map(copy, inputs)], *map(copy, symbols)
            made |= _results_from(outer, sections[-1], arguments, results)
    copy(graph.output_node())
    function = function_of(outer, root) if sections else leaving_modes_on_error(graph, root)
    return Outline(function, sections, graph, root, runs, parts)


def _rank_of_input(node: fx.Node) -> int:
    return 2 if is_resident(node) else 0 if node.meta.get(ANY_ALIGNMENT) else 1


def _results_from(
    graph: fx.Graph, section: Section, arguments: tuple[Any, ...], results: Sequence[fx.Node]
) -> dict[fx.Node, fx.Node]:
    def run_section(*given: Any) -> Sequence[Tensor]:
        return section.run(*given)

    call = graph.call_function(run_section, arguments)
    return {node: graph.call_function(operator.getitem, (call, place)) for place, node in enumerate(results)}
