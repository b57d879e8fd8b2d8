"""DiffSinger's fused-kernel functions, with its names.

Patched blocks train with `exact=False`, and keep eager's bits in eval. A block's own GLU decides the maths: the
`glu_type` arguments are accepted and have no effect.
"""

import itertools
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from epifuse._capture.flag import is_capturing
from epifuse._fuse import fuse_with
from epifuse._fuse.site import Options
from epifuse._ops import definitions
from epifuse._ops.elementwise import glu
from epifuse._ops.form import form_of
from epifuse._ops.linear import linear_glu

__all__ = [
    "DoubleSoftSignGLU",
    "SoftSignGLU",
    "fused_linear_softsign_glu",
    "patch_acoustic_model",
    "patch_diffusion_module",
    "patch_lynxnet2_model",
    "patch_variance_model",
    "warmup_fused_backbone",
    "warmup_fused_backbones",
    "wrap_lynxnet2_block",
]


class SoftSignGLU(nn.Module):
    """`value * softsign(gate)`, with the value first along `dim`."""

    _value_activation = "identity"

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        if is_capturing():  # so that the matcher can join it to the layer before
            form = form_of("softsign", True, value_activation=self._value_activation)
            return definitions.elementwise(x, None, None, None, self.dim, form)
        return glu(x, "softsign", dim=self.dim, value_activation=self._value_activation)


class DoubleSoftSignGLU(SoftSignGLU):
    """`softsign(value) * softsign(gate)`, with the value first along `dim`."""

    _value_activation = "softsign"


def fused_linear_softsign_glu(x: Tensor, weight: Tensor, bias: Tensor | None, is_double: bool = False) -> Tensor:
    return linear_glu(x, weight, bias, activation="softsign", value_activation="softsign" if is_double else "identity")


def _is_block(module: nn.Module) -> bool:
    return any(kind.__name__ == "LYNXNet2Block" for kind in type(module).__mro__)


def _wrap(block: nn.Module) -> bool:
    linears = [each for each in block.modules() if isinstance(each, nn.Linear)]
    has_gates = any(first.out_features == 2 * second.in_features for first, second in itertools.pairwise(linears))
    if has_gates:
        fuse_with(block, Options(exact_in_eval=True, exact_in_training=False))
    else:
        warnings.warn(f"this {type(block).__name__} has an unexpected layout, and stays unpatched", stacklevel=3)
    return has_gates


def wrap_lynxnet2_block(block: nn.Module, glu_type: str = "softsign_glu") -> nn.Module:
    """Patches the block in place and returns it. One with an unexpected layout warns and stays as it is."""
    _wrap(block)
    return block


def patch_lynxnet2_model(model: nn.Module, glu_type: str = "softsign_glu") -> int:
    """Returns the number of LYNXNet2 blocks that are now patched."""
    return sum(_wrap(module) for module in model.modules() if _is_block(module))


def patch_diffusion_module(diffusion: nn.Module, glu_type: str = "softsign_glu") -> int:
    """`patch_lynxnet2_model` on its `denoise_fn` and `velocity_fn`."""
    backbones = {getattr(diffusion, name, None) for name in ("denoise_fn", "velocity_fn")}
    return sum(patch_lynxnet2_model(backbone) for backbone in backbones if isinstance(backbone, nn.Module))


def _patch_parts(model: nn.Module, *names: str) -> int:
    parts = (getattr(model, name, None) for name in names)
    return sum(patch_diffusion_module(part) for part in parts if part is not None)


def patch_acoustic_model(model: nn.Module, glu_type: str = "softsign_glu") -> int:
    """`patch_diffusion_module` on its `diffusion`."""
    return _patch_parts(model, "diffusion")


def patch_variance_model(model: nn.Module, glu_type: str = "softsign_glu") -> int:
    """`patch_diffusion_module` on its `pitch_predictor` and `variance_predictor`, where it has them."""
    return _patch_parts(model, "pitch_predictor", "variance_predictor")


def warmup_fused_backbone(
    backbone: nn.Module,
    max_frames: int | None = None,
    autocast_dtype: torch.dtype | None = None,
    M: int | None = None,
    *,
    glu_type: str = "softsign_glu",
    num_channels: int | None = None,
) -> int:
    """Returns 0, the number of sizes tuned. It takes the arguments of each of DiffSinger's versions."""
    return 0


def warmup_fused_backbones(backbones: Iterable[nn.Module], max_frames: int | None, precision: str) -> None:
    """Returns at once: nothing is tuned for a size."""
