"""One call of each differentiable operation, for the tests that all of them must pass."""

import dataclasses
from collections.abc import Callable

import pytest
import torch

import epifuse
from epifuse import Layer
from support import layer, randn


@dataclasses.dataclass
class Operation:
    function: Callable
    parameters: Callable  # from (device, dtype); x is always [2, T, 64]

    def inputs(self, device, dtype=torch.float32, length=40, grad=True):
        tensors = (randn(2, length, 64, device=device, dtype=dtype), *self.parameters(device, dtype))
        return [tensor.requires_grad_(grad) for tensor in tensors]

    def __call__(self, *inputs):
        return self.function(*inputs)


def _bias(device, dtype):
    return [randn(64, device=device, dtype=dtype)]


def _convolution(device, dtype):
    return [randn(64, 1, 7, device=device, dtype=dtype), *_bias(device, dtype), *_bias(device, dtype)]


OPERATIONS = {
    "activate": Operation(lambda x, b: epifuse.activate(x, "swoosh_r", bias=b), _bias),
    "glu": Operation(lambda x, b: epifuse.glu(x, "silu", bias=b, clamp=50.0), _bias),
    "linear": Operation(lambda *args: epifuse.linear(*args, activation="gelu"), lambda *kind: layer(48, 64, *kind)),
    "linear_glu": Operation(
        lambda *args: epifuse.linear_glu(*args, activation="atan"), lambda *kind: layer(48, 64, *kind)
    ),
    "mlp": Operation(
        lambda x, *p: epifuse.mlp(x, [Layer(*p[:2], activation="silu", gated=True), Layer(*p[2:])]),
        lambda *kind: (*layer(96, 64, *kind), *layer(32, 48, *kind)),
    ),
    "multi_linear": Operation(
        lambda x, *p: torch.mul(*epifuse.multi_linear(x, p[::2], p[1::2])),
        lambda *kind: (*layer(32, 64, *kind), *layer(32, 64, *kind)),
    ),
    "norm_conv1d": Operation(
        lambda x, w, b, g: epifuse.norm_conv1d(x, w, b, norm="layer", norm_weight=g), _convolution
    ),
}

every_operation = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
