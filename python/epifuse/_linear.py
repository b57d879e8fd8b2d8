"""Linear layers with their activations and gates, alone or in a chain."""

import dataclasses
from collections.abc import Iterable, Sequence

import torch
from epifuse import _autocast, _checks, _definitions
from epifuse._chain import Chain, run_layers
from epifuse._definitions import Parameters
from epifuse._form import Form, Operand, OptionalOperand, form_of, gated_operands, layers_of
from epifuse._routing import is_native, needs_grad, product_route, refuse_forced_hopper
from torch import Tensor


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


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str = "identity") -> Tensor:
    """`activation(F.linear(x, weight, bias))`."""
    return run_chain(x, (form_of(activation),), weight, None, bias, None)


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
    return run_chain(x, (form,), *gated_operands("weight", weight, bias, 0, gate_first))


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
    return run_chain(x, tuple(forms), *parameters)


def _check(x: Tensor, forms: Sequence[Form], layers: Sequence[Parameters], any_float: bool) -> None:
    _checks.tensor("x", x)
    depth = x.shape[-1]
    for form, layer in zip(forms, layers, strict=True):
        depth = _checks.layer(x, depth, layer, form.gated, any_float)


def _are_float32(x: Tensor, parameters: Sequence[Tensor | None]) -> bool:
    """Outside a compiler, which fuses casts itself."""
    if torch.compiler.is_dynamo_compiling() or type(x) is not Tensor:
        return False
    return all(each is None or each.dtype == torch.float32 for each in parameters)


def run_chain(x: Tensor, forms: tuple[Form, ...], *parameters: Tensor | None) -> Tensor:
    """`parameters` has four entries for each form, as `layers_of` reads them."""
    dtype, native = _autocast.dtype_for(x), is_native(x, *parameters)
    trains = native and needs_grad(x, *parameters)
    # Our operators cast faster, but know nothing of how a weight's cast bears on a strided input's product.
    casts_inside = dtype is not None and native and x.is_contiguous() and (not trains or _are_float32(x, parameters))
    if dtype is not None and (trains or not casts_inside):
        x = _autocast.cast(x, dtype)
    if dtype is not None and not casts_inside:
        parameters = tuple([_autocast.cast_weight(parameter, dtype) for parameter in parameters])
        dtype = None
    if native and not trains:
        return run_layers(x, forms, parameters, product_route(x, dtype or x.dtype, parameters[:2]), dtype)

    layers = layers_of(parameters)
    _check(x, forms, layers, casts_inside)
    if not native:
        refuse_forced_hopper()
        return _definitions.mlp(x, layers, forms)
    route = product_route(x, x.dtype, parameters[:2])
    frozen = 0
    while not needs_grad(x, *layers[frozen]):
        frozen += 1
    if frozen > 0:  # these save nothing
        x = run_layers(x, forms[:frozen], parameters[: 4 * frozen], route, dtype)
    return Chain.apply(forms[frozen:], route, x, *parameters[4 * frozen :])
