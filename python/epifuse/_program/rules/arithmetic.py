"""Rules for arithmetic. Each name here is a row of src/ir/pointwise.hpp, or is made of some."""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._ops.dropout import dropped
from epifuse._ops.proofs import unobserved
from epifuse._patterns.symbols import value_of
from epifuse._program.builder import COMPUTED, WHOLE, Builder, need
from epifuse._program.rules.table import Rule, rule_for
from epifuse._torch import outside_fake_mode


def _row(name: str, *defaults: tuple[str, Any]) -> Rule:
    """One tensor, then numbers with these names and defaults."""

    def rule(b: Builder, input: fx.Node, *args: Any, inplace: bool = False, **kwargs: Any) -> int:
        numbers = dict(defaults) | dict(zip(dict(defaults), args, strict=False)) | kwargs
        need(
            b.result.dtype != torch.bool
            and len(numbers) == len(defaults)
            and not (inplace or any(args[len(defaults) :]))
        )
        return b.add(name, [b.tensor(input), *map(b.constant, numbers.values())])

    return rule


_UNARY = "neg abs square reciprocal sqrt rsqrt exp expm1 log log1p sin cos tanh atan erf sigmoid silu mish"
for _name in (*_UNARY.split(), "hardsigmoid", "hardswish"):
    rule_for(_name)(_row(_name))
rule_for("leaky_relu")(_row("leaky_relu", ("negative_slope", 0.01)))
rule_for("elu")(_row("elu", ("alpha", 1.0)))
rule_for("softplus")(_row("softplus", ("beta", 1.0), ("threshold", 20.0)))


@functools.cache
def _keeps_negative_zero(device: torch.device) -> bool:
    with unobserved():
        return bool(torch.full((8,), -0.0, dtype=torch.float32, device=device).relu().signbit().all())


@rule_for("relu")
def _relu(b: Builder, *args: Any, **kwargs: Any) -> int:
    """Releases differ on -0.0."""
    can_ask = b.device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    return _row("relu_keeping_zeros" if can_ask and _keeps_negative_zero(b.device) else "relu")(b, *args, **kwargs)


def _binary(name: str) -> Rule:
    def rule(b: Builder, input: Any, other: Any) -> int:
        need(b.result.dtype != torch.bool or name == "mul")
        return b.add(name, [b.operand(input), b.operand(other)])

    return rule


for _name in ("mul", "logaddexp", "maximum", "minimum"):
    rule_for(_name)(_binary(_name))


def _sum_of(sign: int) -> Rule:
    def rule(b: Builder, input: Any, other: Any, *, alpha: Any = 1) -> int:
        if alpha == 1:
            return _binary("add" if sign > 0 else "sub")(b, input, other)
        need(isinstance(alpha, (int, float)) and isinstance(input, fx.Node) and isinstance(other, fx.Node))
        return b.add("add_scaled", [b.tensor(input), b.tensor(other), b.constant(sign * alpha)])

    return rule


rule_for("add")(_sum_of(1))
rule_for("sub")(_sum_of(-1))


@rule_for("div")
def _div(b: Builder, input: fx.Node, other: Any) -> int:
    if isinstance(other, fx.Node):
        return b.add("div", [b.tensor(input), b.tensor(other)])
    need(isinstance(other, (int, float)) and other != 0 and float(other) == other)
    return b.add("mul", [b.tensor(input), b.constant(1 / other)])


@rule_for("addcmul")
def _addcmul(b: Builder, input: fx.Node, tensor1: fx.Node, tensor2: fx.Node, *, value: Any = 1) -> int:
    need(value == 1)
    return b.add("addcmul", [b.tensor(each) for each in (input, tensor1, tensor2)])


@rule_for(dropped)
def _dropped(b: Builder, x: fx.Node, mask: fx.Node, scale: float) -> int:
    return b.add("dropped", [b.tensor(x), b.tensor(mask), b.constant(scale)])


@rule_for("pow")
def _pow(b: Builder, input: Any, exponent: Any) -> int:
    need(isinstance(input, fx.Node) and isinstance(exponent, (int, float)) and exponent not in (0, 1, -2))
    x, shortcuts = b.tensor(input), {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
    if exponent == 3:
        return b.add("mul", [b.add("square", [x]), x])
    return (
        b.add(shortcuts[exponent], [x])
        if exponent in shortcuts
        else b.add("pow", [x, b.constant(exponent, b.result.dtype)])
    )


@rule_for("gelu")
def _gelu(b: Builder, input: fx.Node, approximate: str = "none") -> int:
    return b.add("gelu" if approximate == "none" else "gelu_tanh", [b.tensor(input)])


@rule_for("softsign")
def _softsign(b: Builder, input: fx.Node) -> int:
    return b.add("div", [b.tensor(input), b.add("add", [b.add("abs", [b.tensor(input)]), b.constant(1)])])


@functools.cache
def _clamp_rows() -> tuple[str, str]:
    """Those with this release's gradient on the bound."""
    with outside_fake_mode(), torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return (
            ("clamp_min", "clamp_max") if torch.autograd.grad(x.clamp(min=0), x)[0] else ("clamp_above", "clamp_below")
        )


@rule_for("clamp_max")
def _clamp_max(b: Builder, input: fx.Node, max: Any) -> int:
    return _clamp(b, input, None, max)


@rule_for("clamp", "clamp_min")
def _clamp(b: Builder, input: fx.Node, min: Any = None, max: Any = None) -> int:
    value = b.tensor(input)
    for name, bound in zip(_clamp_rows(), (min, max), strict=True):
        need(bound == bound)
        value = value if bound is None else b.add(name, [value, b.constant(bound, b.result.dtype)])
    return value


@rule_for("hardtanh")
def _hardtanh(b: Builder, input: fx.Node, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> int:
    """Eager's backward does not round its bounds, so they must need no rounding."""
    need(
        not inplace and all(type(each) in (int, float) and each * 4 in range(-255, 256) for each in (min_val, max_val))
    )
    return b.add("hardtanh", [b.tensor(input), *(b.constant(each, b.result.dtype) for each in (min_val, max_val))])


@rule_for("relu6")
def _relu6(b: Builder, input: fx.Node, inplace: bool = False) -> int:
    return _hardtanh(b, input, 0.0, 6.0, inplace)


def _comparison(name: str) -> Rule:
    def rule(b: Builder, input: fx.Node, other: Any) -> int:
        need(isinstance(input, fx.Node))
        x, dtype = b.tensor(input), value_of(input).dtype
        if isinstance(value_of(other), Tensor) or dtype in COMPUTED:
            need(getattr(value_of(other), "dtype", dtype) == dtype)
            return b.add(name, [x, b.operand(other, dtype)])
        need(dtype in WHOLE or (dtype in (torch.bool, torch.uint8) and isinstance(other, int) and 0 <= other <= 255))
        return b.add(name, [x, b.integer(other, dtype) if dtype in WHOLE else b.constant(other)])

    return rule


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    rule_for(_name)(_comparison(_name))


@rule_for("invert", "logical_not")
def _not(b: Builder, input: fx.Node) -> int:
    return _comparison("eq")(b, input, 0)


def _logical(row: str) -> Rule:
    def rule(b: Builder, input: fx.Node, other: fx.Node) -> int:
        need(all(getattr(value_of(each), "dtype", None) == torch.bool for each in (input, other)))
        return b.add(row, [b.tensor(input), b.tensor(other)])

    return rule


rule_for("and", "logical_and")(_logical("mul"))
rule_for("or", "logical_or")(_logical("maximum"))


@rule_for("where")
def _where(b: Builder, condition: fx.Node, input: Any, other: Any) -> int:
    return b.add("where", [b.tensor(condition), b.operand(input, b.result.dtype), b.operand(other, b.result.dtype)])


@rule_for("masked_fill")
def _masked_fill(b: Builder, input: fx.Node, mask: fx.Node, value: Any) -> int:
    filled = b.add("masked_fill", [b.tensor(mask), b.operand(value, b.result.dtype), b.tensor(input)])
    return b.add("contiguous", [filled], [False, True])


def complex_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(a) * torch.view_as_complex(b))


@rule_for(complex_product)
def _complex_product(b: Builder, first: fx.Node, second: fx.Node) -> int:
    need(b.result.dtype in (torch.float32, torch.float64))
    return b.add("complex_product", [b.tensor(first), b.tensor(second)])


def times(x: Tensor, scale: Tensor) -> Tensor:
    """x times a number, which comes as a float32 tensor so that no kernel depends on its value."""
    return x * vars(scale)["number"] if "number" in vars(scale) else (x.float() * scale).to(x.dtype)


@rule_for(times)
def _times(b: Builder, x: fx.Node, scale: fx.Node) -> int:
    product = b.add("mul", [b.tensor(x), b.tensor(scale)], dtype=torch.float32)
    return product if b.result.dtype == torch.float32 else b.add("copy", [product] * 2)
