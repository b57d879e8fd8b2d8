"""Cross-entropy from 16-bit logits, with the loss that eager gets from their float32 copy, and no such copy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse._compare import inexactness
from epifuse._ops import operators
from epifuse._ops.autograd import Gradients, apply, needs_definition, through_definition
from epifuse._ops.cache import kept_verdict
from epifuse._ops.operators import call
from epifuse._ops.proofs import unobserved
from epifuse._ops.routing import is_native, needs_grad
from epifuse._torch import is_graph_kept, top_saved_hooks

LEAST_CLASSES, _ALIGNMENT = 12288, 8  # as in src/kernels/loss/cross_entropy.hpp
_ROWS_OF_A_PROOF = 64


def cross_entropy(logits: Tensor, targets: Tensor, ignored: int, reduction: str) -> Tensor:
    """The logits may have any number of leading axes. The sum over them is left to PyTorch."""
    rows = logits.reshape(-1, logits.shape[-1])
    if not (rows.is_cuda and len(rows) and is_native(rows, targets)):
        return F.cross_entropy(rows.float(), targets, ignore_index=ignored, reduction=reduction)
    operands = _as_our_kernel_takes(rows), targets.contiguous(), ignored
    results = (
        apply(_Picked, *operands) if needs_grad(rows) else call(operators.pick_log_probabilities, *operands, False)
    )
    return F.nll_loss(results[0], results[1], reduction=reduction)


def _as_our_kernel_takes(rows: Tensor) -> Tensor:
    is_ready = rows.is_contiguous() and rows.data_ptr() % _ALIGNMENT == 0
    return rows if is_ready else rows.clone(memory_format=torch.contiguous_format)


def _definition(logits: Tensor, targets: Tensor) -> Tensor:
    """A target that is no class gets no gradient."""
    return logits.float().log_softmax(1).gather(1, targets.clamp(0, logits.shape[1] - 1)[:, None])


class _Picked(torch.autograd.Function):
    """Eager lets the logits be edited before backward, so it saves a copy, in which backward writes their gradient.

    That copy is a result too, so that second derivatives can flow back through it.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, ignored: int) -> tuple[Tensor, ...]:
        picked, classes, statistics, copy = call(operators.pick_log_probabilities, logits, targets, ignored, True)
        ctx.save_for_backward(copy, targets, statistics)
        ctx.owns_copy = top_saved_hooks(False) is None
        ctx.set_materialize_grads(False)
        return picked, classes, copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None, grad_copy: Tensor | None) -> Gradients:
        if grad is None:
            return grad_copy, None, None
        copy, targets, statistics = ctx.saved_tensors
        if needs_definition(grad):
            found: Any = through_definition(lambda x: [_definition(x, targets)], [copy], [True], [grad])[0]
        else:
            options = targets, statistics, ctx.owns_copy and not is_graph_kept()
            found = call(operators.pick_log_probabilities_backward, grad, _as_our_kernel_takes(copy), *options)
        return found if grad_copy is None else found + grad_copy, None, None


def _matches_eager(width: int, dtype: torch.dtype, device: torch.device) -> bool | None:
    """Each target is its row's one large logit, so that the last bit of the sum shows."""
    if torch.cuda.is_current_stream_capturing():
        return None
    generator, targets = torch.Generator(device).manual_seed(0), torch.arange(_ROWS_OF_A_PROOF, device=device)
    logits = torch.randn(_ROWS_OF_A_PROOF, width, generator=generator, dtype=dtype, device=device)
    logits.diagonal().fill_(logits[0].float().logsumexp(0))
    ours = call(operators.pick_log_probabilities, logits, targets, -1, False)[0]
    return inexactness(ours, _definition(logits, targets)) is None


def has_eagers_loss(width: int, dtype: torch.dtype, device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    with torch.cuda.device(device), unobserved(), operators.uncounted():
        question = f"cross-entropy over {width} in {dtype}"
        return bool(kept_verdict(question, device, lambda: _matches_eager(width, dtype, device)))
