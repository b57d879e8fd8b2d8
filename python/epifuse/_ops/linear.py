"""Linear layers with their activations and gates, alone or in an MLP."""

import dataclasses
from collections.abc import Iterable

from torch import Tensor

from epifuse._ops import autocast, checks, definitions
from epifuse._ops.form import Form, Operand, OptionalOperand, form_of, gated_operands, layers_of
from epifuse._ops.mlp import run_mlp
from epifuse._ops.proofs import are_proved, in_generated_kernels


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """One layer of `mlp`: the arguments of `linear`, or with `gated=True` those of `linear_glu`."""

    weight: Operand
    bias: OptionalOperand = None
    _: dataclasses.KW_ONLY
    activation: str = "identity"
    gated: bool = False
    gate_first: bool = False
    value_activation: str = "identity"
    clamp: float | None = None


def _run(x: Tensor, forms: tuple[Form, ...], *parameters: Tensor | None) -> Tensor:
    if are_proved(forms, x, autocast.dtype_for(x)):
        return run_mlp(x, forms, *parameters)
    if autocast.dtype_for(x) is None:
        checks.mlp(x, forms, parameters)
    return in_generated_kernels(definitions.mlp, x, layers_of(parameters), forms)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str = "identity") -> Tensor:
    """`activation(F.linear(x, weight, bias))`."""
    return _run(x, (form_of(activation),), weight, None, bias, None)


def linear_glu(
    x: Tensor,
    weight: Operand,
    bias: OptionalOperand = None,
    *,
    activation: str,
    gate_first: bool = False,
    value_activation: str = "identity",
    clamp: float | None = None,
) -> Tensor:
    """`glu(F.linear(x, weight, bias), ...)`.

    `weight` and `bias` are packed along their first axis, value half first unless `gate_first`, or are `(value, gate)`
    pairs.
    """
    form = form_of(activation, True, gate_first, value_activation, clamp)
    return _run(x, (form,), *gated_operands("weight", weight, bias, 0, gate_first))


def mlp(x: Tensor, layers: Iterable[Layer]) -> Tensor:
    """The layers one after another. Backward fuses each activation's derivative into the next layer's product."""
    forms: list[Form] = []
    parameters: list[Tensor | None] = []
    for layer in layers:
        if not isinstance(layer, Layer):
            raise TypeError(f"layers holds a {type(layer).__name__}, but must hold epifuse.Layer objects")
        forms.append(form_of(layer.activation, layer.gated, layer.gate_first, layer.value_activation, layer.clamp))
        if layer.gated:
            parameters += gated_operands("weight", layer.weight, layer.bias, 0, layer.gate_first)
        else:
            parameters += [layer.weight, None, layer.bias, None]  # type: ignore[list-item]
    if not forms:
        raise ValueError("layers is empty, but must hold at least one Layer")
    return _run(x, tuple(forms), *parameters)
