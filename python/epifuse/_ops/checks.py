"""Argument checks for calls that the native operators, which check for themselves, do not see first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from epifuse._ops.definitions import Parameters
from epifuse._ops.form import Form, layers_of


def tensor(name: str, value: Tensor, rank: int | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a tensor")
    if value.dim() == 0 if rank is None else value.dim() != rank:
        raise ValueError(f"{name} has rank {value.dim()}, but must have {rank or '1 or more'}")


def operand(name: str, value: Tensor | None, x: Tensor, shape: Sequence[int], any_float: bool = False) -> None:
    """If it is there, it has this shape, and x's device and dtype."""
    if value is None:
        return
    tensor(name, value, len(shape))
    if value.device != x.device:
        raise ValueError(f"{name} is on {value.device}, but must be on {x.device}")
    if value.dtype != x.dtype and not (any_float and value.is_floating_point()):
        raise ValueError(f"{name} is {value.dtype}, but must be {x.dtype}")
    if not torch.jit.is_tracing() and tuple(value.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {list(value.shape)}, but must have {list(shape)}")


def _result_width(name: str, width: int, packed: bool) -> int:
    if packed and not torch.jit.is_tracing() and width % 2 != 0:
        raise ValueError(f"{name} has a packed width of {width}, but it must be even")
    return width // 2 if packed else width


def elementwise(
    x: Tensor, gate: Tensor | None, bias: Tensor | None, gate_bias: Tensor | None, dim: int, gated: bool
) -> list[int]:
    """Returns the result's shape."""
    tensor("x", x)
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim is {dim}, but x has rank {x.dim()}")
    shape = list(x.shape)
    operand("x's gate", gate, x, shape)
    operand("bias", bias, x, [shape[dim]])
    operand("bias", gate_bias, x, [shape[dim]])
    shape[dim] = _result_width("x", shape[dim], gated and gate is None)
    return shape


def layer(x: Tensor, depth: int, parameters: Parameters, gated: bool) -> int:
    """For a layer with `depth` inputs. Returns its outputs."""
    weight, gate_weight, bias, gate_bias = parameters
    tensor("weight", weight, 2)
    width = weight.shape[0]
    operand("weight", weight, x, [width, depth])
    operand("weight's gate", gate_weight, x, [width, depth])
    operand("bias", bias, x, [width])
    operand("bias", gate_bias, x, [width])
    return _result_width("weight", width, gated and gate_weight is None)


def mlp(x: Tensor, forms: Sequence[Form], parameters: Sequence[Tensor | None]) -> None:
    tensor("x", x)
    depth = x.shape[-1]
    for form, each in zip(forms, layers_of(parameters), strict=True):
        depth = layer(x, depth, each, form.gated)
