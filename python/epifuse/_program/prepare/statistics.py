"""Parts a batch norm in training from its statistics. Nothing sees what it edits, so no span need end at it."""

from typing import Any

import torch
from torch import Tensor, fx

from epifuse._ops import overrides
from epifuse._patterns.editing import insert, insert_items, replace
from epifuse._patterns.effects import edited_by
from epifuse._patterns.history import SHARES_TENSORS, as_saving_like, needs_gradient
from epifuse._patterns.spelling import memories_in, memory_of, name_of, read, surely
from epifuse._patterns.symbols import elements_of, value_of
from epifuse._program.gains import repays_the_host
from epifuse._program.rules import with_kept_value
from epifuse._program.rules.batch_norms import is_cudnns, normalised, suits_our_kernel
from epifuse._torch import batch_norm_with_statistics

_PARAMETERS = ("running_mean", "running_var", "weight", "bias")
_BYTES_SPARED, _BYTES_SPARED_IF_PLANAR = 16, 80  # for each element. PyTorch's own planar kernels are slow
_MORE_LAUNCHES = 40  # what such a span costs the host, beyond eager's own calls


def batch_statistics(x: Tensor, running_mean: Any, running_var: Any, momentum: float) -> tuple[Tensor, Tensor]:
    """The mean and variance of each channel. It moves the running ones."""
    return torch.batch_norm_update_stats(x.detach(), running_mean, running_var, momentum)


def batch_norm_and_statistics(
    x: Tensor, running_mean: Any, running_var: Any, weight: Tensor, bias: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """cuDNN gives neither without the other. The mean, one over the deviation, and the result, with no history."""
    operands = x.detach(), weight.detach(), bias.detach(), running_mean, running_var
    y, mean, scale, *_ = batch_norm_with_statistics(*operands, True, momentum, eps, True)
    return mean, scale, y


def _is_unseen(buffer: Any, editor: fx.Node) -> bool:
    """Whether nothing in the graph could see when it is edited."""
    if not isinstance(buffer, fx.Node) or buffer.op != "placeholder" or [*buffer.users] != [editor]:
        return False
    is_alone = [*memories_in(buffer.graph.find_nodes(op="placeholder"))].count(memory_of(buffer) or 0) == 1
    return is_alone and not needs_gradient(buffer)


def _arguments_of(node: fx.Node) -> dict[str, Any] | None:
    call = read(node, "batch_norm")
    if not call or call["training"] is not True or {type(call["momentum"]), type(call["eps"])} != {float}:
        return None
    x, *parameters = (value_of(call[name]) for name in ("input", *_PARAMETERS))
    if not (_is_unseen(call["running_mean"], node) and _is_unseen(call["running_var"], node)):
        return None
    has_spread = x.dim() > 2 and surely(x.numel() > x.shape[1]) and x.dtype == value_of(node).dtype
    is_as_fast = _is_cudnns(call) and surely(x.stride(1) == 1)  # as ours, going backward
    return call if has_spread and suits_our_kernel(x, parameters) and not is_as_fast else None


def _is_cudnns(call: dict[str, Any]) -> bool:
    return is_cudnns(value_of(call["input"]), [value_of(call[name]) for name in _PARAMETERS])


def _bytes_spared(call: dict[str, Any]) -> int:
    is_slow = surely(value_of(call["input"]).stride(-1) == 1) and not _is_cudnns(call)
    return elements_of(call["input"]) * (_BYTES_SPARED_IF_PLANAR if is_slow else _BYTES_SPARED)


def _split(node: fx.Node, call: dict[str, Any]) -> None:
    x, running, affine = call["input"], [call["running_mean"], call["running_var"]], [call["weight"], call["bias"]]
    examples = tuple(torch.empty_like(value_of(each), dtype=torch.float32) for each in running)
    momentum, eps, example = call["momentum"], call["eps"], value_of(node)
    if not _is_cudnns(call):
        mean, variance = insert_items(node, insert(node, batch_statistics, x, *running, momentum, example=examples))
        result = insert(node, normalised, x, mean, variance, *affine, eps, example=example)
        return replace(node, as_saving_like(result, node))
    examples = *examples, torch.empty_like(example)
    whole = insert(node, batch_norm_and_statistics, x, *running, *affine, momentum, eps, example=examples)
    mean, scale, y = insert_items(node, whole)
    variance = insert(node, "reciprocal", insert(node, "square", scale))  # with eps in it
    ours = insert(node, normalised, x, mean, variance, *affine, 0.0, example=example.clone())
    as_saving_like(ours, node)
    return replace(node, insert(node, with_kept_value, y, ours, example=example))


def split_batch_norms(graph: fx.Graph) -> None:
    found = {node: call for node in graph.nodes if (call := _arguments_of(node))}
    if not found or any("norm" in x for x in overrides.overridden()):
        return
    if not repays_the_host(value_of(next(iter(found))).device, sum(map(_bytes_spared, found.values())), _MORE_LAUNCHES):
        return
    if any(edited_by(node) is None or node.meta.get(SHARES_TENSORS) for node in graph.nodes):
        return
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node in list(graph.nodes):
        is_count = name_of(node) == "add_" and node.all_input_nodes == [*node.args[:1]] and not node.users
        if is_count and node is not start and _is_unseen(node.args[0], node):
            start.prepend(node)
    for node, call in found.items():
        _split(node, call)
