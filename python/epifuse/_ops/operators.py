"""The raw operators of src/torch: their schemas, their results on fake tensors, and how they are called."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from epifuse import _native
from epifuse._ops import checks, definitions
from epifuse._ops.blas import tell_conditions
from epifuse._ops.failures import call_native
from epifuse._ops.form import FIRST, FIRST_BIAS, GATED, SECOND, SECOND_BIAS, form_of, layers_of
from epifuse._torch import BelowAutograd, call_boxed, count_dispatch_modes, handle_of, tree_leaves

# Each operator is there twice. The native one leaves its failures as values, and the one in graphs raises them.
_library, native_library = torch.library.Library("epifuse", "DEF"), torch.library.Library("epifuse_native", "DEF")

_ELEMENTWISE = "Tensor x, Tensor? gate, Tensor? bias, Tensor? gate_bias, int dim, int form, float clamp"
_MLP = "Tensor x, Tensor?[] parameters, int[] forms, float[] clamps, int route"
_CONV = "Tensor x, Tensor weight, Tensor? bias, Tensor? norm_weight, Tensor? norm_bias, int norm"


def call(operator: Any, *arguments: object) -> Any:
    """Runs an operator whose gradient the caller sees to."""
    if is_dynamo_compiling():
        return operator(*arguments)
    has_mode = count_dispatch_modes()
    if not (has_mode or torch.is_grad_enabled()):  # the guard would take a tenth of a small call's time
        return _call_natively(operator, *arguments)
    with BelowAutograd():
        return call_boxed(handle_of(operator), *arguments) if has_mode else _call_natively(operator, *arguments)


def _call_natively(operator: Any, *arguments: object) -> Any:
    if operator.has_route and torch.cuda.is_initialized():  # some settings cannot be read with no GPU
        tell_conditions()
    return call_native(operator.native, arguments, operator.in_pytorch)


def _multiply_in_pytorch(operator: Any, arguments: Any) -> None:
    """The products that a forward operator asks of PyTorch."""
    if operator is multi_linear:
        definitions.multi_linear(*arguments[:3])
    elif operator in (mlp, mlp_saving, mlp_between):
        x, parameters, codes = arguments[2:5] if operator is mlp_between else arguments[:3]
        definitions.mlp(x, layers_of(parameters), [form_of("identity", bool(code & GATED)) for code in codes])


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    before = _native.library.epifuse_set_in_trial(True)
    try:
        yield
    finally:
        _native.library.epifuse_set_in_trial(before)


def _define(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Turns a function that makes an operator's fake results into that operator."""

    def register(fake: Callable[..., Any]) -> Any:
        name = fake.__name__
        # With needs_exact_strides, Inductor hands over the layout from which the fake results were worked out.
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        native_library.define(name + schema)
        operator, native = (getattr(each, name).default for each in (torch.ops.epifuse, torch.ops.epifuse_native))
        operator.native, operator.in_pytorch = handle_of(native), functools.partial(_multiply_in_pytorch, operator)
        operator.has_route = "int route" in schema and torch.version.cuda is not None

        def refuse_gradients(*arguments: object) -> Any:
            if torch.is_grad_enabled() and any(
                getattr(leaf, "requires_grad", False) for leaf in tree_leaves(arguments)
            ):
                raise RuntimeError(f"{operator} has no derivative: call epifuse's public functions instead")
            return call(operator, *arguments)

        _library.impl(name, refuse_gradients, "Autograd")
        native_library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        for device in "CPU", "CUDA":
            _library.impl(name, functools.partial(_call_natively, operator), device)
        torch.library.register_fake(operator, fake, lib=_library)
        torch.library.register_fake(native, fake, lib=native_library)
        return operator

    return register


@_define(f"({_ELEMENTWISE}) -> Tensor")
def elementwise(
    x: Tensor, gate: Tensor | None, bias: Tensor | None, gate_bias: Tensor | None, dim: int, form: int, clamp: float
) -> Tensor:
    return _result_like(x, dim, checks.elementwise(x, gate, bias, gate_bias, dim, bool(form & GATED))[dim])


def _result_like(x: Tensor, dim: int, width: int) -> Tensor:
    return torch.empty_like(x.narrow(dim, 0, width))


@_define(f"({_ELEMENTWISE}, Tensor(a!) out) -> ()")
def elementwise_out(
    x: Tensor,
    gate: Tensor | None,
    bias: Tensor | None,
    gate_bias: Tensor | None,
    dim: int,
    form: int,
    clamp: float,
    out: Tensor,
) -> None:
    checks.operand("out", out, x, checks.elementwise(x, gate, bias, gate_bias, dim, bool(form & GATED)))


@_define(f"(Tensor grad, {_ELEMENTWISE}, int wanted) -> Tensor[]")
def elementwise_backward(
    grad: Tensor,
    x: Tensor,
    gate: Tensor | None,
    bias: Tensor | None,
    gate_bias: Tensor | None,
    dim: int,
    form: int,
    clamp: float,
    wanted: int,
) -> list[Tensor]:
    width = x.shape[dim]
    results = [torch.empty_like(of) for bit, of in ((FIRST, x), (SECOND, gate)) if wanted & bit and of is not None]
    return results + [x.new_empty(width) for bit in (FIRST_BIAS, SECOND_BIAS) if wanted & bit]


def _layer_results(x: Tensor, layer: Any, form: int) -> list[Tensor]:
    checks.tensor("x", x)
    widths = [checks.layer(x, x.shape[-1], layer, bool(form & GATED))]
    widths += [weight.shape[0] for weight in layer[:2] if weight is not None]
    return [x.new_empty(*x.shape[:-1], width) for width in widths]


def _mlp_results(x: Tensor, parameters: list[Any], forms: list[int], dtype: torch.dtype | None) -> list[Tensor]:
    """The result, then what backward needs, as src/torch/mlp.cpp lists it."""
    if dtype is not None:
        x, parameters = x.to(dtype), [each if each is None else each.to(dtype) for each in parameters]
    saved = []
    for index, layer in enumerate(layers_of(parameters)):
        x, *sums = _layer_results(x, layer, forms[index])
        saved += sums if forms[index] or index + 1 < len(forms) else []
    return [x, *saved]


@_define(f"({_MLP}, ScalarType? dtype) -> Tensor")
def mlp(x: Tensor, parameters: list[Any], forms: list[int], *arguments: Any) -> Tensor:
    return _mlp_results(x, parameters, forms, arguments[-1])[0]


@_define(f"(Tensor[] before, Tensor[] after, {_MLP}) -> Tensor")
def mlp_between(
    before: list[Tensor], after: list[Tensor], x: Tensor, parameters: list[Any], forms: list[int], *arguments: Any
) -> Tensor:
    joined = torch.cat([*before, _mlp_results(x, parameters, forms, None)[0], *after], -1)
    return joined.new_empty(joined.shape)


@_define(f"({_MLP}) -> Tensor[]")
def mlp_saving(x: Tensor, parameters: list[Any], forms: list[int], *arguments: Any) -> list[Tensor]:
    return _mlp_results(x, parameters, forms, None)


@_define(f"(Tensor grad, Tensor[] saved, {_MLP}, int[] needed, bool wide, bool spends=False) -> Tensor[]")
def mlp_backward(grad: Tensor, saved: list[Tensor], x: Tensor, parameters: list[Any], *arguments: Any) -> list[Tensor]:
    needed, wide = arguments[3:5]
    return [
        x.new_empty(of.shape, dtype=torch.float32 if wide and at > 0 else None)
        for at, of in enumerate((x, *parameters))
        if needed[at]
    ]


@_define("(Tensor[] tensors, ScalarType dtype) -> Tensor[]")
def cast(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [each.to(dtype) for each in tensors]


@_define("(Tensor x) -> Tensor")
def contiguous(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@_define("(Tensor x, Tensor[] weights, Tensor?[] biases, int route) -> Tensor[]")
def multi_linear(x: Tensor, weights: list[Tensor], biases: list[Tensor | None], route: int) -> list[Tensor]:
    layers = zip(weights, biases, strict=True)
    return [_layer_results(x, (weight, None, bias, None), 0)[0] for weight, bias in layers]


@_define("(Tensor[] grads, Tensor x, Tensor[] weights, int[] needed, bool wide) -> Tensor[]")
def multi_linear_backward(
    grads: list[Tensor], x: Tensor, weights: list[Tensor], needed: list[int], wide: bool
) -> list[Tensor]:
    shapes = [x.shape, *(each.shape for each in weights), *(each.shape[:1] for each in weights)]
    return [
        x.new_empty(shape, dtype=torch.float32 if wide and at > 0 else None)
        for at, shape in enumerate(shapes)
        if needed[at]
    ]


@_define(f"({_CONV}, float eps, ScalarType dtype) -> (Tensor, Tensor)")
def norm_conv1d(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    norm, _, dtype = arguments[-3:]
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(*x.shape[:2], 2 if norm else 0, dtype=torch.float32)


@_define(f"(Tensor grad, Tensor? grad_residual, Tensor statistics, {_CONV}, int wanted) -> Tensor[]")
def norm_conv1d_backward(
    grad: Tensor, grad_residual: Tensor | None, statistics: Tensor, *arguments: Any
) -> list[Tensor]:
    *operands, _, wanted = arguments
    return [of.new_empty(of.shape) for bit, of in enumerate(operands) if wanted >> bit & 1]


@_define("(Tensor t, int dim, bool flip, float shift, float scale, float max_period, ScalarType dtype) -> Tensor")
def timestep_embedding(t: Tensor, dim: int, *arguments: Any) -> Tensor:
    return t.new_empty(t.shape[0], dim, dtype=arguments[-1])


@_define("(Tensor x, Tensor? seed, bool right, float dropout, bool with_derivative) -> Tensor[]")
def k2_swoosh(x: Tensor, seed: Tensor | None, right: bool, dropout: float, with_derivative: bool) -> list[Tensor]:
    dtypes = [torch.float32] * (1 + with_derivative) + [torch.uint8] * (seed is not None)
    return [x.new_empty(x.shape, dtype=dtype) for dtype in dtypes]


@_define("(Tensor grad, Tensor codes, float dropout, ScalarType dtype) -> Tensor")
def k2_swoosh_backward(grad: Tensor, codes: Tensor, dropout: float, dtype: torch.dtype) -> Tensor:
    return grad.new_empty(grad.shape, dtype=dtype)


@_define("(Tensor logits, Tensor targets, int ignored, bool copies) -> Tensor[]")
def pick_log_probabilities(logits: Tensor, targets: Tensor, ignored: int, copies: bool) -> list[Tensor]:
    picked, statistics = (logits.new_empty(len(logits), width, dtype=torch.float32) for width in (1, 2))
    return [picked, torch.empty_like(targets), statistics, *[torch.empty_like(logits)] * copies]


@_define("(Tensor grad, Tensor logits, Tensor targets, Tensor statistics, bool spends) -> Tensor")
def pick_log_probabilities_backward(grad: Tensor, logits: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(logits)


@_define("(Tensor x, float keep, int seed, int offset, int blocks) -> Tensor")
def dropout_mask(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.uint8)
