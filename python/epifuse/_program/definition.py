"""The model's own operators for a part of a program: its kernels are proved against these, or give way to them."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._compare import span_of
from epifuse._patterns.symbols import is_symbolic, value_of
from epifuse._program.builder import ABSENT, Builder, Step
from epifuse._program.prepare.casts import restore_mode
from epifuse._program.rules import with_kept_value


class _KeptSoftmax(torch.autograd.Function):
    """Its derivative reads its result, which PyTorch's own would work out from a stand-in."""

    @staticmethod
    def forward(ctx: Any, kept: Tensor, x: Tensor, is_log: bool) -> Tensor:
        ctx.save_for_backward(y := kept.view_as(kept))
        ctx.is_log, ctx.dtype = is_log, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        g, y = grad.float().contiguous(), ctx.saved_tensors[0].float()
        answer = g - y.exp() * g.sum(-1, keepdim=True) if ctx.is_log else (g - (g * y).sum(-1, keepdim=True)) * y
        return None, answer.to(ctx.dtype), None


def _with_kept_softmax(kept: Tensor | None, worked_out: Tensor, x: Tensor, is_log: bool) -> Tensor:
    return worked_out if kept is None else _KeptSoftmax.apply(kept.detach(), x, is_log)


def ones_laid_out(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    count = span_of(torch.empty_strided(shape, strides, device="meta"))
    return torch.ones(count, dtype=dtype, device=device).as_strided(shape, strides)


def _kept_result(steps: Sequence[Step], id_: int, kept: Collection[int]) -> int | None:
    """As `Deriver::kept_or_own` finds it."""
    own = steps[id_]
    copies = [("copy", own.dtype, [id_, like]) for like in (id_, *own.inputs[:1])]
    return next((each for each in sorted(kept) if each == id_ or steps[each][:3] in copies), None)


def eager_graph(
    builder: Builder,
    nodes: Sequence[int],
    inputs: Sequence[int],
    outputs: Sequence[int],
    kept: Collection[int] = (),
    is_for_backward: bool = False,
) -> fx.Graph:
    """It takes the symbols and then `inputs`, which include `kept`."""
    graph = fx.Graph()
    symbols = [graph.placeholder(f"size_{place}") for place in range(len(builder.symbols.nodes))]
    given = {each: graph.placeholder(f"input_{place}") for place, each in enumerate(inputs)}
    made: dict[fx.Node, Any] = {}

    def with_what_is_kept(id_: int, node: fx.Node) -> fx.Node:
        """A derivative that reads its own result must not work that out from a stand-in."""
        name, result = builder.steps[id_].name, _kept_result(builder.steps, id_, kept)
        if result is not None and name in ("softmax", "log_softmax"):
            operands = given[result], node, node.all_input_nodes[0], name == "log_softmax"
            return graph.call_function(_with_kept_softmax, operands)
        if result is not None and name.startswith(("relu", "hardtanh")):  # which leave their own result as it is
            with graph.inserting_before(node):
                x = node.all_input_nodes[0]
                node.replace_input_with(x, graph.call_function(with_kept_value, (given[result], x)))
            return node
        return graph.call_function(with_kept_value, (given[id_], node)) if id_ in kept else node

    def copy(node: fx.Node) -> Any:
        example, id_ = value_of(node), builder.ids.get(node, ABSENT)
        if node in made:
            return made[node]
        if id_ in given and id_ not in kept:
            made[node] = given[id_]
        elif is_symbolic(node):
            made[node] = builder.symbols.call(graph, example, symbols)
        elif isinstance(example, Tensor) and id_ not in nodes and id_ not in outputs:  # only its shape or dtype is read
            shape = [builder.symbols.call(graph, size, symbols) for size in example.shape]
            options: dict[str, Any] = {"dtype": example.dtype, "device": example.device}
            made[node] = graph.call_function(torch.empty_strided, (shape, [0] * len(shape)), options)
        else:
            made[node] = graph.node_copy(node, copy)
            if node.target is torch.empty_like:  # as our kernels fill it
                made[node].target = torch.zeros_like
            if node.target is with_kept_value and is_for_backward:  # which has only a stand-in for that
                made[node].update_arg(0, None)
            restore_mode(made[node])
            made[node].meta = {}
            if id_ != ABSENT and builder.origins[id_] is node:
                made[node] = with_what_is_kept(id_, made[node])
        return made[node]

    call = builder.origins[nodes[0]] if builder.steps[nodes[0]].name.startswith("call") else None
    if call is not None and not isinstance(value_of(call), Tensor):
        graph.output(copy(call))
    else:
        graph.output(
            [given[each] if each in given and each not in kept else copy(builder.origins[each]) for each in outputs]
        )
    return graph
