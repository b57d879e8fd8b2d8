"""The chains that models have between their products."""

import math

import torch
import torch.nn.functional as F

from epifuse._activations import ACTIVATIONS
from random_programs import interleaved

_UNARY = "neg abs square reciprocal sqrt rsqrt exp expm1 log log1p sin cos erf"
POINTWISE = {
    **{name: getattr(torch, name) for name in _UNARY.split()},
    **{name: each for name, each in ACTIVATIONS.items() if name != "identity"},
    **{
        name: getattr(F, name)
        for name in ("leaky_relu", "elu", "softplus", "hardsigmoid", "hardswish", "hardtanh", "relu6")
    },
    **{f"x ** {power}": lambda x, power=power: x**power for power in (2, 3, 0.5, -0.5, -1, 1.7)},
    "scalars": lambda x: (0.3 - x) / 1.7 + 0.1 * x - 2.3 / x,
    "clamp": lambda x: x.clamp(-0.3, 0.7),
    "bounds that are met": lambda x: x.clamp_min(-0.5).clamp_max(1),
    "where": lambda x: torch.where(x >= 0.3, x, 0.1),
    "gelu_new": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0)))),
    "clamped gate": lambda x: (
        (x.clamp(min=-7.0, max=7.0) + 1) * (x.clamp(max=7.0) * torch.sigmoid(x.clamp(max=7.0) * 1.702))
    ),
}


def modulated(x, y, gate, scale, shift):
    x = x + gate[:, None] * y
    return x, F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


ROWS = {
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w, w * 1) * 2,
    "layer_norm, no bias": lambda x, w: F.layer_norm(x, w.shape, w) * 2,
    "rms_norm": lambda x, w: F.rms_norm(x, w.shape, w) * 2,
    "mean": lambda x, w: (x * w).mean(-1),
    "sum": lambda x, w: (x * w).sum(-1, keepdim=True) + x,
}


def by_halves(x, cos, sin):
    return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin


def by_pairs(x, cos, sin):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return (x.float() * cos + torch.stack([-imaginary, real], -1).flatten(3).float() * sin).to(x.dtype)


def by_slices(x, cos, sin):
    out, (even, odd) = torch.empty_like(x), x.unflatten(-1, (-1, 2)).unbind(-1)
    out[..., 0::2] = even * cos[..., 0::2] - odd * sin[..., 1::2]
    out[..., 1::2] = even * sin[..., 1::2] + odd * cos[..., 0::2]
    return out.type_as(x)


def by_complex(x, cos, sin):
    turns = torch.view_as_complex(cos.unflatten(-1, (-1, 2)))
    return (
        torch.view_as_real(torch.view_as_complex(x.to(cos.dtype).unflatten(-1, (-1, 2))) * turns).flatten(3).type_as(x)
    )


def in_part(x, cos, sin):
    return torch.cat([interleaved(x[..., :16]) * cos[..., :16], x[..., 16:].float()], -1)


ROTARY = [by_halves, by_pairs, by_slices, by_complex, in_part]
