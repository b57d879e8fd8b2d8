"""Finds a sinusoidal timestep embedding: the sines and cosines of t times exp(rate * i / span), side by side."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._ops.embedding import timestep_embedding
from epifuse._patterns.editor import Editor
from epifuse._patterns.spelling import example_of, name_of, read
from epifuse._torch import is_erased

_ALL = slice(None)


def embedded(t: Tensor, half: int, flip: bool, rate: float, span: float, scale: float) -> Tensor:
    return timestep_embedding(
        t, 2 * half, flip_sin_to_cos=flip, downscale_freq_shift=half - span, scale=scale, max_period=math.exp(-rate)
    )


class _Walk:
    """Steps back through a graph, and keeps the nodes that it passed."""

    def __init__(self) -> None:
        self.nodes: list[fx.Node] = []

    def through(self, node: Any, name: str) -> list[Any]:
        """The arguments, if the node is that operator with a float32 result."""
        call, example = read(node, name), example_of(node)
        if call is None or example is None or example.dtype != torch.float32:
            return []
        self.nodes.append(node)
        return list(call.values())

    def factor(self, node: Any, name: str = "mul") -> tuple[Any, float]:
        """What is multiplied, or divided, by a number, and that number."""
        given = list((read(node, name) or {}).values())
        for tensor, number in (given, given[::-1])[: 2 if name == "mul" else 1] if given else ():
            if isinstance(number, (int, float)) and self.through(node, name):
                return tensor, number
        return node, 1

    def new_axis(self, node: Any, last: bool) -> Any:
        """The vector that this is with an axis added, before its own or after."""
        indices = [(_ALL, None), (..., None)] if last else [None, (None, _ALL)]
        item, unsqueeze = read(node, "getitem"), read(node, "unsqueeze")
        adds = item["other"] in indices if item else unsqueeze and unsqueeze["dim"] in ((1, -1) if last else (0,))
        if not adds:
            return node
        self.nodes.append(node)
        return node.args[0]


def _waves(walk: _Walk, node: fx.Node) -> tuple[Any, bool] | None:
    """The angles, and whether the cosines come first."""
    parts, dim = walk.through(node, "cat") or ([], 0)
    if len(parts) != 2 or dim not in (1, -1):
        return None
    for first, second in ("sin", "cos"), ("cos", "sin"):
        angles = walk.through(parts[0], first) + walk.through(parts[1], second)
        if len(angles) == 2 and angles[0] is angles[1]:
            return angles[0], first == "cos"
    halves, example = [walk.through(part, "getitem") for part in parts], example_of(node)
    if not all(halves) or halves[0][0] is not halves[1][0] or example is None:
        return None
    half = example.shape[-1] // 2
    swaps = [each[1] for each in halves] == [(_ALL, slice(half, None)), (_ALL, slice(None, half))]
    inner = _waves(walk, halves[0][0]) if swaps else None
    return inner and (inner[0], not inner[1])


def _match(walk: _Walk, node: fx.Node) -> tuple[Any, ...] | None:
    waves = _waves(walk, node)
    if waves is None:
        return None
    product, scale = walk.factor(waves[0])
    column, row = walk.through(product, "mul") or (None, None)
    column = (walk.through(column, "float") or [column])[0]
    t, exponents = walk.new_axis(column, last=True), walk.through(walk.new_axis(row, last=False), "exp")
    if t is column or not exponents:
        return None
    scaled, span = walk.factor(exponents[0], "div")
    steps, rate = walk.factor(scaled)
    counted, times = example_of(steps), example_of(t)
    if name_of(steps) != "arange" or counted is None or times is None or times.dim() != 1:
        return None
    bounds = (*steps.args, *(steps.kwargs[key] for key in ("start", "end", "step") if key in steps.kwargs))
    half = counted.shape[0]
    is_plain = (
        isinstance(half, int) and bounds in ((half,), (0, half)) and counted.dtype in (torch.float32, torch.int64)
    )
    if not is_plain or not -700 < rate < 0 or span == 0 or counted.device != times.device:
        return None
    walk.nodes.append(steps)
    return t, half, waves[1], rate, span, scale


def rewrite_embeddings(editor: Editor) -> None:
    for node in reversed(list(editor.graph.nodes)):
        walk = _Walk()
        found = None if is_erased(node) else _match(walk, node)
        if found and editor.allows("timestep_embedding", f"dim {2 * found[1]}", walk.nodes, True):
            editor.replace("timestep_embedding", f"dim {2 * found[1]}", walk.nodes, True, embedded, found)
