"""The calls that a program makes with no Python. Their arguments are laid out as src/torch/calls.cpp reads them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from epifuse._ops.convolution import depthwise, has_our_forward
from epifuse._ops.form import Form
from epifuse._ops.mlp import run_mlp, run_mlp_between
from epifuse._ops.multi_linear import multi_linear
from epifuse._ops.routing import FLOATS, strided_route
from epifuse._patterns.symbols import value_of
from epifuse._program.builder import Builder, need
from epifuse._program.prepare import products
from epifuse._program.rules.table import Rule
from epifuse._torch import tree_leaves

_CUDNN = True  # a flag that the norms take, and no longer read


def _call(b: Builder, name: str, tensors: Sequence[Any], sizes: Sequence[Any] = (), scalars: Sequence[Any] = ()) -> int:
    return b.add_call(name, [b.any_tensor(each) for each in tensors], sizes, scalars)


def for_each_axis(weight: fx.Node, *options: Any) -> list[list[Any]]:
    lists = [list(each) if isinstance(each, (tuple, list)) else [each] for each in options]
    return [each * (value_of(weight).dim() - 2) if len(each) == 1 else each for each in lists]


def _convolution_apart(approves: Callable[..., bool], how: str) -> Rule:
    def rule(b: Builder, x: fx.Node, weight: fx.Node, bias: Any, *options: Any) -> int:
        need(len({x, weight, bias}) == 3 and not any(isinstance(each, fx.Node) for each in tree_leaves(options)))
        call = _call(b, f"convolution, {how}", (x, weight, bias), [*for_each_axis(weight, *options[:3]), options[3]])
        b.approvers[call] = lambda x, weight, bias=None: approves(x, weight, bias, *options)
        return call

    return rule


def _convolution(name: str) -> Rule:
    return lambda b, input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1: _call(
        b,
        name,
        (input, weight, bias),
        [*for_each_axis(weight, stride, in_numbers(padding, weight, dilation), dilation), groups],
    )


def in_numbers(padding: Any, weight: fx.Node, dilation: Any) -> Any:
    if padding != "same":
        return 0 if padding == "valid" else padding
    pairs = zip(value_of(weight).shape[2:], *for_each_axis(weight, dilation), strict=True)
    reaches = [(taps - 1) * step if isinstance(step, int) else None for taps, step in pairs]
    need(all(isinstance(each, int) and each % 2 == 0 for each in reaches))  # else eager pads one side first
    return [each // 2 for each in reaches if each is not None]


def _depthwise(b: Builder, x: fx.Node, weight: fx.Node, bias: Any) -> int:
    _need_one_dtype(x, [weight, bias])
    need(b.result.dtype == value_of(x).dtype and len({x, weight, bias}) == 3)
    call = _call(b, "depthwise", (x, weight, bias))
    b.approvers[call] = has_our_forward
    return call


def _transposed_convolution(name: str) -> Rule:
    return lambda b, input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1: _call(
        b,
        name,
        (input, weight, bias),
        [*for_each_axis(weight, stride, padding, output_padding), groups, *for_each_axis(weight, dilation)],
    )


def _float_type(dtype: Any) -> int:
    need(dtype is None or dtype in FLOATS)
    return -1 if dtype is None else FLOATS.index(dtype)


def _scaled_product(
    b: Builder,
    input: fx.Node,
    mat2: fx.Node,
    scale_a: fx.Node,
    scale_b: fx.Node,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: Any = False,
) -> int:
    operands = input, mat2, scale_a, scale_b, bias, scale_result
    return _call(b, "scaled_mm", operands, [_float_type(out_dtype), use_fast_accum])


def _softmax(name: str) -> Rule:
    def rule(b: Builder, input: fx.Node, dim: Any, _stacklevel: Any = 3, dtype: Any = None) -> int:
        need(isinstance(_stacklevel, int))
        return _call(b, name, [input], [dim, _float_type(dtype)])

    return rule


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
    need(dropout_p == 0)
    scalars = [0.0] if scale is None else [0.0, scale]
    return _call(b, "attention", (query, key, value, attn_mask), [is_causal, enable_gqa], scalars)


def _batch_norm(
    b: Builder,
    input: fx.Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> int:
    need(training is False)
    return _call(b, "batch_norm", (input, weight, bias, running_mean, running_var), [False, _CUDNN], [momentum, eps])


def _need_one_dtype(x: fx.Node, parameters: Sequence[Any]) -> None:
    need(value_of(x).dtype in FLOATS and value_of(x).dim() <= 8)
    need(all(each is None or value_of(each).dtype == value_of(x).dtype for each in parameters))


def _mlp_between(b: Builder, before: Any, after: Any, x: fx.Node, forms: Sequence[Form], *parameters: Any) -> int:
    _need_one_dtype(x, parameters)
    route = strided_route([value_of(each) for each in parameters[:2]])
    sizes = [route, len(before), len(after), [form.code for form in forms]]
    return _call(b, "mlp", (x, *parameters, *before, *after), sizes, [form.clamp for form in forms])


def _mlp(b: Builder, *arguments: Any) -> int:
    return _mlp_between(b, (), (), *arguments)


def _multi_linear(b: Builder, x: fx.Node, weights: Sequence[fx.Node], biases: Sequence[Any]) -> int:
    _need_one_dtype(x, [*weights, *biases])
    return _call(b, "multi_linear", (x, *weights, *biases), [strided_route([value_of(each) for each in weights])])


CALLS: dict[Any, Rule] = {
    "linear": lambda b, input, weight, bias=None: _call(b, "linear", (input, weight, bias)),
    "matmul": lambda b, input, other: _call(b, "matmul", (input, other)),
    "bmm": lambda b, input, mat2: _call(b, "bmm", (input, mat2)),
    "scaled_mm": _scaled_product,
    "scaled_dot_product_attention": _attention,
    **{f"conv{axes}d": _convolution(f"conv{axes}d") for axes in (1, 2, 3)},
    **{f"conv_transpose{axes}d": _transposed_convolution(f"conv_transpose{axes}d") for axes in (1, 2, 3)},
    "batch_norm": _batch_norm,
    "layer_norm": lambda b, input, normalized_shape, weight=None, bias=None, eps=1e-5: _call(
        b, "layer_norm", (input, weight, bias), [tuple(normalized_shape), _CUDNN], [eps]
    ),
    "group_norm": lambda b, input, num_groups, weight=None, bias=None, eps=1e-5: _call(
        b, "group_norm", (input, weight, bias), [num_groups, _CUDNN], [eps]
    ),
    "rms_norm": lambda b, input, normalized_shape, weight=None, eps=None: _call(
        b, "rms_norm", (input, weight), [tuple(normalized_shape)], [] if eps is None else [eps]
    ),
    **{name: _softmax(name) for name in ("softmax", "log_softmax")},
    products.linear_and_bias: lambda b, *operands: _call(b, "linear, bias apart", operands),
    products.convolution_and_bias: _convolution_apart(products.has_late_bias, "bias apart"),
    products.planar_convolution: _convolution_apart(products.is_alike_channels_last, "channels last"),
    products.pointwise_convolution: _convolution_apart(products.is_a_product, "as a product"),
    depthwise: _depthwise,
    run_mlp: _mlp,
    run_mlp_between: _mlp_between,
    multi_linear: _multi_linear,
}
