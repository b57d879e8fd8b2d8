"""Whether a prebuilt activation has this PyTorch's bits. They move with its formulas, and with CUDA's math library."""

import functools

import torch

from epifuse._activations import ACTIVATIONS
from epifuse._compare import hard_values, inexactness
from epifuse._ops.elementwise import activate


def _is_verified(device: torch.device) -> bool:
    """`epifuse verify` has passed here."""
    is_hopper = torch.cuda.get_device_capability(device) == (9, 0)
    return is_hopper and torch.__version__.startswith("2.11.") and torch.version.cuda == "13.0"


@functools.cache
def _agrees(activation: str, dtype: torch.dtype, device: torch.device) -> bool:
    with torch._subclasses.fake_tensor.unset_fake_temporarily(), torch.autocast(device.type, enabled=False):
        x = hard_values(dtype, device)
        return inexactness(activate(x, activation), ACTIVATIONS[activation](x)) is None


def has_eagers_bits(activation: str, dtype: torch.dtype, device: torch.device) -> bool:
    if device.type != "cuda" or activation == "identity" or _is_verified(device):
        return True
    return not torch.cuda.is_current_stream_capturing() and _agrees(activation, dtype, device)
