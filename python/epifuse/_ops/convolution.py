"""Convolutions with eager's bits: what eager's back ends do, and a depthwise one whose backward is ours."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse._compare import inexactness
from epifuse._ops import autocast, operators, overrides
from epifuse._ops.autograd import (
    Gradients,
    allow_missing_gradients,
    mask_of,
    needs_definition,
    save,
    saved_in,
    spread,
    through_definition,
)
from epifuse._ops.elementwise import run_elementwise
from epifuse._ops.form import form_of
from epifuse._ops.layout import contiguous
from epifuse._ops.operators import call
from epifuse._ops.routing import FLOATS, is_native, is_watched, needs_grad
from epifuse._torch import CUDNN, NATIVE_DEPTHWISE, select_convolution

CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
_verdicts: dict[tuple[torch.device, int], bool] = {}


def _backend(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> int:
    """The answer is not kept, as it depends on flags that releases add to."""
    if x.dim() == 3 and not x.is_contiguous():  # which PyTorch would copy, even to answer this
        x = x.new_empty(x.shape)
    options = [(each,) if isinstance(each, int) else each for each in (stride, padding, dilation)]
    return int(select_convolution(x, weight, None, *options, False, (0,), groups))


def adds_bias_after_rounding(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> bool:
    """cuDNN's path does; PyTorch's own depthwise kernel does not."""
    is_known = not isinstance(padding, str) and not torch.compiler.is_dynamo_compiling()
    return is_known and _backend(x, weight, stride, padding, dilation, groups) == CUDNN


def is_pytorchs_depthwise(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> bool:
    return _backend(x, weight, stride, padding, dilation, weight.shape[0]) == NATIVE_DEPTHWISE


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv1d` on `[B, C, T]` with a group for each channel, odd taps and the padding that keeps T."""
    if not _is_usual(x, weight, bias):
        return F.conv1d(x, weight, bias, *depthwise_options(weight))
    dtype = autocast.dtype_for(x)
    x, _, operands = autocast.operands_of(x, dtype, (weight, bias), True) if dtype else (x, (), (weight, bias))
    if not needs_grad(x, weight, bias):
        return _forward(x, *operands)
    # Eager saves the cast, and so lets the weight itself be edited.
    return _Depthwise.apply(operands, x, weight if weight.dtype == x.dtype else weight.clone(), bias)


def _is_usual(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return is_native(x, weight, bias) and x.numel() > 0 and 1 not in x.shape[1:] and not is_watched()


def has_our_forward(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """For `depthwise`'s operands, all of one dtype."""
    is_pytorchs_own = _is_usual(x, weight, bias) and is_pytorchs_depthwise(x, weight, *depthwise_options(weight)[:3])
    return is_pytorchs_own and _sums_as_we_do(x.device)


def depthwise_options(weight: Tensor) -> tuple[int, int, int, int]:
    return 1, weight.shape[2] // 2, 1, weight.shape[0]


def _in_our_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return contiguous(call(operators.norm_conv1d, x.mT, weight, bias, None, None, 0, 0.0, x.dtype)[0].mT)


def _sums_as_we_do(device: torch.device) -> bool:
    """Whether PyTorch's own kernel takes the taps in order. Float32 hides no rounding, and is never cuDNN's."""
    key = device, overrides.generation()
    if key not in _verdicts and not torch.cuda.is_current_stream_capturing():
        generator, shapes = torch.Generator(device).manual_seed(0), ((2, 64, 100), (64, 1, 15), (64,))
        x, weight, bias = (
            torch.randn(each, generator=generator, dtype=torch.float32, device=device) for each in shapes
        )
        with autocast.disabled(x):
            _verdicts[key] = not inexactness(
                _in_our_kernel(x, weight, bias), F.conv1d(x, weight, bias, *depthwise_options(weight))
            )
    return _verdicts.get(key, False)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """cuDNN's order of sums changes with the shape, so where eager calls it, so do we."""
    backend = _backend(x, weight, *depthwise_options(weight))
    if backend == NATIVE_DEPTHWISE and _sums_as_we_do(x.device):
        return _in_our_kernel(x, weight, bias)
    if backend != CUDNN or bias is None:
        return F.conv1d(contiguous(x), weight, bias, *depthwise_options(weight)).detach()
    product = F.conv1d(contiguous(x), weight, None, *depthwise_options(weight))
    return run_elementwise(product, None, bias, None, 1, form_of("identity"))


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operands: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        save(ctx, (x, weight, bias), unread=[2])
        allow_missing_gradients(ctx)
        return _forward(x, *operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        (x, weight, bias), needed = saved_in(ctx), ctx.needs_input_grad[1:]
        if grad is None:
            return (None,) * 4
        if needs_definition(grad):

            def definition(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
                return [F.conv1d(x, weight.to(x.dtype), autocast.cast(bias, x.dtype), *depthwise_options(weight))]

            with autocast.disabled(grad):
                return None, *through_definition(definition, (x, weight, bias), needed, [grad])
        weight, bias = (each if each is None or each.dtype in FLOATS else each.to(x.dtype) for each in (weight, bias))
        operands = x.mT, weight, bias, None, None, 0  # with no norm there are no statistics, and x stands in for them
        grad_x, *others = spread(
            call(operators.norm_conv1d_backward, grad.mT, None, x, *operands, mask_of(needed)), needed
        )
        return None, None if grad_x is None else grad_x.mT, *others
