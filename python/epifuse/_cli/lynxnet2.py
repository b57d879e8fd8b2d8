"""The LYNXNet2 denoiser of DiffSinger, in plain PyTorch and with its module layout, for the demo and the benchmark."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Gate(torch.autograd.Function):
    """A GLU that saves its two partial derivatives, and not its operands, as DiffSinger's do in training."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gate: Tensor, kind: str) -> Tensor:
        opening = torch.atan(gate) if kind == "atan" else F.softsign(gate)
        below = 1 + gate * gate if kind == "atan" else (1 + gate.abs()) * (1 + gate.abs())
        carried, by_value = value, opening
        if kind == "double":
            carried = F.softsign(value)
            by_value = opening * (1 - carried.abs()) * (1 - carried.abs())
        ctx.save_for_backward(by_value, carried / below)
        return carried * opening

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        by_value, by_gate = ctx.saved_tensors
        return grad * by_value, grad * by_gate, None


class _GLU(nn.Module):
    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def halves(self, x: Tensor) -> tuple[Tensor, ...]:
        return torch.split(x, x.size(self.dim) // 2, dim=self.dim)


class ATanGLU(_GLU):
    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.halves(x)
        return _Gate.apply(value, gate, "atan") if self.training else value * torch.atan(gate)


class SoftSignGLU(_GLU):
    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.halves(x)
        return _Gate.apply(value, gate, "softsign") if self.training else value * F.softsign(gate)


class DoubleSoftSignGLU(_GLU):
    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.halves(x)
        return _Gate.apply(value, gate, "double") if self.training else F.softsign(value) * F.softsign(gate)


class SwiGLU(_GLU):
    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.halves(x)
        opening = F.silu(gate)
        if x.dtype == torch.float16:
            peak = value.detach().abs().max().float() * opening.detach().abs().max().float()
            if peak > 1000:  # scaled down, so that the product cannot overflow before it is bounded
                shrink = (1000 / peak).half()
                return (value * (opening * shrink)).clamp(-1000 * shrink, 1000 * shrink) / shrink
        return value * opening


GLUS = {"atanglu": ATanGLU, "softsign_glu": SoftSignGLU, "double_softsign_glu": DoubleSoftSignGLU, "swiglu": SwiGLU}


class Transpose(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)


class LYNXNet2Block(nn.Module):
    def __init__(self, channels: int, glu_type: str = "atanglu", dropout: float = 0.0) -> None:
        super().__init__()
        glu = GLUS[glu_type]()
        self.net = nn.Sequential(
            nn.LayerNorm(channels),
            Transpose(),
            nn.Conv1d(channels, channels, 31, padding=15, groups=channels),
            Transpose(),
            nn.Linear(channels, 2 * channels),
            glu,
            nn.Linear(channels, 2 * channels),
            glu,
            nn.Linear(channels, channels),
            nn.Dropout(dropout) if dropout > 0 else nn.Identity(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.net(x)


class SinusoidalPosEmb(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, t: Tensor) -> Tensor:
        half = self.dim // 2
        angles = t[:, None] * torch.exp(torch.arange(half, device=t.device) * (-math.log(10000) / (half - 1)))
        return torch.cat([angles.sin(), angles.cos()], -1)


CONDITION_CHANNELS = 384


class LYNXNet2(nn.Module):
    """DiffSinger starts `output_projection` at zero, which would make every comparison pass. Here it is random."""

    def __init__(self, channels: int = 1024, bins: int = 128, layers: int = 6, glu_type: str = "atanglu") -> None:
        super().__init__()
        self.bins = bins
        self.input_projection = nn.Linear(bins, channels)
        self.conditioner_projection = nn.Conv1d(CONDITION_CHANNELS, channels, 1)
        self.diffusion_embedding = nn.Sequential(
            SinusoidalPosEmb(channels), nn.Linear(channels, 4 * channels), nn.GELU(), nn.Linear(4 * channels, channels)
        )
        self.residual_layers = nn.ModuleList(LYNXNet2Block(channels, glu_type) for _ in range(layers))
        self.norm = nn.LayerNorm(channels)
        self.output_projection = nn.Linear(channels, bins)

    def forward(self, spec: Tensor, step: Tensor, condition: Tensor) -> Tensor:
        """`spec` and the result are [B, 1, bins, T], `step` is [B] and `condition` [B, 384, T]."""
        x = self.input_projection(spec[:, 0].transpose(1, 2))
        x = x + self.conditioner_projection(condition).transpose(1, 2)
        x = x + self.diffusion_embedding(step).unsqueeze(1)
        for layer in self.residual_layers:
            x = layer(x)
        return self.output_projection(self.norm(x)).transpose(1, 2)[:, None]


def denoising_batch(bins: int, batch: int, frames: int, device: str, seed: int) -> tuple[tuple[Tensor, ...], Tensor]:
    """The model's inputs, and the noise that it should find. The condition holds the clean signal, so it can learn."""
    generator = torch.Generator(device).manual_seed(seed)
    condition = torch.randn(batch, CONDITION_CHANNELS, frames, device=device, generator=generator)
    noise = torch.randn(batch, 1, bins, frames, device=device, generator=generator)
    level = torch.rand(batch, 1, 1, 1, device=device, generator=generator)
    spec = (1 - level) * condition[:, None, :bins] + level * noise
    return (spec, 1000 * level.flatten(), condition), noise
