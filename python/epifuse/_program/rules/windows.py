"""Rules for what slides a window over an image. Each tap is a slice, so they need no operator of their own."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from epifuse._ops.blas import is_verified_pytorch
from epifuse._ops.convolution import is_pytorchs_depthwise
from epifuse._ops.routing import FLOATS
from epifuse._patterns.spelling import surely, surely_equal
from epifuse._patterns.symbols import elements_of, hint_of, value_of
from epifuse._program.builder import Builder, need
from epifuse._program.gains import repays_the_host
from epifuse._program.rules.rows import is_dense
from epifuse._program.rules.table import CONVOLUTION_RULES, Derivation, as_one_operator, rule_for

_MOST_TAPS, _MOST_TAPS_IN_TRAINING = 25, 9
_BYTES_SPARED, _MORE_LAUNCHES = 120, 12  # the first for each element, by a depthwise convolution in training
_LEAST_WIDTH = 14  # of the result. At 7 our kernel is slower than PyTorch's, and takes seconds to compile


def _pair(option: Any) -> Sequence[int]:
    given = option if isinstance(option, (tuple, list)) else [option]
    need(len(given) in (1, 2) and all(type(each) is int for each in given))
    return given[0], given[-1]


def _taps(b: Builder, image: int, outside: float, size: Any, stride: Any, padding: Any, dilation: Any) -> Iterator[int]:
    """What each place in the window sees, in eager's order."""
    size, stride, padding, dilation = map(_pair, (size, stride, padding, dilation))
    need(b.result.dim() == 4 and b.result.dtype in FLOATS)
    need(math.prod(size) <= (_MOST_TAPS_IN_TRAINING if b.result.requires_grad else _MOST_TAPS))
    need(hint_of(b.result.shape[3]) >= _LEAST_WIDTH)
    if any(padding):
        image = b.add("pad", [image, b.constant(outside, b.result.dtype)], [padding[1]] * 2 + [padding[0]] * 2)
    for place in itertools.product(*map(range, size)):
        tap = image
        for axis in range(2):
            start = place[axis] * dilation[axis]
            stop = start + (b.result.shape[2 + axis] - 1) * stride[axis] + 1
            tap = b.add("slice", [tap], [2 + axis, start, stop, stride[axis]])
        yield tap


def _overlap(size: Any, stride: Any, *_: Any) -> bool:
    return any(width > step for width, step in zip(_pair(size), _pair(stride), strict=True))


def _image(b: Builder, x: fx.Node, *options: Any) -> int:
    """Windows that overlap would each work it out again."""
    need(value_of(x).dtype == b.result.dtype)
    return b.add("stored", [b.tensor(x)]) if _overlap(*options) else b.tensor(x)


def _insides(b: Builder, image: int, *options: Any) -> Iterator[int]:
    """For each tap, whether it lies in the image and not in its padding."""
    return _taps(b, b.add("copy", [b.constant(1.0), image]), 0, *options)


def _chosen(b: Builder, taps: Sequence[int], insides: Iterator[int], overlaps: bool) -> int:
    """The largest by its number, so that a derivative looks at each window once. The padding is never chosen."""
    most, none = taps[0], b.constant(-1)
    numbers = [b.add("where", [inside, b.constant(place), none]) for place, inside in enumerate(insides)]
    best = numbers[0]
    for tap, number in zip(taps[1:], numbers[1:], strict=True):
        wins = b.add("displaces", [most, tap], dtype=torch.bool), b.add("eq", [best, none], dtype=torch.bool)
        best = b.add("where", [b.add("maximum", wins, dtype=torch.bool), number, best])
        most = b.add("first_largest", [most, tap])
    best, result = b.add("stored", [best], [True]) if overlaps else best, taps[0]
    for place, tap in enumerate(taps[1:], 1):
        result = b.add("where", [b.add("eq", [best, b.constant(place)], dtype=torch.bool), tap, result])
    return result


@rule_for("max_pool2d")
def _max_pool(
    b: Builder,
    input: fx.Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> int:
    need(ceil_mode is False and math.prod(_pair(kernel_size)) > 1)
    options = kernel_size, stride or kernel_size, padding, dilation
    image, overlaps = _image(b, input, *options), _overlap(*options)
    taps = [*_taps(b, image, -math.inf, *options)]
    if not b.result.requires_grad:
        return functools.reduce(lambda most, tap: b.add("first_largest", [most, tap]), taps)
    largest = _chosen(b, taps, _insides(b, image, *options), overlaps)
    return as_one_operator(b, largest, Derivation.POOLING, input, overlaps=overlaps)


@rule_for("avg_pool2d")
def _average_pool(
    b: Builder,
    input: fx.Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    divisor_override: Any = None,
) -> int:
    need(ceil_mode is False and divisor_override is None and (count_include_pad is True or not any(_pair(padding))))
    # Some releases go wrongly back through a channels-last image's padding, and no proof would then pass.
    need(not (b.result.requires_grad and any(_pair(padding))) or is_dense(b.result, range(4)))
    options, total = (kernel_size, stride or kernel_size, padding, 1), b.constant(0.0)
    for tap in _taps(b, _image(b, input, *options), 0, *options):
        total = b.add("add", [total, tap], dtype=torch.float32)
    mean = b.add("div", [total, b.constant(math.prod(_pair(kernel_size)))], dtype=torch.float32)
    return as_one_operator(b, b.add("copy", [mean] * 2), Derivation.POOLING, input, overlaps=_overlap(*options))


def _by_channel(b: Builder, parameter: fx.Node, *shape: Any) -> int:
    """In training, autocast has yet to round it."""
    value = b.tensor(parameter)
    return b.add(
        "reshape", [value if value_of(parameter).dtype == b.result.dtype else b.add("copy", [value] * 2)], shape
    )


@rule_for("conv2d", kind=set(), tables=[CONVOLUTION_RULES])
def _depthwise(
    b: Builder,
    input: fx.Node,
    weight: fx.Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> int:
    """As PyTorch's own kernel, which starts from the bias and skips the padding. cuDNN's order is not known."""
    x, w, dtype = value_of(input), value_of(weight), b.result.dtype
    need(x.dim() == 4 and surely_equal((x.shape[1], *w.shape[:2]), (groups, groups, 1)) and surely(groups > 1))
    need(dtype in (torch.float32, torch.bfloat16))
    need(is_dense(x, range(4)) and is_dense(w, range(4)))
    need(not b.result.requires_grad or repays_the_host(x.device, _BYTES_SPARED * elements_of(input), _MORE_LAUNCHES))
    options = tuple(w.shape[2:]), *map(_pair, (stride, padding, dilation))
    # Another release may hand some sizes to cuDNN.
    need(is_verified_pytorch() or all(type(size) is int for size in x.shape))
    need(x.is_cpu or is_pytorchs_depthwise(x.new_empty([*map(hint_of, x.shape)]), x.new_empty(w.shape), *options[1:]))
    image = b.add("reshape", [b.add("reshape", [_image(b, input, *options)], [x.numel()], [True])], x.shape)
    weights = _by_channel(b, weight, groups, math.prod(options[0]), 1, 1)
    total = b.constant(0.0) if bias is None else _by_channel(b, bias, groups, 1, 1)
    for place, (tap, inside) in enumerate(zip(_taps(b, image, 0, *options), _insides(b, image, *options), strict=True)):
        # Adding -0.0 changes nothing.
        factor = b.add("where", [inside, b.add("select", [weights], [1, place]), b.constant(-0.0)], dtype=torch.float32)
        total = b.add("addcmul", [total, factor, tap], dtype=torch.float32)
    result = b.add("contiguous", [b.add("copy", [total] * 2)], [False, False])
    return as_one_operator(b, result, Derivation.CONTIGUOUS, input, weight, bias, overlaps=_overlap(*options))
