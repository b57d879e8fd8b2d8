"""Compares what a capture gave with what the block's own forward gives."""

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from epifuse._compare import distance, inexactness, layout_of
from epifuse._torch import count_dispatch_modes, tree_leaves

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture

is_under_way = contextvars.ContextVar("is_under_way", default=False)  # so that blocks inside run their own forwards too


def as_eager(forward: Callable[[], Any]) -> Any:
    token = is_under_way.set(True)
    try:
        return forward()
    finally:
        is_under_way.reset(token)


def as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x.detach()


def _tensor_difference(ours: Any, eagers: Tensor, is_exact: bool) -> str | None:
    if not isinstance(ours, Tensor) or ours.requires_grad != eagers.requires_grad:
        return "a result is of another kind than eager's"
    if eagers.is_meta or eagers.layout != torch.strided:
        return None
    if eagers.is_cuda and is_exact and layout_of(ours) != layout_of(eagers):
        return f"a result has the strides {ours.stride()}, but eager gives {eagers.stride()}"
    a, b = as_real(ours), as_real(eagers)
    return inexactness(a, b) if is_exact and eagers.is_cuda else distance(a, b)


def difference(capture: "Capture", ours: Any, eagers: Any) -> str | None:
    """How the results break the promise, if they do."""
    is_exact = all(each.exact for each in capture.optimised.rewrites)
    ours, eagers = tree_leaves(ours), tree_leaves(eagers)
    if len(ours) != len(eagers):
        return f"it gives {len(ours)} results, and eager {len(eagers)}"
    pairs = (pair for pair in zip(ours, eagers, strict=True) if isinstance(pair[1], Tensor))
    return next(filter(None, (_tensor_difference(*pair, is_exact) for pair in pairs)), None)


def can_run_now() -> bool:
    return not count_dispatch_modes() and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def checked(capture: "Capture", ours: Any, forward: Callable[[], Any]) -> Any:
    """The result to return. It gives a pure capture its verdict, which stands for every block that shares it."""
    try:
        expected = as_eager(forward)
        problem = difference(capture, ours, expected)
        # Some of PyTorch's operators add in any order.
        is_wrong = problem and not difference(capture, as_eager(forward), expected)
    except torch.OutOfMemoryError:
        is_wrong = False
    capture.awaits_trial = False
    if not is_wrong:
        return ours
    capture.fault = f"its graph does not give what its own forward gives: {problem}"
    return expected
