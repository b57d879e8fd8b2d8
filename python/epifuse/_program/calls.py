"""The calls that a program makes with no Python. Their arguments are laid out as src/torch/calls.cpp reads them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from epifuse._ops.chain import run_chain, run_chain_between
from epifuse._ops.form import Form
from epifuse._ops.multi_linear import multi_linear
from epifuse._ops.routing import FLOATS, strided_route
from epifuse._program.builder import Builder, need
from epifuse._program.prepare import products
from epifuse._program.symbols import value_of


def _linear(b: Builder, input: fx.Node, weight: fx.Node, bias: Any = None) -> int:
    return b.add("call linear", [b.any_tensor(each) for each in (input, weight, bias)])


def _linear_and_bias(b: Builder, *operands: fx.Node) -> int:
    return b.add("call linear, bias apart", [b.any_tensor(each) for each in operands])


def _convolution(approves: Callable[..., bool], how: str = "bias apart") -> Callable[..., int]:
    def rule(b: Builder, x: fx.Node, weight: fx.Node, bias: Any, *options: Any) -> int:
        *per_axis, groups = options
        axes = value_of(weight).dim() - 2
        lists = [list(each) if isinstance(each, (tuple, list)) else [each] for each in per_axis]
        sizes = [groups, *(size for each in lists for size in each * (axes // len(each)))]
        need(all(isinstance(each, int) for each in sizes) and len({x, weight, bias}) == 3)
        call = b.add(f"call convolution, {how}", [b.any_tensor(each) for each in (x, weight, bias)], sizes)
        b.approvers[call] = lambda x, weight, bias=None: approves(x, weight, bias, *options)
        return call

    return rule


def _matmul(b: Builder, input: fx.Node, other: fx.Node) -> int:
    return b.add("call matmul", [b.any_tensor(input), b.any_tensor(other)])


def _bmm(b: Builder, input: fx.Node, mat2: fx.Node) -> int:
    return b.add("call bmm", [b.any_tensor(input), b.any_tensor(mat2)])


def _attention(
    b: Builder,
    query: fx.Node,
    key: fx.Node,
    value: fx.Node,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: Any = False,
) -> int:
    need(dropout_p == 0 and not any(isinstance(each, fx.Node) for each in (is_causal, scale, enable_gqa)))
    inputs = [b.any_tensor(each) for each in (query, key, value, attn_mask)]
    return b.add("call attention", inputs, [is_causal, enable_gqa], [] if scale is None else [scale])


def _need_one_dtype(x: fx.Node, parameters: Sequence[Any]) -> None:
    need(value_of(x).dtype in FLOATS and value_of(x).dim() <= 8)
    need(all(each is None or value_of(each).dtype == value_of(x).dtype for each in parameters))


def _chain_between(b: Builder, before: Any, after: Any, x: fx.Node, forms: Sequence[Form], *parameters: Any) -> int:
    _need_one_dtype(x, parameters)
    route = strided_route([value_of(each) for each in parameters[:2]])
    sizes = [route, len(before), len(after), *(form.code for form in forms)]
    inputs = [b.any_tensor(each) for each in (x, *parameters, *before, *after)]
    return b.add("call mlp", inputs, sizes, [form.clamp for form in forms])


def _chain(b: Builder, *arguments: Any) -> int:
    return _chain_between(b, (), (), *arguments)


def _multi_linear(b: Builder, x: fx.Node, weights: Sequence[fx.Node], biases: Sequence[Any]) -> int:
    _need_one_dtype(x, [*weights, *biases])
    inputs = [b.any_tensor(each) for each in (x, *weights, *biases)]
    return b.add("call multi_linear", inputs, [strided_route([value_of(each) for each in weights])])


CALLS: dict[Any, Callable[..., int]] = {
    "linear": _linear,
    "matmul": _matmul,
    "bmm": _bmm,
    "scaled_dot_product_attention": _attention,
    products.linear_and_bias: _linear_and_bias,
    products.convolution_and_bias: _convolution(products.has_late_bias),
    products.planar_convolution_and_bias: _convolution(products.is_alike_channels_last),
    products.pointwise_convolution: _convolution(products.is_a_product, "as a product"),
    run_chain: _chain,
    run_chain_between: _chain_between,
    multi_linear: _multi_linear,
}
