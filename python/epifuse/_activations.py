"""Each activation's definition in plain PyTorch. Its kernel, of the same name, is in src/kernels/activations."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

SWOOSH_LEAK = 0.08
SWOOSH_SHIFTS = {"swoosh_l": 4.0, "swoosh_r": 1.0}


def _swoosh(x: Tensor, shift: float, offset: float) -> Tensor:
    z = x - shift
    # The tracing exporter has no logaddexp.
    soft = F.softplus(z) if torch.jit.is_tracing() else torch.logaddexp(torch.zeros_like(z), z)
    return soft - SWOOSH_LEAK * x - offset


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": lambda x: F.relu(x),
    "silu": lambda x: F.silu(x),
    "sigmoid": lambda x: torch.sigmoid(x),
    "tanh": lambda x: torch.tanh(x),
    "gelu": lambda x: F.gelu(x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "softsign": lambda x: F.softsign(x),
    "atan": lambda x: torch.atan(x),
    "swoosh_l": lambda x: _swoosh(x, SWOOSH_SHIFTS["swoosh_l"], 0.035),
    "swoosh_r": lambda x: _swoosh(x, SWOOSH_SHIFTS["swoosh_r"], 0.313261687),
    "mish": lambda x: F.mish(x),
}
