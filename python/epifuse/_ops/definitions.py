"""Every operation in plain PyTorch: its specification, its test oracle and its fallback."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse._activations import ACTIVATIONS
from epifuse._ops.form import Form

# A layer's weight, gate weight, bias and gate bias.
Parameters = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


def _biased(x: Tensor, bias: Tensor | None, dim: int) -> Tensor:
    return x if bias is None else x + bias.view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


def elementwise(
    x: Tensor, gate: Tensor | None, bias: Tensor | None, gate_bias: Tensor | None, dim: int, form: Form
) -> Tensor:
    x = _biased(x, bias, dim)
    if not form.gated:
        return ACTIVATIONS[form.activation](x)
    if gate is not None:
        value, gate = x, _biased(gate, gate_bias, dim)
    elif form.gate_first:
        gate, value = x.chunk(2, dim)
    else:
        value, gate = x.chunk(2, dim)
    y = ACTIVATIONS[form.value_activation](value) * ACTIVATIONS[form.activation](gate)
    return y if form.clamp == math.inf else y.clamp(-form.clamp, form.clamp)


def mlp(x: Tensor, layers: Sequence[Parameters], forms: Sequence[Form]) -> Tensor:
    for (weight, gate_weight, bias, gate_bias), form in zip(layers, forms, strict=True):
        gate = None if gate_weight is None else F.linear(x, gate_weight, gate_bias)
        x = elementwise(F.linear(x, weight, bias), gate, None, None, -1, form)
    return x


def multi_linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple(F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))


def norm_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    norm: str | None,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    channels, _, taps = weight.shape
    if norm is not None:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if norm == "layer":
            x = F.layer_norm(x, (int(channels),), eps=eps)
        else:  # written out, since F.rms_norm does not export to ONNX
            x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
        x = x if norm_weight is None else x * norm_weight
        x = x if norm_bias is None else x + norm_bias
    x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if not torch.jit.is_tracing() and x.shape[1] == 0:  # which F.conv1d refuses
        return _biased(x * weight.sum((1, 2), dtype=dtype), bias, -1)
    y = F.conv1d(x.transpose(1, 2), weight, bias, padding=int(taps) // 2, groups=int(channels))
    return y.transpose(1, 2).contiguous()


def timestep_embedding(
    t: Tensor, dim: int, flip_sin_to_cos: bool, shift: float, scale: float, max_period: float, dtype: torch.dtype
) -> Tensor:
    half = dim // 2
    steps = torch.arange(half, dtype=torch.float32, device=t.device)
    angles = scale * (t.float().unsqueeze(-1) * torch.exp(-math.log(max_period) * steps / (half - shift)))
    waves = [angles.cos(), angles.sin()] if flip_sin_to_cos else [angles.sin(), angles.cos()]
    return F.pad(torch.cat(waves, -1), (0, dim % 2)).to(dtype)
