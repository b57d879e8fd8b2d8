"""What rewritten graphs call. Real strides can differ from those of Dynamo's examples, so these look again."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse._activations import ACTIVATIONS
from epifuse._ops import autocast, definitions
from epifuse._ops.convolution import CONVOLUTIONS, adds_bias_after_rounding
from epifuse._ops.elementwise import run_elementwise
from epifuse._ops.embedding import timestep_embedding
from epifuse._ops.form import Form, form_of
from epifuse._ops.layout import contiguous
from epifuse._ops.mlp import Source, run_mlp
from epifuse._ops.norm_conv1d import run_norm_conv1d
from epifuse._patterns.spelling import surely, surely_equal


def _are_compatible(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype and a.device == b.device


def _is_row_major(x: Tensor) -> bool:
    strides = x.stride()
    return surely(strides[-1] == 1) and all(surely(strides[axis - 1] >= strides[axis]) for axis in range(1, x.dim()))


def are_alike(value: Any, gate: Any) -> bool:
    """Whether their product needs no broadcast or promotion, and has one layout whichever comes first."""
    if not _are_compatible(value, gate) or value.dim() == 0 or not surely_equal(value.shape, gate.shape):
        return False
    return surely_equal(value.stride(), gate.stride()) or (_is_row_major(value) and _is_row_major(gate))


def paired(value: Any, gate: Any, form: Form) -> Any:
    if are_alike(value, gate):
        return run_elementwise(value, gate, None, None, -1, form)
    value, gate = ACTIVATIONS[form.value_activation](value), ACTIVATIONS[form.activation](gate)
    y = gate * value if form.gate_first else value * gate
    return y if form.clamp == math.inf else y.clamp(-form.clamp, form.clamp)


def bias_axis(x: Any, bias: Any, dim: int, form: Form) -> int | None:
    """The one axis of x along which `bias` lies, if our kernel can add it. A gate's bias lies along its split."""
    if not _are_compatible(x, bias) or bias.dim() > x.dim():
        return None
    axes = [axis for axis in range(-bias.dim(), 0) if not surely_equal(bias.shape[axis], 1)]
    if len(axes) != 1 or not surely_equal(bias.shape[axes[0]], x.shape[axes[0]]):
        return None
    return axes[0] if not form.gated or (axes[0] - dim) % x.dim() == 0 else None


def biased(x: Tensor, bias: Tensor | None, dim: int, form: Form) -> Tensor:
    if bias is not None:
        axis = bias_axis(x, bias, dim, form)
        if axis is not None:
            return run_elementwise(x, None, bias.flatten(), None, axis, form)
        x = x + bias
    if x.dim() == 0:
        return definitions.elementwise(x, None, None, None, dim, form)
    return run_elementwise(x, None, None, None, dim, form)


def convolved(dim: int, form: Form, exact: bool, x: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> Tensor:
    """A convolution and its epilogue, with the bias added in our kernel where that is allowed."""
    dtype, convolve = autocast.dtype_for(x), CONVOLUTIONS[weight.dim()]
    if dtype is not None:
        x, weight, bias = autocast.cast(x, dtype), autocast.cast(weight, dtype), autocast.cast(bias, dtype)
    fits = x.is_cuda and x.dim() == weight.dim() and (not form.gated or dim % x.dim() == 1)
    if fits and (not exact or adds_bias_after_rounding(x, weight, *options)):
        return run_elementwise(convolve(x, weight, None, *options), None, bias, None, 1, form)
    return run_elementwise(convolve(x, weight, bias, *options), None, None, None, dim, form)


def normed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    norm: str | None,
    eps: float | None,
    with_residual: bool,
) -> tuple[Tensor, Tensor]:
    return run_norm_conv1d(x, weight, bias, norm_weight, norm_bias, norm, eps_for(x, eps), with_residual)


def eps_for(x: Tensor, eps: float | None) -> float:
    """None is `F.rms_norm`'s default."""
    return torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps


def mlp_after_convolution(convolution: Sequence[Any], y: Tensor, forms: tuple[Form, ...], *parameters: Any) -> Tensor:
    """y is `normed_convolution(*convolution)`, which takes less time to run again than its memory is worth."""
    device, dtype, options = y.device.type, autocast.dtype_for(y), convolution[5:7]

    def again(*tensors: Any) -> Tensor:
        with torch.no_grad(), torch.autocast(device, dtype, enabled=dtype is not None):
            return normed_convolution(*tensors, *options, False)[0]  # type: ignore[call-arg]

    return run_mlp(y, forms, *parameters, source=Source(again, convolution[:5]))


def normed_for_linear(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if x.numel() == 0:
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    one_tap = x.new_ones(x.shape[-1], 1, 1)
    if x.dim() == 3:
        return run_norm_conv1d(x, one_tap, None, weight, bias, "layer", eps)[0]
    return run_norm_conv1d(x.reshape(1, -1, x.shape[-1]), one_tap, None, weight, bias, "layer", eps)[0].view(x.shape)


def embedded(t: Tensor, half: int, flip: bool, rate: float, span: float, scale: float) -> Tensor:
    return timestep_embedding(
        t, 2 * half, flip_sin_to_cos=flip, downscale_freq_shift=half - span, scale=scale, max_period=math.exp(-rate)
    )


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv1d(x, weight, bias).mT`, but contiguous."""
    x = contiguous(autocast.cast(x, autocast.dtype_for(x) or x.dtype).mT)
    return run_mlp(x, (form_of("identity"),), weight[..., 0], None, bias, None)
