"""Rules for `interpolate`. They work on the image with its axes in the order of memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from epifuse._ops.routing import FLOATS
from epifuse._patterns.spelling import surely
from epifuse._patterns.symbols import hint_of, value_of
from epifuse._program.builder import Builder, need
from epifuse._program.rules.gathers import everywhere
from epifuse._program.rules.rows import is_dense
from epifuse._program.rules.table import Derivation, as_one_operator, rule_for

_NEAREST, _LINEAR = ("nearest", "nearest-exact"), ("linear", "bilinear")
_MOST_REPEATS, _LONGEST = 8, 2**18  # up to here, eager's float32 never takes a neighbouring pixel
_MANY_CHANNELS = 16  # from which a channels-last image has a kernel of its own


class _Axis(NamedTuple):
    old: Any
    new: Any
    factor: float | None  # if one reaches eager's kernel


class _Sampled(NamedTuple):
    place: int
    axis: _Axis
    positions: int


def _repeated(b: Builder, image: int, axes: Sequence[_Axis]) -> int:
    dtype = b.steps[image].dtype
    sizes = [(axis.old, int(axis.factor or 1))[: 1 + ((axis.factor or 1) > 1)] for axis in axes]
    value = b.add("reshape", [image], [size for each in sizes for size in (each[0], 1)[: len(each)]], dtype=dtype)
    value = b.add("expand", [value], [size for each in sizes for size in each], dtype=dtype)
    value = b.add("copy", [b.add("contiguous", [value], [False, True], dtype=dtype)] * 2)
    return b.add("reshape", [value], [axis.new for axis in axes])


def _in_float(b: Builder, name: str, *operands: int) -> int:
    return b.add(name, operands, dtype=torch.float32)


def _as_float(b: Builder, integer: int) -> int:
    return _in_float(b, "copy", integer, integer)


def _positions(b: Builder, axis: _Axis, mode: str, aligns_corners: bool) -> int:
    """Of the new pixels, among the old."""
    if axis.factor is None or aligns_corners:
        sizes = (_as_float(b, b.integer(size - int(aligns_corners))) for size in axis[:2])
        scale = _in_float(b, "div", *sizes)
    else:
        need(axis.factor == 1 or surely(axis.old != axis.new))  # else eager may copy the axis
        scale = b.constant(1 / axis.factor)
    places = _as_float(b, b.add("arange", sizes=[axis.new], dtype=torch.int64))
    if mode == "nearest" or aligns_corners:
        return _in_float(b, "mul", places, scale)
    centres = _in_float(b, "add", places, b.constant(0.5))
    if mode == "nearest-exact":
        return _in_float(b, "mul", centres, scale)
    return _in_float(b, "clamp_min", _in_float(b, "addcmul", b.constant(-0.5), scale, centres), b.constant(0.0))


def _resampled(
    b: Builder, image: int, shape: Sequence[Any], axes: Sequence[_Sampled], blends: bool, swaps: bool
) -> int:
    """Inner axes are blended first. With `swaps`, the first row fuses its second product and not its first."""
    if not axes:
        return image
    (at, axis, positions), *inner = axes

    def pixels(places: int, swaps: bool) -> int:
        inside = b.add("whole_clamp_max", [places, b.integer(axis.old - 1)], dtype=torch.int64)
        indices = everywhere(b, inside, shape, at, axis.new)
        picked = b.add("gather", [image, indices], [at, False], dtype=b.steps[image].dtype)
        return _resampled(b, picked, [*shape[:at], axis.new, *shape[at + 1 :]], inner, blends, swaps)

    def weights(value: int) -> int:
        return b.add("reshape", [value], [axis.new, *[1] * (len(shape) - at - 1)], dtype=torch.float32)

    first = b.add("copy", [positions] * 2, dtype=torch.int64)
    if not blends:
        return pixels(first, False)
    share, second = _in_float(b, "sub", positions, first), b.add("whole_add", [first, b.integer(1)], dtype=torch.int64)
    terms = [
        (pixels(first, swaps), weights(_in_float(b, "sub", b.constant(1.0), share))),
        (pixels(second, False), weights(share)),
    ]
    fused, rounded = terms[:: -1 if swaps and not inner else 1]
    return _in_float(b, "addcmul", _in_float(b, "mul", *rounded), *fused)


@rule_for("interpolate")
def _interpolate(
    b: Builder,
    input: fx.Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: Any = False,
) -> int:
    x, rank = value_of(input), b.result.dim()
    need(
        mode in _NEAREST + _LINEAR and antialias is False and x.dtype in FLOATS and align_corners in (None, True, False)
    )
    factors = scale_factor if isinstance(scale_factor, (tuple, list)) else [scale_factor] * (rank - 2)
    need(all(each is None or type(each) in (int, float) for each in factors))
    repeats = mode in _NEAREST and all(each in range(1, _MOST_REPEATS + 1) for each in factors)
    factors = [None] * (rank - 2) if recompute_scale_factor and not repeats else factors
    is_planar = is_dense(x, range(rank))
    need(is_planar != (rank > 3 and is_dense(x, (0, *range(2, rank), 1))))
    order = [*range(rank)] if is_planar else [0, *range(2, rank), 1]
    axes = [_Axis(x.shape[axis], b.result.shape[axis], [None, None, *factors][axis]) for axis in order]

    value = b.add("stored", [b.tensor(input)], dtype=x.dtype) if mode in _LINEAR else b.tensor(input)
    for axis in range(2, rank):
        value = b.add("slice", [value], [axis, 0, _LONGEST, 1], dtype=x.dtype)
    value = b.add("permute", [value], order, dtype=x.dtype)
    value = b.add("reshape", [value], [x.numel()], [True], x.dtype)  # which checks that order, and that none was cut
    if repeats:
        value = _repeated(b, value, axes)
    else:
        # Eager copies an image whose size stays, where a weight of 0 would make an infinity NaN.
        need(mode in _NEAREST or any(surely(axis.old != axis.new) for axis in axes))
        need(not b.result.requires_grad and all(surely(size > 1) for size in b.result.shape[2:]))
        shape = [axis.old for axis in axes]
        places = map(order.index, range(2, rank))
        sampled = [_Sampled(at, axes[at], _positions(b, axes[at], mode, bool(align_corners))) for at in places]
        swaps = not is_planar and b.result.dtype == torch.float32 and not surely(x.shape[1] < _MANY_CHANNELS)
        need(not swaps or surely(x.shape[1] >= _MANY_CHANNELS))
        value = _resampled(b, b.add("reshape", [value], shape, dtype=x.dtype), shape, sampled, mode in _LINEAR, swaps)
        value = b.add("copy", [value] * 2)
    value = b.add("permute", [value], [order.index(axis) for axis in range(rank)])
    looks_planar = hint_of(x.stride(0)) < hint_of(math.prod(x.shape[1:]))  # to eager, as a lone image may
    value = b.add("contiguous", [value], [False, False]) if looks_planar else value
    return as_one_operator(b, value, Derivation.UPSAMPLING, input)
