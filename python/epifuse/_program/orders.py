"""Proves each order of sums by itself, on rows that are made to tell it from any other.

A stage's own proof cannot. A decoding step has one row, and another order changes about one 16-bit result in 2^15.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from epifuse._compare import inexactness
from epifuse._ops import operators, overrides
from epifuse._ops.proofs import unobserved
from epifuse._patterns.symbols import hint_of
from epifuse._program.builder import ABSENT, Step
from epifuse._program.native import Native

SOFTMAXES = ("softmax", "log_softmax")
SUMS = {"layer_norm", "rms_norm", "group_norm", "mean", "sum", "adaptive_avg_pool2d", *SOFTMAXES}
_MOST_VALUES = 2**22  # at once, so that a small card has room
_ROWS, _MOST_CALLS = 4096, 256
_CHANCES = 2**22  # distinct results, of which about 200 lie within a float's last bit of a tie
_LOST_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32


class Order(NamedTuple):
    """One of `SUMS`, as a program has it."""

    name: str
    dtype: torch.dtype
    has_parameters: tuple[bool, ...] = ()  # a weight, and a bias
    sizes: tuple[int, ...] = ()
    scalars: tuple[float, ...] = ()  # as our kernel takes them
    eps: float = 0  # as eager does

    @property
    def is_down_columns(self) -> bool:
        """Over the second of three axes."""
        return self.name in ("mean", "sum") and bool(self.sizes)

    def in_eager(self, x: Tensor, parameters: Sequence[Tensor | None]) -> Tensor:
        if self.name in ("mean", "sum"):
            return getattr(x, self.name)(1 if self.is_down_columns else -1, keepdim=True, dtype=self.dtype)
        if self.name in SOFTMAXES:
            return getattr(x, self.name)(-1, dtype=self.dtype)
        over = self.sizes[0] if self.name == "group_norm" else x.shape[-1:]
        return getattr(F, self.name)(x, over, *parameters, eps=self.eps)


class Terms(NamedTuple):
    source: fx.Node
    shape_of: Callable[[Tensor], Sequence[Any]] = Tensor.size  # in which the source's value is summed


class _Alone(Native):
    def __init__(self, order: Order, dtype: torch.dtype) -> None:
        super().__init__()
        count = 1 + sum(order.has_parameters)
        places = iter(range(1, count))
        inputs = [0, *(next(places) if has else ABSENT for has in order.has_parameters)]
        sizes = [(size, False) for size in order.sizes]
        self.add(
            [Step("input", dtype, (), (), ())] * count + [Step(order.name, order.dtype, inputs, sizes, order.scalars)]
        )
        self.cut_into_stages([count])


def _uneven(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Sizes vary a millionfold, so that each addition rounds."""
    normal, decades = torch.randn(2, *shape, generator=generator, dtype=torch.float32, device=generator.device)
    return normal.mul_(decades.mul_(3).exp_()).clamp_(-3e4, 3e4)


def _cancelling_rows(count: int, width: int, generator: torch.Generator) -> Tensor:
    """Each sums to nothing but its roundings, and a norm shows that mean wherever the row has a zero."""
    half = _uneven((count, (width - (width > 3)) // 2), generator)
    rows = torch.cat([half, -half, half.new_zeros(count, width - 2 * half.shape[1])], 1)
    return rows[:, torch.randperm(width, generator=generator, device=generator.device)]


def _nearest_ties(order: Order, rows: Tensor, weight: Tensor | None, count: int) -> Tensor:
    """Squares cannot cancel. In these rows a 16-bit result is likeliest to change with the norm's last bit."""
    wide = rows.float()
    wide = wide * wide.square().mean(-1, keepdim=True).add(order.eps).rsqrt()
    lost = (wide if weight is None else wide * weight).view(torch.int32) & (2 ** _LOST_BITS[order.dtype] - 1)
    return rows[(lost - 2 ** (_LOST_BITS[order.dtype] - 1)).abs().amin(-1).topk(count, largest=False).indices]


def _hard_rows(order: Order, count: int, width: int, weight: Tensor | None, generator: torch.Generator) -> Tensor:
    if order.name in SOFTMAXES:  # with one large term, whose logarithm shows the sum's last bit
        rows = torch.randn(count, width, generator=generator, dtype=torch.float32, device=generator.device)
        return rows.index_fill_(1, rows.new_zeros(1, dtype=torch.int64), math.log(width))
    if order.name == "group_norm":  # releases differ on eps, which shows only where the variance is as small
        rows = _cancelling_rows(count, width, generator)
        rows[::2] *= (order.eps or 1) ** 0.5 / rows[::2].square().mean(-1, keepdim=True).sqrt().clamp(min=1e-9)
        return rows
    if order.name not in ("layer_norm", "rms_norm") or order.dtype not in _LOST_BITS:
        return _cancelling_rows(count, width, generator)
    # With no weight, elements that differ by a power of two round alike.
    distinct = width if weight is not None else min(width, 2 ** (23 - _LOST_BITS[order.dtype]))
    batch = _MOST_VALUES // width
    rows = _cancelling_rows(count, width, generator).to(order.dtype)
    for _ in range(math.ceil((_CHANCES / distinct - count) / batch)):
        more = _cancelling_rows(batch, width, generator).to(order.dtype)
        rows = _nearest_ties(order, torch.cat([rows, more]), weight, count)
    return rows


def _smaller(order: Order, shape: Sequence[int]) -> list[int]:
    """So many rows take the same kernel as more do."""
    if math.prod(shape) <= _MOST_VALUES:
        return list(shape)
    if order.name == "group_norm":
        channels = shape[1] // order.sizes[0]
        return [
            1,
            channels * max(1, min(order.sizes[0], _MOST_VALUES // (channels * math.prod(shape[2:])))),
            *shape[2:],
        ]
    if order.is_down_columns:
        inner = min(shape[2], _MOST_VALUES // shape[1] // 16 * 16 + shape[2] % 16)
        return [max(1, _MOST_VALUES // (shape[1] * inner)), shape[1], inner]
    return [_MOST_VALUES // shape[-1], shape[-1]]


@functools.lru_cache(1024)
def _difference(
    order: Order, given: tuple[int, ...], dtype: torch.dtype, is_channels_last: bool, device: torch.device, *key: object
) -> str | None:
    generator, shape = torch.Generator(device).manual_seed(0), _smaller(order, given)
    count, channels, width = math.prod(shape), shape[-1], shape[1 if order.is_down_columns else -1]
    if order.name == "group_norm":
        groups = order.sizes[0] * shape[1] // given[1]
        order, channels, width = (
            order._replace(sizes=(groups, *order.sizes[1:])),
            shape[1],
            count // (shape[0] * groups),
        )
    calls = max(1, min(math.ceil(_ROWS * width / count), _MOST_CALLS, _MOST_VALUES // count))
    weight = _uneven([channels], generator).to(dtype)
    # A bias would drown what a zero shows, but a few channels must have one.
    bias = _uneven([channels], generator).mul_(torch.arange(channels, device=device) % 4 == 3).to(dtype)
    parameters = [each if has else None for each, has in zip((weight, bias), order.has_parameters, strict=False)]
    rows = _hard_rows(order, calls * count // width, width, next(iter(parameters), None), generator)
    if order.is_down_columns:
        rows = rows.view(-1, shape[2], width).mT
    inputs = [each.view(shape).clone() for each in rows.to(dtype).reshape(calls, count)]
    if is_channels_last:
        inputs = [each.movedim(1, -1).contiguous().movedim(-1, 1) for each in inputs]
    alone, present = _Alone(order, dtype), [each for each in parameters if each is not None]
    ours = [alone.run_unproved(0, [x, *present], [])[0] for x in inputs]
    eagers = [order.in_eager(x, parameters) for x in inputs]
    if ours[0].is_contiguous() != eagers[0].is_contiguous():
        return f"eager's {order.name} has another layout"
    problem = inexactness(torch.stack(ours), torch.stack(eagers))
    return problem and f"eager's {order.name} sums in another order: {problem}"


def difference(order: Order, shape: Sequence[int], x: Tensor) -> str | None:
    """How our kernel differs from eager's on a GPU, for an input of this shape that is otherwise like x."""
    dtype = (
        x.dtype if order.name in ("mean", "sum", *SOFTMAXES) else order.dtype
    )  # autocast widens a norm's operands first
    is_channels_last = order.name == "group_norm" and hint_of(x.stride(1)) == 1 and shape[1] > 1
    key = overrides.generation(), torch.are_deterministic_algorithms_enabled()
    with unobserved(), operators.uncounted():
        return _difference(order, tuple(shape), dtype, is_channels_last, x.device, *key)


def group_norm_orders(order: Order) -> list[Order]:
    """PyTorch 2.11 rounds eps and the statistics to the result's dtype, and 2.13 only eps."""
    with unobserved():
        eps = torch.tensor(ctypes.c_float(order.eps).value, dtype=order.dtype, device="cpu").item()
    ways = [(True, eps), (False, eps), (False, order.eps)][: 1 if order.dtype == torch.float32 else 3]
    return [order._replace(sizes=(order.sizes[0], rounds), scalars=(value,)) for rounds, value in ways]
