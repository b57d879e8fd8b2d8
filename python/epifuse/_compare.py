"""The two promises about numbers, as checks."""

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_POOL = 4096
COARSE = 0.04


def every_value(dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """All 65,536 values of a 16-bit dtype."""
    return torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)


def hard_values(dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Every value of a 16-bit dtype. Of float32: those of bfloat16, any bits at all, and what models have."""
    if dtype != torch.float32:
        return every_value(dtype, device)
    generator, count = torch.Generator(device).manual_seed(0), (2**20,)
    any_bits = torch.randint(-(2**31), 2**31, count, generator=generator, device=device).int().view(dtype)
    usual = 4 * torch.randn(count, generator=generator, dtype=dtype, device=device)
    return torch.cat([every_value(torch.bfloat16, device).float(), any_bits, usual])


def span_of(x: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0


def like_but_apart(x: Tensor) -> Tensor:
    """A copy with the same strides and alignment, which decide what kernels run."""
    lead = x.data_ptr() % 16 // x.element_size()
    memory = x.new_empty(lead + span_of(x))
    memory[lead:] = x.detach().as_strided((span_of(x),), (1,))
    return memory.as_strided(x.shape, x.stride(), lead)


def layout_of(x: Tensor) -> list[int]:
    """The strides that say where any element lies."""
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def inexactness(actual: Tensor, expected: Tensor, inputs: Tensor | None = None) -> str | None:
    """How `actual` breaks the exact promise, if it does. Signed zeros count, and any NaN equals any NaN."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return f"got {actual.dtype} {list(actual.shape)}, but eager gives {expected.dtype} {list(expected.shape)}"
    if not actual.numel():
        return None
    ours, eagers = (each.view(_INTEGERS[each.element_size()]) for each in (actual, expected))
    if torch.equal(ours, eagers):
        return None
    differs = ours != eagers
    if actual.is_floating_point() or actual.is_complex():
        differs &= ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return None
    at = tuple(int(index) for index in torch.unravel_index(differs.flatten().byte().argmax(), differs.shape))
    where = f"at {list(at)}" if inputs is None else f"for the input {inputs[at].item()!r}"
    return (
        f"{int(differs.sum())} of {differs.numel()} values differ; {where} "
        f"got {actual[at].item()!r}, but eager gives {expected[at].item()!r}"
    )


def remoteness(actual: Tensor, eager: Tensor, truth: Tensor) -> str | None:
    """How `actual` breaks the close promise, if it does. `truth` is eager's result in float64."""
    if actual.shape != eager.shape or actual.dtype != eager.dtype:
        return f"got {actual.dtype} {list(actual.shape)}, but eager gives {eager.dtype} {list(eager.shape)}"
    if actual.numel() == 0:
        return None
    # Few values, or float32, are allowed a few ulps of the largest result, which stands in for the terms' sizes.
    ulps = 8 if actual.dtype == torch.float32 else 0 if actual.numel() >= _POOL else 1
    slack = ulps * torch.finfo(actual.dtype).eps * truth.abs().max().item()
    ours, theirs = (actual.double() - truth).abs(), (eager.double() - truth).abs()
    measures = (
        ("RMS", 1.5, ours.square().mean().sqrt().item(), theirs.square().mean().sqrt().item()),
        ("largest", 2.0, ours.max().item(), theirs.max().item()),
    )
    for name, factor, error, eager_error in measures:
        if not error <= factor * eager_error + slack:
            return f"the {name} error is {error:.3g}, and eager's {eager_error:.3g}"
    return None


def distance(actual: Tensor, expected: Tensor, share: float = COARSE) -> str | None:
    """A coarse check for results that may round differently, where there is no float64 result to go by.

    The coarsest honest result is the gradient of k2's Swoosh, whose one-byte derivative is off by some 3%.
    """
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return inexactness(actual, expected)
    finite = expected.isfinite()
    error, size = (
        torch.where(finite, each, 0).norm().item() for each in (actual.float() - expected.float(), expected.float())
    )
    return None if error <= share * size else f"the error has norm {error:.3g}, and the result {size:.3g}"
