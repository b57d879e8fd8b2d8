"""The calls of a span that multiply by weights, which it casts together under autocast."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from epifuse._ops import definitions
from epifuse._ops.convolution import CONVOLUTIONS, depthwise, depthwise_options
from epifuse._ops.form import Form, layers_of
from epifuse._ops.mlp import on_saved_sums, run_mlp
from epifuse._ops.multi_linear import multi_linear
from epifuse._ops.norm_conv1d import NORMS, suits_the_kernel
from epifuse._ops.routing import FLOATS, HALVES, strided_route
from epifuse._patterns.history import needs_gradient
from epifuse._patterns.runtime import eps_for, mlp_after_convolution, normed_convolution
from epifuse._patterns.spelling import name_of, read, surely_equal
from epifuse._patterns.symbols import value_of
from epifuse._program.builder import Builder, Untranslatable
from epifuse._program.calls import for_each_axis, in_numbers
from epifuse._program.native import library
from epifuse._program.rules import with_kept_value
from epifuse._program.rules.rows import is_dense
from epifuse._torch import tree_leaves

# PyTorch's own operators for a call. It takes the symbols, the inputs, and what was saved of its inputs and items.
Definition = Callable[[Sequence[int], Sequence[Any], Sequence[Any]], Sequence[Tensor]]

CONVOLVING = ("convolution", "depthwise")


class Call(NamedTuple):
    """Its arguments are laid out as src/torch/derivatives.hpp's row of that name reads them."""

    name: str
    definition: Definition
    inputs: Sequence[Any]
    dtypes: Sequence[torch.dtype]  # of its items
    sizes: Sequence[Any] = ()
    scalars: Sequence[float] = ()
    passed: Sequence[int] = ()  # the places of the inputs that it hands on, as further items
    results: Sequence[int] = ()  # the items that its node gives, unless those are the first
    keeps_state_on_host: bool = False


class Product(NamedTuple):
    name: str  # of its row
    x: fx.Node
    parameters: Sequence[Any]  # of plain layers, the weights and then the biases
    options: Sequence[Any] = ()  # an MLP's forms, or a convolution's
    source: Call | None = None  # that makes x again, so that it is not saved

    @property
    def given(self) -> list[fx.Node]:
        return [each for each in self.parameters if each is not None]

    @property
    def has_casts(self) -> bool:
        return value_of(self.parameters[0]).dtype != value_of(self.x).dtype


def _options_of_convolution(node: fx.Node) -> list[Any] | None:
    """All its arguments, as `torch.convolution` takes them."""
    name = str(name_of(node))
    call = read(node, name) if name in ("conv1d", "conv2d", "conv3d") else None
    if call is None or value_of(call["input"]).dim() != value_of(call["weight"]).dim():
        return None
    x, weight, bias, stride, padding, dilation, groups = call.values()
    with contextlib.suppress(Untranslatable):
        options = [*for_each_axis(weight, stride, in_numbers(padding, weight, dilation), dilation), groups]
        if all(type(each) is int for each in tree_leaves(options)):
            return [x, weight, bias, *options]
    return None


def product_of(node: fx.Node, builder: Builder) -> Product | None:
    """If a span can hold it."""
    arguments: Any = node.args
    if linear := read(node, "linear"):
        found, shape = (
            Product("linears", linear["input"], [linear["weight"], linear["bias"]]),
            value_of(linear["weight"]).shape,
        )
        if len(shape) != 2 or not (linear["bias"] is None or surely_equal(value_of(linear["bias"]).shape, shape[:1])):
            return None
    elif node.target is multi_linear:
        found = Product("linears", arguments[0], [*arguments[1], *arguments[2]])
    elif node.target is run_mlp and any(map(needs_gradient, (arguments[0], *arguments[2:6]))):
        found = Product("mlp", arguments[0], arguments[2:], arguments[1])
    elif node.target is mlp_after_convolution and (source := _normed(arguments[0], arguments[1], builder)):
        found = Product("mlp", arguments[1], arguments[3:], arguments[2], source)
    elif node.target is depthwise:
        found = Product("depthwise", arguments[0], arguments[1:])
    elif options := _options_of_convolution(node):
        found = Product("convolution", options[0], options[1:3], options[3:])
    elif (call := read(node, "addmm")) and is_dense(value_of(call["mat2"]), range(2)):
        found = Product("transposed layer", call["mat1"], [call["mat2"], call["input"]])
        if not surely_equal(value_of(call["input"]).shape, value_of(node).shape[1:]):
            return None
    else:
        return None
    x, dtypes = value_of(found.x), {value_of(each).dtype for each in found.given}
    is_plain = x.dtype in FLOATS and x.dim() <= 8 and x.dtype == tree_leaves(value_of(node))[0].dtype
    can_cast = x.dtype in HALVES and dtypes == {torch.float32} and all(each.op == "placeholder" for each in found.given)
    suits = all(builder.suits(value_of(each)) for each in (found.x, *found.given))
    return found if is_plain and suits and (dtypes == {x.dtype} or can_cast) else None


def _define_normed(
    norm: str | None, eps: float, dtype: torch.dtype, _: Any, inputs: Sequence[Any], __: Any
) -> list[Tensor]:
    """No gradient reaches its statistics, so any tensor will do for those."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        y = definitions.norm_conv1d(*inputs, norm=norm, eps=eps, dtype=dtype)  # type: ignore[misc]
    return [y, y, inputs[0]]


def _normed(arguments: Sequence[Any], result: fx.Node, builder: Builder) -> Call | None:
    (x, *parameters), norm, dtype = map(value_of, arguments[:5]), arguments[5], tree_leaves(value_of(result))[0].dtype
    is_plain = all(each is None or builder.suits(each) for each in (x, *parameters)) and dtype in FLOATS
    if not (
        is_plain and x.is_cuda and x.dtype in (dtype, torch.float32) and suits_the_kernel(x, parameters, norm, True)
    ):
        return None
    eps, sizes = eps_for(x, arguments[6]), [NORMS.index(norm), FLOATS.index(dtype)]
    definition = functools.partial(_define_normed, norm, eps, dtype)
    return Call("normed convolution", definition, arguments[:5], [dtype, torch.float32], sizes, [eps], [0], [0, 2])


def normed_convolution_of(node: fx.Node, builder: Builder) -> Call | None:
    return _normed(node.args, node, builder) if node.target is normed_convolution else None


def _linears(_: Any, inputs: Sequence[Any], __: Any) -> Sequence[Tensor]:
    middle = 1 + len(inputs) // 2
    return definitions.multi_linear(inputs[0], inputs[1:middle], inputs[middle:])


def _transposed_layer(_: Any, inputs: Sequence[Any], __: Any) -> list[Tensor]:
    return [torch.addmm(inputs[2], *inputs[:2])]


def _convolved(options: Sequence[Any], _: Any, inputs: Sequence[Any], __: Any) -> list[Tensor]:
    return [CONVOLUTIONS[inputs[1].dim()](*inputs, *options or depthwise_options(inputs[1]))]


def define_for_spans(signature: str, function: Callable[..., list[Tensor]]) -> None:
    """It gives nothing if it fails, since no error may pass through C++. The span then meets that again."""

    def run(*arguments: Any) -> list[Tensor]:
        with contextlib.suppress(Exception):
            return function(*arguments)
        return []

    library.impl(library.define(f"{signature} -> Tensor[]"), run, "CompositeImplicitAutograd")


define_for_spans("depthwise(Tensor x, Tensor weight, Tensor? bias)", lambda *operands: [depthwise(*operands)])


def _mlp(forms: Sequence[Form], _: Any, inputs: Sequence[Any], saved: Sequence[Any]) -> Sequence[Tensor]:
    return on_saved_sums(forms, (), [each for each in saved[len(inputs) + 1 :] if each is not None], *inputs)


def _mlp_after(
    source: Call, forms: Sequence[Form], _: Any, inputs: Sequence[Any], saved: Sequence[Any]
) -> Sequence[Tensor]:
    count = len(source.inputs)
    x = with_kept_value(source.definition((), inputs[-count:], ())[0], inputs[0])
    return _mlp(forms, (), [x, *inputs[1:-count]], saved[count:])


def call_for(product: Product) -> Call:
    name, x, parameters, options, source = product
    inputs, dtype = [x, *parameters], value_of(x).dtype
    if name in CONVOLVING:
        return Call(name, functools.partial(_convolved, options), inputs, [dtype], options)
    if name == "transposed layer":
        return Call(name, _transposed_layer, inputs, [dtype], [product.has_casts])
    weights = parameters[: 2 if options else len(parameters) // 2]
    sizes: list[Any] = [strided_route([value_of(each) for each in weights]), product.has_casts]
    if not options:
        return Call(name, _linears, inputs, [dtype] * len(weights), sizes)
    sums = sum(1 + (layer[1] is not None) for layer in layers_of(parameters)) - options[-1].is_identity
    dtypes, clamps = [dtype] * (1 + sums), [form.clamp for form in options]
    sizes.append([form.code for form in options])
    if source is None:
        return Call(name, functools.partial(_mlp, options), inputs, dtypes, sizes, clamps)
    definition, inputs = functools.partial(_mlp_after, source, options), [*inputs, *source.inputs]
    return Call(
        "mlp after a convolution", definition, inputs, dtypes, [*source.sizes, *sizes], [*clamps, *source.scalars]
    )
