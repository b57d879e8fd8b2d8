"""Compares a stage's generated kernels with eager's operators, before anything relies on them."""

import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from epifuse._compare import distance, inexactness, layout_of, like_but_apart
from epifuse._program.builder import FLOAT8

Stage = Callable[[Sequence[Tensor]], Sequence[Tensor]]
LATER = "later"  # src/torch/runner.cpp asks again
# A sum in the wrong order changes about one 16-bit result in 2^15, so a small stage is tried many times.
_ENOUGH_VALUES, _MOST_TRIALS = 2**19, 32
# Neighbours that a float or a double takes for one, and one that rounds otherwise by way of a double.
_HARD_INTEGERS = (-1, 0, 1, 2, 255, 2**24, 2**24 + 1, 2**60, 2**60 + 1, 2**60 + 2**36 + 1, -(2**63))


def _hard(x: Tensor, generator: torch.Generator) -> Tensor:
    """Laid out like x. Sizes vary a hundredfold, so that each addition rounds, and in its own way."""
    if x.is_meta:
        return x
    copy = like_but_apart(x)
    memory = copy.as_strided((copy.untyped_storage().nbytes() // x.element_size(),), (1,), 0)
    if x.dtype in FLOAT8:
        memory.view(torch.uint8).random_(generator=generator)
        return copy
    if not x.is_floating_point():
        choices = torch.tensor((0, 1) if x.dtype == torch.bool else _HARD_INTEGERS, device="cpu").to(x)
        memory.copy_(choices[torch.randint(len(choices), memory.shape, generator=generator, device=x.device)])
        return copy
    memory.normal_(0.25, generator=generator).mul_(torch.empty_like(memory).log_normal_(-1, 1, generator=generator))
    memory[5::101], memory[7::103] = -0.0, 0.0  # releases differ on their signs
    return copy


def _difference(ours: Sequence[Tensor], eagers: Sequence[Tensor]) -> str | None:
    for actual, expected in zip(ours, eagers, strict=True):
        # The CPU's own operators round and lay out some results in other ways than CUDA's, which are what we follow.
        if actual.is_cpu:
            problem = distance(actual.double(), expected.double())
        elif actual.shape == expected.shape and actual.stride() != expected.stride():
            problem = f"got the strides {actual.stride()}, but eager gives {expected.stride()}"
        else:
            problem = inexactness(actual, expected)
        if problem:
            return problem
    return None


def verdict(compare: Callable[[torch.Generator], str], device: torch.device) -> str:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return LATER
    try:
        return compare(torch.Generator(device).manual_seed(0))
    except torch.OutOfMemoryError:
        return "there was no memory to compare it with eager"
    except Exception as error:  # NVRTC's or the driver's, or else the model's own, which eager then raises too
        return str(error).removeprefix("epifuse: ")


def prove_exact(
    ours: Stage, eager: Stage, inputs: Sequence[Tensor], device: torch.device, sums: bool, indices: Collection[int]
) -> str:
    """Nothing if they agree, and else how they differ. The inputs at `indices` stay: others might be out of range."""

    def compare(generator: torch.Generator) -> str:
        problem = _difference(ours(inputs), eager(inputs))
        trials = math.ceil(_ENOUGH_VALUES / max((each.numel() for each in inputs), default=1)) if sums else 1
        for _ in range(min(trials, _MOST_TRIALS) if device.type == "cuda" and not problem else 0):
            hard = [x if place in indices else _hard(x, generator) for place, x in enumerate(inputs)]
            problem = problem or _difference(ours(hard), eager(hard))
        return f"it does not have eager's bits: {problem}" if problem else ""

    return verdict(compare, device)


def _gradient_difference(actual: Tensor, expected: Tensor) -> str | None:
    """The CPU's own operators lay out some gradients in other ways than CUDA's, which are what we follow."""
    if actual.is_cuda and actual.shape == expected.shape and layout_of(actual) != layout_of(expected):
        return f"got the strides {actual.stride()}, but eager gives {expected.stride()}"
    return distance(actual, expected)


def prove_close(ours: Stage, eager: Stage, inputs: Sequence[Tensor], gradients: int, indices: Collection[int]) -> str:
    """The first inputs are gradients, which may be zero or infinite, and so are replaced.

    A result that cancels to nothing is mere rounding, in eager too. So a second try replaces all but `indices`.
    """

    def compare(generator: torch.Generator) -> str:
        for count in gradients, len(inputs):
            drawn = {at for at in range(count) if inputs[at].is_floating_point() and at not in indices}
            given = [_hard(x, generator) if at in drawn else x for at, x in enumerate(inputs)]
            problem = next(filter(None, map(_gradient_difference, ours(given), eager(given))), None)
            if problem is None:
                return ""
        return f"its gradients are not eager's: {problem}"

    return verdict(compare, inputs[0].device)
