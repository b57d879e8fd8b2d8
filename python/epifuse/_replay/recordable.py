"""Which graphs can be recorded: those that only queue kernels on one GPU, and keep nothing on the host for them."""

import functools

import torch
from torch import Tensor, fx

from epifuse import _torch
from epifuse._ops import routing
from epifuse._patterns.effects import draws_at_random
from epifuse._patterns.history import SHARES_TENSORS
from epifuse._patterns.spelling import EDITING_OPERATORS, argument_of, name_of
from epifuse._patterns.symbols import tensors_in, value_of
from epifuse._program.calls import CALLS
from epifuse._program.rules import RULES, SPLITS
from epifuse._torch import enter_autocast, exit_autocast, tree_leaves

# Beside those that programs know. Others may hold a plan that a cache can drop, as FFTs do, or read pinned memory.
_OTHERS = """
    adaptive_avg_pool1d addmm amax amin argmax argmin as_strided avg_pool1d avg_pool3d baddbmm ceil copy cumsum
    dropout empty fill flip floor floordiv full_like glu grid_sample isinf isnan lerp linalg_vector_norm linspace
    logsigmoid logsumexp max max_pool1d meshgrid min mm new_empty norm normalize outer pixel_shuffle
    pixel_unshuffle polar prelu round sign sort std tile topk tril triu unfold var view_as_complex view_as_real zero
"""
_KNOWN = {*RULES, *CALLS, *SPLITS, *EDITING_OPERATORS, *_OTHERS.split()}


@functools.cache
def process_obstacle() -> str | None:
    """Why nothing can be recorded on a GPU. It warns once of a missing name."""
    if names := ", ".join(_torch.missing_for_replay):
        routing.warn(f"epifuse replays nothing, because this PyTorch has no {names}.")
        return f"this PyTorch has no {names}"
    backend = torch.cuda.get_allocator_backend()
    return None if backend == "native" else f"PyTorch's allocator is {backend}"


def _has_grouped_kernels(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def _is_known(node: fx.Node) -> bool:
    if node.target is enter_autocast:  # one that turns it on may also turn on its cache of weights
        return node.args[2:3] == (False,) and [user.target for user in node.users] == [exit_autocast]
    if node.target in _torch.SET_ATTENTION:
        return True
    examples = tree_leaves(value_of(node))
    if not node.op.startswith("call") or node.target is exit_autocast:
        return node.op in ("output", "call_function") or isinstance(value_of(node), (Tensor, torch.SymInt))
    if name_of(node) == "einsum":  # with more operands, their order is a setting of opt_einsum's
        return len(tree_leaves(node.args)) <= 3
    if name_of(node) == "histc":  # which otherwise asks the GPU for them
        return argument_of(node, 2, "min") != argument_of(node, 3, "max")
    if name_of(node) == "grouped_mm":  # on other GPUs it reads the groups' sizes on the host
        return all(x.is_cpu or (x.dtype == torch.bfloat16 and _has_grouped_kernels(x.device)) for x in examples)
    if name := name_of(node):
        is_arithmetic = bool(examples) and all(
            isinstance(each, (int, torch.SymInt, torch.SymFloat)) for each in examples
        )
        return is_arithmetic or name in _KNOWN or name.removesuffix("_") in _KNOWN
    return bool(node.meta.get("epifuse_pure")) and not node.meta.get(SHARES_TENSORS)


def obstacle_in(graph: fx.Graph) -> str | None:
    devices = {each.device for each in tensors_in(graph)}
    if len(devices) != 1:
        return "its tensors are not all on one device"
    if any(map(draws_at_random, graph.nodes)):
        return "it may draw at random"
    for node in graph.nodes:
        if not _is_known(node):
            return f"it has {name_of(node) or getattr(node.target, '__name__', node.target)}"
    return process_obstacle() if devices.pop().type == "cuda" else None
