"""The calls that a span may hold. Their arguments are laid out as src/torch/derivatives.cpp reads them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend

from epifuse._ops import definitions
from epifuse._ops.convolution import CONVOLUTIONS, depthwise, depthwise_options
from epifuse._ops.dropout import draw_mask, draw_mask_for_new
from epifuse._ops.form import Form, layers_of
from epifuse._ops.mlp import on_saved_sums, run_mlp
from epifuse._ops.multi_linear import multi_linear
from epifuse._ops.routing import FLOATS, HALVES, strided_route
from epifuse._patterns.effects import draws_at_random
from epifuse._patterns.history import needs_gradient
from epifuse._patterns.spelling import name_of, read, surely_equal
from epifuse._patterns.symbols import expression_of, value_of
from epifuse._program import attention
from epifuse._program.builder import Builder, Untranslatable
from epifuse._program.calls import for_each_axis, in_numbers
from epifuse._program.gradients import Chain
from epifuse._program.native import library
from epifuse._program.rules.rows import is_dense
from epifuse._torch import tree_leaves

# PyTorch's own operators for a call. It takes the symbols, the inputs, and what was saved of its inputs and items.
Definition = Callable[[Sequence[int], Sequence[Any], Sequence[Any]], Sequence[Tensor]]

_CONVOLUTIONS = ("convolution", "depthwise")


class Product(NamedTuple):
    name: str  # of its row
    x: fx.Node
    parameters: Sequence[Any]  # of plain layers, the weights and then the biases
    options: Sequence[Any] = ()  # an MLP's forms, or a convolution's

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


def _is_batch_product(node: fx.Node, builder: Builder) -> bool:
    operands = [value_of(each) for each in (read(node, "bmm") or {}).values()]
    return bool(operands) and all(builder.suits(x) and x.dtype == value_of(node).dtype in FLOATS for x in operands)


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


def chain_of(node: fx.Node) -> Chain | None:
    program = node.meta.get("program")
    return program if isinstance(program, Chain) else None


def saved_as_call(node: fx.Node, builder: Builder) -> list[fx.Node] | None:
    """What a span that held it would save, and eager might not. None if no span can."""
    product = product_of(node, builder)
    if product and name_of(node) == "linear":
        return [product.x] * needs_gradient(product.parameters[0])
    is_call = product or chain_of(node) or _is_batch_product(node, builder) or attention.attention_of(node, builder)
    return [] if is_call else None


def draws(node: fx.Node) -> bool:
    return draws_at_random(node) or node.target in (draw_mask, draw_mask_for_new)


def _cast(dtype: torch.dtype, _: Any, weights: Sequence[Tensor], __: Any) -> list[Tensor]:
    return [each.to(dtype) for each in weights]


def _linears(_: Any, inputs: Sequence[Any], __: Any) -> Sequence[Tensor]:
    middle = 1 + len(inputs) // 2
    return definitions.multi_linear(inputs[0], inputs[1:middle], inputs[middle:])


def _transposed_layer(_: Any, inputs: Sequence[Any], __: Any) -> list[Tensor]:
    return [torch.addmm(inputs[2], *inputs[:2])]


def _batches(_: Any, inputs: Sequence[Any], __: Any) -> list[Tensor]:
    return [torch.bmm(*inputs)]


def _convolved(options: Sequence[Any], _: Any, inputs: Sequence[Any], __: Any) -> list[Tensor]:
    return [CONVOLUTIONS[inputs[1].dim()](*inputs, *options or depthwise_options(inputs[1]))]


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """Nothing if it fails, since no error may pass through C++. The span then meets that again."""
    with contextlib.suppress(Exception):
        return [depthwise(x, weight, bias)]
    return []


library.define("depthwise(Tensor x, Tensor weight, Tensor? bias) -> Tensor[]")
library.impl("depthwise", _depthwise, "CompositeImplicitAutograd")


def _mlp(forms: Sequence[Form], _: Any, inputs: Sequence[Any], saved: Sequence[Any]) -> Sequence[Tensor]:
    return on_saved_sums(forms, (), [each for each in saved[len(inputs) + 1 :] if each is not None], *inputs)


class Calls:
    """A span's nodes, as a program of calls."""

    def __init__(self, builder: Builder, nodes: Sequence[fx.Node], inputs: Sequence[fx.Node]) -> None:
        self.builder = builder
        self.definitions: dict[int, Definition] = {}
        self.chains: dict[int, Chain] = {}
        self.casts: dict[int, int] = {}  # from each weight to its cast
        self.attentions: list[attention.Attention] = []
        self.draws = any(map(draws, nodes))
        for node in inputs:
            builder.any_tensor(node)
        self.products = {node: product for node in nodes if (product := product_of(node, builder))}
        self._add_casts([each for each in self.products.values() if each.has_casts])
        for node in nodes:
            if chain := chain_of(node):
                self._name(node, self._add_chain(chain, node))
            elif node in self.products:
                self._name(node, self._add_product(self.products[node]))
            elif _is_batch_product(node, builder):
                operands = [builder.any_tensor(each) for each in (read(node, "bmm") or {}).values()]
                self._name(node, self._add("batches", _batches, [value_of(node).dtype], operands))
            elif found := attention.attention_of(node, builder):
                self._name(node, self._add_attention(found, value_of(node).dtype))
            elif node.target is draw_mask_for_new:
                self._name(node, self._add_mask(*node.args))

    @property
    def keeps_state_on_host(self) -> bool:
        return any(
            each.backend == SDPBackend.EFFICIENT_ATTENTION and each.options["dropout_p"] for each in self.attentions
        )

    @property
    def may_call_cudnn(self) -> bool:
        return bool(self.attentions) or any(each.name in _CONVOLUTIONS for each in self.products.values())

    def _add(self, name: str, definition: Definition, dtypes: Sequence[torch.dtype], *arguments: Any) -> int:
        call = self.builder.add_call(name, *arguments)
        self.definitions[call] = definition
        for dtype in dtypes:
            self.builder.add("item", dtype=dtype)
        return call

    def _name(self, node: fx.Node, call: int) -> None:
        if isinstance(value_of(node), Tensor):
            return self.builder.name(node, call + 1)
        for item in node.users:
            self.builder.name(item, call + 1 + cast(int, item.args[1]))

    def _add_casts(self, products: Sequence[Product]) -> None:
        """In one launch. No span crosses a change of autocast, so they have one dtype."""
        if products:
            weights = [*dict.fromkeys(self.builder.ids[node] for each in products for node in each.given)]
            dtype = value_of(products[0].x).dtype
            definition, dtypes = functools.partial(_cast, dtype), [dtype] * len(weights)
            call = self._add("casts", definition, dtypes, weights, [dtype == torch.bfloat16])
            self.casts = {weight: call + 1 + place for place, weight in enumerate(weights)}

    def _add_chain(self, chain: Chain, node: fx.Node) -> int:
        inputs = [self.builder.any_tensor(each) for each in node.args[chain.symbols :]]
        dtypes = [each.dtype for each in value_of(node)][: len(chain.results) - len(chain.passed)]
        call = self._add("chain", chain.define, dtypes, inputs, [chain.address, chain.sizes])
        for place in chain.passed:
            self.builder.add("item", [inputs[place]], dtype=self.builder.steps[inputs[place]].dtype)
        self.chains[call] = chain
        return call

    def _add_attention(self, found: attention.Attention, dtype: torch.dtype) -> int:
        self.attentions.append(found)
        options, inputs = found.options, [self.builder.any_tensor(each) for each in found.inputs]
        dtypes = [
            dtype,
            torch.float32,
            *[torch.int64] * 2 * bool(options["dropout_p"]),
            *[dtype] * found.has_boolean_mask,
        ]
        sizes = [found.backend.value, options["is_causal"], options["enable_gqa"]]
        scalars = [each for each in (options["dropout_p"], found.left_out, options["scale"]) if each is not None]
        return self._add("attention", functools.partial(attention.define, found), dtypes, inputs, sizes, scalars)

    def _add_mask(self, shape: Any, dtype: Any, device: Any, p: Any) -> int:
        """Its one input tells it the device."""
        sizes_of = self.builder.symbols.function([expression_of(value_of(each)) for each in shape])

        def define(symbols: Sequence[int], *_: Any) -> list[Tensor]:
            return [draw_mask_for_new(sizes_of(*symbols), dtype, device, p)]

        return self._add("mask", define, [torch.bool], [0], [shape, dtype == torch.float32], [p])

    def _add_product(self, product: Product) -> int:
        name, x, parameters, forms = product
        inputs, dtype = [self.builder.any_tensor(each) for each in (x, *parameters)], value_of(x).dtype
        if product.has_casts:
            inputs = [self.casts.get(each, each) for each in inputs]
        if name in _CONVOLUTIONS:
            return self._add(name, functools.partial(_convolved, product.options), [dtype], inputs, product.options)
        if name == "transposed layer":
            return self._add(name, _transposed_layer, [dtype], inputs, [product.has_casts])
        weights = parameters[: 2 if forms else len(parameters) // 2]
        sizes = [strided_route([value_of(each) for each in weights]), product.has_casts]
        if not forms:
            return self._add("linears", _linears, [dtype] * len(weights), inputs, sizes)
        sums = sum(1 + (layer[1] is not None) for layer in layers_of(parameters)) - forms[-1].is_identity
        options = [*sizes, [form.code for form in forms]], [form.clamp for form in forms]
        return self._add("mlp", functools.partial(_mlp, forms), [dtype] * (1 + sums), inputs, *options)
