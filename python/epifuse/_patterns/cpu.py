"""Where our CPU kernels are faster than PyTorch's. The `cpu` suite of the benchmark measures them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from epifuse._ops.form import Form

# Activations on which they are not, by whether the dtype is float32 and whether there is a gate.
_NO_FASTER = {
    (True, False): ("identity", "relu", "silu", "sigmoid", "gelu", "mish"),
    (True, True): ("identity", "sigmoid", "gelu"),
    (False, False): ("identity", "relu", "softsign"),
    (False, True): ("identity",),
}


def gains_on_cpu(epilogues: Sequence[tuple[Form, Tensor]]) -> bool:
    """Whether more of their columns gain than do not."""
    balance = 0
    for form, result in epilogues:
        is_faster = form.activation not in _NO_FASTER[result.dtype == torch.float32, form.gated]
        width = result.shape[-1] if result.dim() and isinstance(result.shape[-1], int) else 1
        balance += width if is_faster else -width
    return balance > 0
