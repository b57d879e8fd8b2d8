"""Proves the kernel of src/torch/statistics.cpp against eager's batch norm."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from epifuse._compare import inexactness
from epifuse._ops import operators
from epifuse._ops.proofs import unobserved
from epifuse._program.builder import Step
from epifuse._program.native import Native

_SHAPES = ((3, 40, 17, 19), (5, 72, 33, 31), (11, 32, 59, 61))  # one block of eager's, some, and the most


def in_our_kernel(x: Tensor, running: Sequence[Tensor], momentum: float) -> list[Tensor]:
    """If it suits. The mean and variance, and what the running ones become."""
    program, value = Native(), functools.partial(Step, dtype=None, inputs=(), sizes=(), scalars=())
    call = Step("call batch statistics forward", None, range(3), [(0, False), (1, False)], [momentum])
    program.add([*[value("input")] * 3, call, *[value("item")] * 4])
    program.cut_into_stages(range(4, 8))
    return program.launch([x, *running], [])


def difference(x: Tensor, running: Sequence[Tensor], momentum: float) -> str | None:
    ours, moved = in_our_kernel(x, running, momentum), [each.clone() for each in running]
    torch.native_batch_norm(x, None, None, moved[0], moved[1], True, momentum, 1e-5)
    eagers = *torch.batch_norm_update_stats(x, None, None, momentum), *moved
    return inexactness(torch.stack(ours), torch.stack(eagers))


@functools.cache
def _matches_eager(device: torch.device) -> bool:
    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=device).exp_()

    images = (draw(*shape).to(torch.bfloat16, memory_format=torch.channels_last) for shape in _SHAPES)
    return not any(difference(x, [*draw(2, x.shape[1])], 0.1) for x in images)


def has_eagers_statistics(x: Tensor) -> bool:
    """For inputs like this example."""
    if not (x.is_cuda and x.dtype == torch.bfloat16) or torch.cuda.is_current_stream_capturing():
        return False
    with unobserved(), operators.uncounted():
        return _matches_eager(x.device)
