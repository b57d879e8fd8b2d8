"""What follows a sum, and how gated operands are passed around.

Inside the package an operand is two values, `first` and `second`. Without a gate only `first` is used. With one,
`first` is packed, or the two are the value and the gate.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from epifuse import _native
from epifuse._activations import ACTIVATIONS

Operand = Tensor | tuple[Tensor, Tensor]
OptionalOperand = Tensor | tuple[Tensor | None, Tensor | None] | None

_PAIRS = (tuple, list)
_NUMBERS = {name: _native.activation_number(name) for name in ACTIVATIONS}
GATED, _GATE_FIRST = 1 << 16, 1 << 17

# What `elementwise_backward` is asked for. It returns those, in this order.
FIRST, SECOND, FIRST_BIAS, SECOND_BIAS = 1, 2, 4, 8


class Form(NamedTuple):
    activation: str
    gated: bool
    gate_first: bool
    value_activation: str
    clamp: float  # inf for none
    code: int  # all but the clamp, as src/torch/form.hpp reads it

    @property
    def is_identity(self) -> bool:
        return self.activation == "identity" and not self.gated


def _number(argument: str, name: str) -> int:
    if not isinstance(name, str) or name not in _NUMBERS:
        raise ValueError(f"{argument} is {name!r}, but must be one of {', '.join(ACTIVATIONS)}")
    return _NUMBERS[name]


def _make_form(activation: str, gated: bool, gate_first: bool, value_activation: str, clamp: float | None) -> Form:
    code = _number("activation", activation)
    if value_activation != "identity":
        code |= _number("value_activation", value_activation) << 8
    if clamp is not None and not (isinstance(clamp, (int, float)) and clamp > 0):
        raise ValueError(f"clamp is {clamp!r}, but must be a positive number or None")
    if gated:
        code |= GATED | _GATE_FIRST if gate_first else GATED
    elif gate_first or value_activation != "identity" or clamp is not None:
        raise ValueError("gate_first, value_activation and clamp need gated=True")
    return Form(activation, gated, gate_first, value_activation, math.inf if clamp is None else float(clamp), code)


_COMMON_FORMS = {
    name: [
        _make_form(name, gated, gate_first, "identity", None)
        for gated, gate_first in ((False, False), (True, False), (True, True))
    ]
    for name in ACTIVATIONS
}


def form_of(
    activation: str,
    gated: bool = False,
    gate_first: bool = False,
    value_activation: str = "identity",
    clamp: float | None = None,
) -> Form:
    is_common = clamp is None and value_activation == "identity" and (gated or not gate_first)
    if is_common and type(activation) is str and activation in _COMMON_FORMS:
        return _COMMON_FORMS[activation][2 if gate_first else 1 if gated else 0]
    return _make_form(activation, gated, gate_first, value_activation, clamp)


def halves(name: str, packed: Tensor, dim: int, gate_first: bool) -> tuple[Tensor, Tensor]:
    """The value and the gate, as views."""
    if not isinstance(packed, Tensor):
        raise TypeError(f"{name} is a {type(packed).__name__}, but must be a tensor or a (value, gate) pair")
    if not -packed.dim() <= dim < packed.dim():
        raise ValueError(f"dim is {dim}, but {name} has rank {packed.dim()}")
    if packed.shape[dim] % 2 != 0:
        raise ValueError(f"{name} has a packed width of {packed.shape[dim]}, but it must be even")
    low, high = packed.chunk(2, dim)
    return (high, low) if gate_first else (low, high)


def _pair(name: str, operand: OptionalOperand, dim: int, gate_first: bool) -> tuple[Tensor | None, Tensor | None]:
    if operand is None:
        return None, None
    if not isinstance(operand, _PAIRS):
        return halves(name, operand, dim, gate_first)
    if len(operand) != 2:
        raise ValueError(f"{name} has {len(operand)} items, but must be one tensor or a (value, gate) pair")
    return operand[0], operand[1]


def gated_operands(
    name: str, operand: Operand, bias: OptionalOperand, dim: int, gate_first: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """First and second of the operand, then of its bias. If either is a pair, the other is split to match."""
    if not isinstance(operand, _PAIRS) and not isinstance(bias, _PAIRS):
        return operand, None, bias, None
    value, gate = operand if type(operand) is tuple and len(operand) == 2 else _pair(name, operand, dim, gate_first)
    if value is None or gate is None:
        raise TypeError(f"{name} holds None, but must hold two tensors")
    return (value, gate, None, None) if bias is None else (value, gate, *_pair("bias", bias, 0, gate_first))


def layers_of(flat: Sequence[Any]) -> list[Any]:
    """An MLP's parameters travel in one list: each layer's weight, gate weight, bias and gate bias."""
    return [tuple(flat[first : first + 4]) for first in range(0, len(flat), 4)]
