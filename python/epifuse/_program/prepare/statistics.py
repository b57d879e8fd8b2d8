"""Parts a batch norm in training from its statistics. Nothing sees what it edits, so no span need end at it."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._ops import overrides
from epifuse._patterns.editing import insert, replace
from epifuse._patterns.effects import edited_by
from epifuse._patterns.history import SHARES_TENSORS, as_saving_like, needs_gradient
from epifuse._patterns.spelling import memories_in, memory_of, name_of, read, surely
from epifuse._patterns.symbols import elements_of, value_of
from epifuse._program.rules.batch_norms import is_cudnns, normalised, suits_our_kernel

_BYTES_SPARED = 16  # of the GPU's traffic, for each element
_LEAST_GAIN = 3e-4  # seconds. A span costs a slow host about so much more than eager's own calls


def batch_statistics(x: Tensor, running_mean: Any, running_var: Any, momentum: float) -> tuple[Tensor, Tensor]:
    """The mean and variance of each channel. It moves the running ones."""
    return torch.batch_norm_update_stats(x.detach(), running_mean, running_var, momentum)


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
    x, *parameters = (value_of(call[name]) for name in ("input", "running_mean", "running_var", "weight", "bias"))
    if not (_is_unseen(call["running_mean"], node) and _is_unseen(call["running_var"], node)):
        return None
    has_spread = x.dim() > 2 and surely(x.numel() > x.shape[1]) and x.dtype == value_of(node).dtype
    return call if has_spread and suits_our_kernel(x, parameters) and not is_cudnns(x, parameters) else None


def _gains(nodes: Collection[fx.Node]) -> bool:
    """By a rule and not by a timing, so that gradients repeat."""
    if (device := value_of(next(iter(nodes))).device).type != "cuda":
        return True
    gpu = torch.cuda.get_device_properties(device)
    bandwidth = 2 * 1e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8
    return _BYTES_SPARED * sum(map(elements_of, nodes)) >= _LEAST_GAIN * bandwidth


def _split(node: fx.Node, call: dict[str, Any]) -> None:
    x, running = call["input"], [call["running_mean"], call["running_var"]]
    examples = tuple(torch.empty_like(value_of(each), dtype=torch.float32) for each in running)
    statistics = insert(node, batch_statistics, x, *running, call["momentum"], example=examples)
    operands = x, *(insert(node, operator.getitem, statistics, place) for place in (0, 1)), call["weight"], call["bias"]
    replace(node, as_saving_like(insert(node, normalised, *operands, call["eps"], example=value_of(node)), node))


def split_batch_norms(graph: fx.Graph) -> None:
    found = {node: call for node in graph.nodes if (call := _arguments_of(node))}
    if not (found and _gains(found)) or any("norm" in x for x in overrides.overridden()):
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
