"""Spells out the copies and biases round eager's products, so that the kernels beside them can take those."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from epifuse._compare import inexactness
from epifuse._ops.convolution import CONVOLUTIONS, adds_bias_after_rounding
from epifuse._ops.layout import contiguous
from epifuse._ops.proofs import unobserved
from epifuse._ops.routing import AUTO, HALVES, strided_route
from epifuse._patterns.editing import insert, insert_items, replace
from epifuse._patterns.history import as_saving_like, needs_gradient
from epifuse._patterns.spelling import example_of, name_of, read, surely, surely_equal
from epifuse._patterns.symbols import Symbols, hint_of, value_of
from epifuse._program.rules import FRESH, complex_product, folded, restrided

_ENOUGH_TO_TELL = 2**16  # results, for another order of sums to show in some


def pack_sequence(node: fx.Node) -> None:
    """Eager's own first step, which the kernel before can take."""
    if name_of(node) == "conv1d" and node.args and value_of(node).dim() == 3:
        node.update_arg(0, insert(node, "contiguous", node.args[0], example=value_of(node.args[0])))


def linear_and_bias(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Two tensors whose sum has the layer's bits, for x as `folded` gives it. Adding -0.0 changes nothing."""
    return (F.linear(x, weight), bias) if x.dim() == 2 else (F.linear(x, weight, bias), torch.full_like(bias, -0.0))


def split_linear_bias(symbols: Symbols, node: fx.Node) -> None:
    """Eager copies a strided input, and then adds the bias in a pass of its own."""
    call = read(node, "linear")
    x, weight, bias = map(example_of, call.values()) if call else (None, None, None)
    if call is None or x is None or weight is None or bias is None or x.dim() < 3 or strided_route([weight]) != AUTO:
        return
    y = value_of(node)
    is_alike = x.dtype == weight.dtype == bias.dtype == y.dtype and bias.dim() == 1
    if is_alike and surely(y.numel() > 0) and _is_surely_strided(x):
        rows = insert(node, folded, call["input"], example=x)
        both = insert(node, linear_and_bias, rows, call["weight"], call["bias"], example=(y, bias))
        product, shift = insert_items(node, both)
        product = insert(node, "reshape", product, _sizes(symbols, y.shape), example=y)
        replace(node, insert(node, "add", product, shift, example=y))


def _is_surely_strided(x: Tensor) -> bool:
    """Unlike `is_contiguous` and `Size.numel`, this ties the graph to no length."""
    return any(
        surely(x.shape[axis] > 1) and surely(x.stride(axis) != math.prod(x.shape[axis + 1 :]))
        for axis in range(x.dim())
    )


def convolution_and_bias(x: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """As `linear_and_bias`."""
    convolve = CONVOLUTIONS[weight.dim()]
    if has_late_bias(x, weight, bias, *options):
        return convolve(x, weight, None, *options), bias
    return convolve(x, weight, bias, *options), torch.full_like(bias, -0.0)


def has_late_bias(x: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> bool:
    return adds_bias_after_rounding(
        x, weight if weight.dtype == x.dtype else torch.empty_like(weight, dtype=x.dtype), *options
    )


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    return F.conv2d(x, weight, None, *options) if bias is None else convolution_and_bias(x, weight, bias, *options)


def pointwise_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """Of one tap, which a program may run as a product."""
    return _convolution(x, weight, bias, *options)


def _planar(x: Tensor) -> Tensor:
    return contiguous(x.flatten(2)).view(x.shape)


def planar_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """For operands that we have made channels-last, and eager has not."""
    return _convolution(_planar(x), _planar(weight), bias, *options)


def _random_like(*tensors: Tensor) -> list[Tensor]:
    generator = torch.Generator(tensors[0].device).manual_seed(0)
    return [torch.empty_like(each).normal_(generator=generator) for each in tensors]


def _are_surely_alike(actual: Tensor, expected: Tensor) -> bool:
    return actual.numel() >= _ENOUGH_TO_TELL and inexactness(actual, expected) is None


def is_alike_channels_last(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> bool:
    """cuDNN mostly transposes planar operands for the very kernel that it runs on these. Only a trial can tell."""
    x, weight = _random_like(x, weight)
    planar = _planar(x), _planar(weight)
    actual, expected = F.conv2d(x, weight, None, *options), F.conv2d(*planar, None, *options)
    return has_late_bias(*planar, bias, *options) and _are_surely_alike(actual, expected)


def is_a_product(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> bool:
    """cuDNN mostly hands one tap on to cuBLAS, and takes the host several times as long to get there."""
    matrices = x.permute(0, 2, 3, 1), weight[:, :, 0, 0]
    if not all(each.is_contiguous() and each.data_ptr() % 16 == 0 and each.dtype == x.dtype for each in matrices):
        return False
    x, weight = _random_like(x, weight)
    actual, expected = F.linear(x.permute(0, 2, 3, 1), weight[:, :, 0, 0]).permute(0, 3, 1, 2), F.conv2d(x, weight)
    return (
        adds_bias_after_rounding(x, weight, *options)
        and actual.stride() == expected.stride()
        and _are_surely_alike(actual, expected)
    )


def _has_one_tap(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> bool:
    is_plain = (
        stride in (1, (1, 1)) and padding in (0, (0, 0)) and groups == 1 and surely_equal(weight.shape[2:], (1, 1))
    )
    return is_plain and x.dtype in HALVES and surely(x.stride(1) == 1)


def _follows_norm(node: Any) -> bool:
    """A kernel of ours then writes it, in a layout that Dynamo's example is sure of."""
    name = name_of(node) or getattr(node, "target", None)
    is_unary = name is restrided or (name in (*FRESH, "to") and len(node.all_input_nodes) == 1)
    return name in ("group_norm", "batch_norm") or (is_unary and _follows_norm(node.args[0]))


def _is_planar(x: Tensor) -> bool:
    return (
        x.dim() == 4
        and x.dtype in HALVES
        and surely(x.stride(3) == 1)
        and surely(x.stride(1) > 1)
        and surely(x.shape[1] % 8 == 0)
    )


def _passes_a_trial(x: Tensor, weight: Tensor, *options: Any) -> bool:
    """At the sizes that were captured. Wherever one fails later, the operands must be transposed back."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    with contextlib.suppress(torch.OutOfMemoryError), unobserved():
        layout: Any = {"dtype": x.dtype, "device": x.device, "memory_format": torch.channels_last}
        x, weight = (torch.empty([*map(hint_of, each.shape)], **layout) for each in (x, weight))
        return is_alike_channels_last(x, weight, None, *options)
    return False


def _as_channels_last(symbols: Symbols, before: fx.Node, x: fx.Node) -> fx.Node:
    """By way of three axes, which makes for larger tiles."""
    rows = insert(before, "contiguous", insert(before, "transpose", insert(before, "flatten", x, 2), 1, 2))
    shape, example = _sizes(symbols, value_of(x).shape[2:]), value_of(x).permute(0, 2, 3, 1)
    return insert(before, "permute", insert(before, "unflatten", rows, 1, shape, example=example), 0, 3, 1, 2)


def split_convolution_bias(symbols: Symbols, node: fx.Node) -> None:
    """Eager adds cuDNN's bias in a pass of its own, and cuDNN transposes a planar image in two more."""
    name, y = str(name_of(node)), example_of(node)
    call = read(node, name) if name in ("conv1d", "conv2d", "conv3d") else None
    if call is None or y is None or y.dim() != value_of(call["weight"]).dim():
        return
    x, weight, bias, *options = fx.map_arg(tuple(call.values()), value_of)
    if x.dtype != y.dtype or not has_late_bias(x, weight, bias, *options):
        return
    function = pointwise_convolution if _has_one_tap(x, weight, *options) else convolution_and_bias
    suits = _follows_norm(call["input"]) and call["groups"] == 1 and _is_planar(x) and _is_planar(weight)
    if transposes := suits and _passes_a_trial(x, weight, *options):
        function = planar_convolution
        call |= {key: _as_channels_last(symbols, node, call[key]) for key in ("input", "weight")}
    if bias is None:
        if function is not convolution_and_bias:
            product = insert(node, function, *call.values(), example=y)
            replace(node, insert(node, "contiguous", product, example=y) if transposes else product)
        return
    both = insert(node, function, *call.values(), example=(y, bias))
    product, shift = insert_items(node, both)
    shift = insert(node, "reshape", insert(node, "to", shift, y.dtype), -1, *[1] * (y.dim() - 2))
    total = insert(node, "add", product, shift, example=y)
    as_eagers = ("contiguous", total) if transposes else (restrided, total, product)
    replace(node, insert(node, *as_eagers, example=y))


def _sizes(symbols: Symbols, shape: Sequence[Any]) -> list[Any]:
    with symbols.graph.inserting_before(next(each for each in symbols.graph.nodes if each.op != "placeholder")):
        return [symbols.call(symbols.graph, size, symbols.nodes) for size in shape]


def as_batches(symbols: Symbols, node: fx.Node) -> None:
    """Eager's own steps, so that a copy that it would make is written by the kernel before."""
    pair: Any = node.args if name_of(node) == "matmul" and not node.kwargs else ()
    examples: Any = [example_of(each) for each in pair]
    if len(pair) != 2 or examples[0].dim() < 3 or not surely_equal(*(each.shape[:-2] for each in examples)):
        return
    if not all(surely(each.numel() > 0) and each.dtype == value_of(node).dtype for each in examples):
        return
    if examples[0].dim() == 3:
        replace(node, insert(node, "bmm", *pair, example=value_of(node)))
    elif not (needs_gradient(node) and any(user.op == "output" for user in node.users)):  # eager's is no view
        product = insert(node, "bmm", *(insert(node, "flatten", each, 0, -3) for each in pair))
        batch = _sizes(symbols, examples[0].shape[:-2])
        replace(node, insert(node, "unflatten", product, 0, batch, example=value_of(node)))


def as_real_product(node: fx.Node) -> None:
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
        each.args[0] if name_of(each) == "view_as_complex" else insert(source, torch.view_as_real, each)
        for each in call.values()
    ]
    replace(node, as_saving_like(insert(source, complex_product, *pairs, example=value_of(node)), source))
    for each in (source, *dict.fromkeys(call.values())):
        if not each.users and each.op != "placeholder":
            each.graph.erase_node(each)
