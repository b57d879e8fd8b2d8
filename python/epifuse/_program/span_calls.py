"""The calls that a span may hold, and its program of them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend

from epifuse._ops.dropout import draw_mask, draw_mask_for_new
from epifuse._ops.routing import FLOATS
from epifuse._patterns.effects import draws_at_random
from epifuse._patterns.history import needs_gradient
from epifuse._patterns.spelling import name_of, read
from epifuse._patterns.symbols import expression_of, value_of
from epifuse._program import attention
from epifuse._program.builder import WHOLE, Builder, Untranslatable
from epifuse._program.gradients import Chain
from epifuse._program.prepare.statistics import batch_norm_and_statistics, batch_statistics
from epifuse._program.rules import is_indexing
from epifuse._program.rules.gathers import axis_and_indices
from epifuse._program.span_products import (
    CONVOLVING,
    Call,
    Definition,
    Product,
    call_for,
    define_for_spans,
    normed_convolution_of,
    product_of,
)
from epifuse._program.statistics import has_eagers_statistics


def _chain(node: fx.Node, _: Builder) -> Call | None:
    if not isinstance(chain := node.meta.get("program"), Chain):
        return None
    dtypes = [each.dtype for each in value_of(node)][: len(chain.results) - len(chain.passed)]
    inputs = node.args[chain.symbols :]
    return Call("chain", chain.define, inputs, dtypes, [chain.address, chain.sizes], passed=chain.passed)


def _batches(node: fx.Node, builder: Builder) -> Call | None:
    operands = [*(read(node, "bmm") or {}).values()]
    if operands and all(
        builder.suits(x) and x.dtype == value_of(node).dtype in FLOATS for x in map(value_of, operands)
    ):
        return Call("batches", lambda _, inputs, __: [torch.bmm(*inputs)], operands, [value_of(node).dtype])
    return None


def _attention(node: fx.Node, builder: Builder) -> Call | None:
    if not (found := attention.attention_of(node, builder)):
        return None
    options, dtype = found.options, value_of(node).dtype
    dtypes = [dtype, torch.float32, *[torch.int64] * 2 * bool(options["dropout_p"]), *[dtype] * found.has_boolean_mask]
    sizes = [found.backend.value, options["is_causal"], options["enable_gqa"]]
    scalars = [each for each in (options["dropout_p"], found.left_out, options["scale"]) if each is not None]
    definition = functools.partial(attention.define, found)
    has_state = found.backend == SDPBackend.EFFICIENT_ATTENTION and bool(options["dropout_p"])
    return Call("attention", definition, found.inputs, dtypes, sizes, scalars, keeps_state_on_host=has_state)


def _statistics(node: fx.Node, _: Builder) -> Call | None:
    """The running statistics' new values come last. The span stores them, once it is sure not to run again."""
    if node.target is not batch_statistics:
        return None
    x, *running, momentum = cast(Any, node.args)
    dtypes = [each.dtype for each in (*value_of(node), *map(value_of, running))]
    definition: Definition = lambda _, given, __: batch_statistics(given[0], None, None, momentum)  # noqa: E731
    return Call("batch statistics", definition, [x, *running], dtypes, [has_eagers_statistics(value_of(x))], [momentum])


def _whole_batch_norm(given: Sequence[Tensor], momentum: float, eps: float) -> list[Tensor]:
    means, variances = given[1].clone(), given[2].clone()
    mean, scale, y = batch_norm_and_statistics(given[0], means, variances, given[3], given[4], momentum, eps)
    return [mean, scale, means, variances, y]


define_for_spans("batch_norm(Tensor[] given, float momentum, float eps)", _whole_batch_norm)


def _batch_norm(node: fx.Node, _: Builder) -> Call | None:
    """Its third and fourth items are those new values too."""
    if node.target is not batch_norm_and_statistics:
        return None
    *inputs, momentum, eps = cast(Any, node.args)
    definition: Definition = lambda _, given, __: _whole_batch_norm(given, momentum, eps)  # noqa: E731
    dtypes = [*[torch.float32] * 4, value_of(node)[2].dtype]
    return Call("batch norm", definition, inputs, dtypes, scalars=[momentum, eps], results=[0, 1, 4])


_GATHERS: dict[str, Callable[[Any, int, Tensor], Tensor]] = {
    "embedding": lambda table, skipped, indices: torch.embedding(table, indices, skipped),
    "index_select": torch.index_select,
    "gather": torch.gather,
    "index": lambda source, axis, indices: source[(*[slice(None)] * axis, indices)],
}


def _read_gather(node: fx.Node) -> tuple[str, Any, Any, Any] | None:
    """Its name and arguments, as `_GATHERS` has them."""
    if (name := name_of(node)) in ("index_select", "gather") and (call := read(node, name)):
        return name, call["input"], call["dim"], call["index"]
    with contextlib.suppress(Untranslatable):
        if is_indexing(node):
            return "index", node.args[0], *axis_and_indices(*cast(Any, node.args))
    call = read(node, "embedding")
    if not call or any(call[name] for name in ("max_norm", "scale_grad_by_freq", "sparse")):
        return None
    padding, rows = call["padding_idx"], value_of(call["weight"]).shape[0]
    skipped = -1 if padding is None else padding % rows if type(padding) is type(rows) is int else None
    return "embedding", call["weight"], skipped, call["input"]


def _gather(node: fx.Node, builder: Builder) -> Call | None:
    if not (needs_gradient(node) and (found := _read_gather(node))):
        return None
    name, source, number, indices = found
    x, places = value_of(source), value_of(indices)
    if not (
        type(number) is int and all(map(builder.suits, (x, places))) and x.dtype in FLOATS and places.dtype in WHOLE
    ):
        return None
    definition: Definition = lambda _, given, __: [_GATHERS[name](given[1], number, given[0])]  # noqa: E731
    return Call(name, definition, [indices, source], [x.dtype], [number])


def _mask(node: fx.Node, builder: Builder) -> Call:
    """Its one input tells it the device."""
    shape, dtype, device, p = cast(Any, node.args)
    sizes_of = builder.symbols.function([expression_of(value_of(each)) for each in shape])

    def define(symbols: Sequence[int], *_: Any) -> list[Tensor]:
        return [draw_mask_for_new(sizes_of(*symbols), dtype, device, p)]

    return Call("mask", define, builder.inputs[:1], [torch.bool], [shape, dtype == torch.float32], [p])


def _call_of(node: fx.Node, builder: Builder) -> Call | None:
    """Unless it is a product."""
    kinds = _chain, _batches, _attention, _statistics, _batch_norm, _gather, normed_convolution_of
    return next(filter(None, (kind(node, builder) for kind in kinds)), None)


def saved_as_call(node: fx.Node, builder: Builder) -> list[fx.Node] | None:
    """What a span that held it would save, and eager might not. None if no span can."""
    product = product_of(node, builder)
    if product and name_of(node) == "linear":
        return [product.x] * needs_gradient(product.parameters[0])
    return [] if product or _call_of(node, builder) else None


def draws(node: fx.Node) -> bool:
    return draws_at_random(node) or node.target in (draw_mask, draw_mask_for_new)


def _cast(dtype: torch.dtype, _: Any, weights: Sequence[Tensor], __: Any) -> list[Tensor]:
    return [each.to(dtype) for each in weights]


class Calls:
    """A span's nodes, as a program of calls."""

    def __init__(self, builder: Builder, nodes: Sequence[fx.Node], inputs: Sequence[fx.Node]) -> None:
        self.builder = builder
        self.definitions: dict[int, Definition] = {}
        self.chains: dict[int, Chain] = {}
        self.casts: dict[int, int] = {}  # from each weight to its cast
        self.stores: dict[int, int] = {}  # from each input that is edited to its new value
        self.draws = any(map(draws, nodes))
        self.may_call_cudnn = self.scatters = self.keeps_state_on_host = False
        for node in inputs:
            builder.any_tensor(node)
        self.products = {node: product for node in nodes if (product := product_of(node, builder))}
        self._add_casts([each for each in self.products.values() if each.has_casts])
        for node in nodes:
            if product := self.products.get(node):
                self._add_node(node, call_for(product), product.given if product.has_casts else ())
            elif call := _mask(node, builder) if node.target is draw_mask_for_new else _call_of(node, builder):
                self._add_node(node, call, ())

    def _add(self, call: Call, cast_weights: Collection[fx.Node] = ()) -> int:
        builder = self.builder
        inputs = [self.casts[builder.ids[x]] if x in cast_weights else builder.any_tensor(x) for x in call.inputs]
        id_ = builder.add_call(call.name, inputs, call.sizes, call.scalars)
        self.definitions[id_] = call.definition
        for dtype in call.dtypes:
            builder.add("item", dtype=dtype)
        for place in call.passed:
            builder.add("item", [inputs[place]], dtype=builder.steps[inputs[place]].dtype)
        return id_

    def _add_node(self, node: fx.Node, call: Call, cast_weights: Collection[fx.Node]) -> None:
        id_ = self._add(call, cast_weights)
        self.may_call_cudnn |= call.name in ("attention", *CONVOLVING)
        self.scatters |= call.name in ("index_select", "gather")
        self.keeps_state_on_host |= call.keeps_state_on_host
        if call.name == "chain":
            self.chains[id_] = node.meta["program"]
        if node.target in (batch_statistics, batch_norm_and_statistics):
            self.stores |= dict(zip(self.builder.steps[id_].inputs[1:3], (id_ + 3, id_ + 4), strict=True))
        if isinstance(value_of(node), Tensor):
            return self.builder.name(node, id_ + 1)
        for item in node.users:
            place = cast(int, item.args[1])
            self.builder.name(item, id_ + 1 + (call.results[place] if call.results else place))

    def _add_casts(self, products: Sequence[Product]) -> None:
        """In one launch. No span crosses a change of autocast, so they have one dtype."""
        if products:
            weights, dtype = [*dict.fromkeys(x for each in products for x in each.given)], value_of(products[0].x).dtype
            definition, dtypes = functools.partial(_cast, dtype), [dtype] * len(weights)
            id_ = self._add(Call("casts", definition, weights, dtypes, [dtype == torch.bfloat16]))
            self.casts = {self.builder.ids[weight]: id_ + 1 + place for place, weight in enumerate(weights)}
