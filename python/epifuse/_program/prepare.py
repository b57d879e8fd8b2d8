"""Spells out what eager does out of sight, so that a program can take it in: casts, edits in place and biases."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

from epifuse._ops.autocast import cast_weight, cast_weights
from epifuse._ops.chain import run_chain, run_chain_between
from epifuse._ops.convolution import CONVOLUTIONS, adds_bias_after_rounding, depthwise
from epifuse._ops.multi_linear import multi_linear
from epifuse._ops.routing import HALVES
from epifuse._patterns.spelling import (
    example_of,
    has_inplace_flag,
    is_barrier,
    name_of,
    read,
    shares_memory,
    surely,
    surely_equal,
)
from epifuse._program.rules import FRESH, VIEWS, assigned, complex_product, restrided
from epifuse._program.symbols import Symbols, value_of

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_CASTS = ("to", "float", "half", "bfloat16", "type_as")
_WITH_WEIGHTS = ("linear", *_CONVOLUTIONS, run_chain, run_chain_between, multi_linear)
# The operands that autocast casts, other than weights.
_CAST: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys(("linear", *_CONVOLUTIONS, run_chain, multi_linear, depthwise), (0,)),
    **dict.fromkeys(("matmul", "bmm"), (0, 1)),
    "scaled_dot_product_attention": (0, 1, 2),
    run_chain_between: (2,),
}
# Autocast leaves these alone, as it does everything that edits in place.
_EDITS = {
    **{f"i{name}": getattr(operator, name) for name in ("add", "sub", "mul", "truediv")},
    **{
        f"{name}_": name
        for name in ("add", "sub", "mul", "div", "neg", "relu", "sigmoid", "tanh", "clamp", "masked_fill")
    },
}
_FLAGGED = (F.relu, F.silu, F.leaky_relu, F.hardswish, F.hardsigmoid, F.mish, F.elu)


def _insert(before: fx.Node, target: Any, *args: Any, example: Any = None, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
    if example is None:
        function = getattr(Tensor, target) if isinstance(target, str) else target
        example = function(*fx.map_arg(args, value_of), **fx.map_arg(kwargs, value_of))
    node.meta.update(example_value=example, epifuse_pure=True)
    return node


def _replace(node: fx.Node, new: fx.Node) -> None:
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)


def _remove_idle_autocast(graph: fx.Graph) -> None:
    entries = graph.find_nodes(op="call_function", target=_enter_autocast)
    if not torch._C._is_any_autocast_enabled() and all(node.args[2:3] == (False,) for node in entries):
        for node in (*graph.find_nodes(op="call_function", target=_exit_autocast), *entries):
            graph.erase_node(node)


def _remove_idle_cast(node: fx.Node) -> None:
    source: Any = node.args[0] if name_of(node) in _CASTS and "memory_format" not in node.kwargs else None
    if shares_memory(node, source) and value_of(node).dtype == value_of(source).dtype:
        _replace(node, source)


def _is_fresh(node: Any) -> bool:
    """Whether its result surely shares no memory."""
    if not isinstance(node, fx.Node):
        return False
    name, result, source = name_of(node), example_of(node), example_of(node.args[0] if node.args else None)
    if name in _CASTS:
        return result is not None and source is not None and result.dtype != source.dtype
    is_known = (
        name in FRESH
        or name in _CAST
        or name in ("batch_norm", "softmax")
        or node.target in (*_CAST, assigned, restrided)
    )
    return is_known and not is_barrier(node) and not has_inplace_flag(node)


def _is_done_with(value: fx.Node, by: fx.Node) -> bool:
    """Whether nothing after `by` can see this value's memory through one of its earlier readers."""

    def is_done(user: fx.Node) -> bool:
        return _is_fresh(user) or (
            name_of(user) in VIEWS and all(each <= by for each in user.users) and _is_done_with(user, by)
        )

    return all(is_done(user) for user in value.users if user < by)


def _as_copy(node: fx.Node) -> fx.Node | None:
    """What the edited tensor would hold, as a new tensor."""
    name, (target, *rest) = name_of(node), node.args
    if node.target is operator.setitem:
        return _insert(node, assigned, *node.args, example=value_of(target))
    if name == "copy_" and example_of(rest[0]) is not None and value_of(rest[0]).device == value_of(target).device:
        result: Any = rest[0]
    elif name in _EDITS:
        result = _insert(node, _EDITS[name], *node.args, **node.kwargs)
    elif node.target in _FLAGGED and has_inplace_flag(node):
        options = {key: value for key, value in node.kwargs.items() if key != "inplace"}
        result = _insert(node, node.target, *(each for each in node.args if each is not True), **options)
    else:
        return None
    return _insert(node, restrided, result, target, example=value_of(target))


def _copy_instead_of_editing(node: fx.Node) -> None:
    target: Any = node.args[0] if node.args else None
    if not (is_barrier(node) or has_inplace_flag(node)) or not _is_fresh(target) or not _is_done_with(target, node):
        return
    new = _as_copy(node)
    if new is not None:
        target.replace_all_uses_with(new, delete_user_cb=lambda user: user > node)
        _replace(node, new)


def _dtype_of(node: fx.Node) -> Any:
    result = value_of(node)
    return getattr(result[0] if isinstance(result, tuple) and result else result, "dtype", None)


def _cast_operands(node: fx.Node, casts: dict[Any, fx.Node]) -> None:
    dtype = _dtype_of(node)
    for place in _CAST.get(name_of(node) or node.target, ()):
        x: Any = node.args[place] if place < len(node.args) else None
        example = example_of(x)
        is_weight = example is not None and example.requires_grad and example.is_leaf
        if example is not None and example.is_floating_point() and example.dtype != dtype and not is_weight:
            if (x, dtype) not in casts:
                casts[x, dtype] = _insert(node, "to", x, dtype)
            node.update_arg(place, casts[x, dtype])


def _cast_all_weights(graph: fx.Graph) -> None:
    """In one call after each barrier, where autocast would make a launch for each."""
    readers: dict[tuple[fx.Node, Any], dict[fx.Node, list[fx.Node]]] = {}
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.nodes:
        start = node.next if is_barrier(node) else start
        if (name_of(node) or node.target) in _WITH_WEIGHTS and _dtype_of(node) in HALVES:
            for each in node.all_input_nodes:
                example = example_of(each)
                if each.op == "placeholder" and example is not None and example.dtype == torch.float32:
                    readers.setdefault((start, _dtype_of(node)), {}).setdefault(each, []).append(node)
    for (start, dtype), users in readers.items():
        examples = tuple(cast_weight(value_of(weight), dtype) for weight in users)
        casts = _insert(start, cast_weights, dtype, list(users), example=examples)
        for place, weight in enumerate(users):
            cast = _insert(start, operator.getitem, casts, place)
            for user in users[weight]:
                user.replace_input_with(weight, cast)


def _pack_sequence(node: fx.Node) -> None:
    """Eager's own first step, which the kernel before can take."""
    if name_of(node) == "conv1d" and node.args and value_of(node).dim() == 3:
        node.update_arg(0, _insert(node, "contiguous", node.args[0], example=value_of(node.args[0])))


def convolution_and_bias(x: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """Two tensors whose sum has the convolution's bits. Adding -0.0 changes nothing."""
    convolve = CONVOLUTIONS[weight.dim()]
    as_cast = weight if weight.dtype == x.dtype else torch.empty_like(weight, dtype=x.dtype)
    if adds_bias_after_rounding(x, as_cast, *options):
        return convolve(x, weight, None, *options), bias
    return convolve(x, weight, bias, *options), torch.full_like(bias, -0.0)


def _part_with_bias(node: fx.Node) -> None:
    """Eager adds cuDNN's bias in a pass of its own, and a slow one."""
    call, y = read(node, str(name_of(node))) if name_of(node) in _CONVOLUTIONS else None, example_of(node)
    if call is None or y is None or call["bias"] is None or y.dim() != value_of(call["weight"]).dim():
        return
    x, weight, bias, *options = fx.map_arg(tuple(call.values()), value_of)
    if x.dtype != y.dtype or not adds_bias_after_rounding(x, weight.to(x.dtype), *options):
        return
    both = _insert(node, convolution_and_bias, *call.values(), example=(y, bias))
    product, bias = (_insert(node, operator.getitem, both, place) for place in range(2))
    total = _insert(
        node,
        "add",
        product,
        _insert(node, "reshape", _insert(node, "to", bias, y.dtype), -1, *[1] * (y.dim() - 2)),
        example=y,
    )
    _replace(node, _insert(node, restrided, total, product, example=y))


def _as_batches(symbols: Symbols, node: fx.Node) -> None:
    """Eager's own steps, so that a copy that it would make is written by the kernel before."""
    pair: Any = node.args if name_of(node) == "matmul" and not node.kwargs else ()
    examples: Any = [example_of(each) for each in pair]
    if len(pair) != 2 or examples[0].dim() < 4 or not surely_equal(*(each.shape[:-2] for each in examples)):
        return
    if all(surely(each.numel() > 0) and each.dtype == value_of(node).dtype for each in examples):
        product = _insert(node, "bmm", *(_insert(node, "flatten", each, 0, -3) for each in pair))
        with node.graph.inserting_before(next(each for each in node.graph.nodes if each.op != "placeholder")):
            batch = [symbols.call(node.graph, size, symbols.nodes) for size in examples[0].shape[:-2]]
        _replace(node, _insert(node, "unflatten", product, 0, batch, example=value_of(node)))


def _as_real_product(node: fx.Node) -> None:
    """Complex numbers stay pairs of reals."""
    source: Any = node.args[0] if name_of(node) == "view_as_real" else None
    call = read(source, "mul")
    if (
        call is None
        or len(source.users) > 1
        or not all(getattr(example_of(each), "dtype", torch.bool).is_complex for each in call.values())
    ):
        return
    if any(value_of(each).is_conj() for each in call.values()):
        return
    pairs = [
        each.args[0] if name_of(each) == "view_as_complex" else _insert(source, torch.view_as_real, each)
        for each in call.values()
    ]
    _replace(node, _insert(source, complex_product, *pairs, example=value_of(node)))
    for each in (source, *dict.fromkeys(call.values())):
        if not each.users and each.op != "placeholder":
            each.graph.erase_node(each)


def _each_node(graph: fx.Graph, step: Callable[[fx.Node], None]) -> None:
    for node in list(graph.nodes):
        step(node)


def prepare(graph: fx.Graph, symbols: Symbols, trains: bool) -> None:
    _remove_idle_autocast(graph)
    _each_node(graph, _remove_idle_cast)
    casts: dict[Any, fx.Node] = {}

    def cast_once(node: fx.Node) -> None:
        if is_barrier(node):
            casts.clear()
        _cast_operands(node, casts)

    # An edit under no_grad leaves a tensor its history, and a copy would have none.
    if not (trains and graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)):
        _each_node(graph, _copy_instead_of_editing)
    _each_node(graph, cast_once)
    _each_node(graph, _as_real_product)
    if not trains:
        _cast_all_weights(graph)
        for step in (_pack_sequence, _part_with_bias, functools.partial(_as_batches, symbols)):
            _each_node(graph, step)
