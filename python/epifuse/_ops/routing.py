"""Whether a call runs our kernels or its definition. The operators choose between our GEMM and portable."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from epifuse import _native, _torch
from epifuse._torch import FakeTensor, FunctionalTensor, are_transforms_active, count_dispatch_modes, is_jit_tracing

# The codes that src/torch/route.hpp reads. From FIRST_TILING on they force one tiling: see `tiling_code`.
# BATCHED is AUTO where eager would multiply a strided input batch by batch.
REFERENCE, AUTO, BATCHED, PORTABLE, HOPPER, AMPERE, FIRST_TILING = range(-1, 6)
_CODES = {"auto": AUTO, "hopper": HOPPER, "ampere": AMPERE, "portable": PORTABLE, "reference": REFERENCE}

Function = TypeVar("Function", bound=Callable[..., Any])

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)
PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_MAX_RANK = 8
_IS_UNSUPPORTED = bool(_torch.missing)
_STRIDED = torch.strided  # looked up once, since a small call's time goes in the host
_FLATTENS_EVERY_INPUT = os.environ.get("TORCH_LINEAR_FLATTEN_3D") == "1"


def _code(argument: str, name: str) -> int:
    if not isinstance(name, str) or name not in _CODES:
        raise ValueError(f"{argument} is {name!r}, but must be one of {', '.join(_CODES)}")
    return _CODES[name]


def tiling_code(loop: str, index: int) -> int:
    return FIRST_TILING + index + (len(_native.tilings("hopper")) if loop == "ampere" else 0)


class _Forced:
    code = _code("EPIFUSE_ROUTE", os.environ.get("EPIFUSE_ROUTE") or "auto")


forced = _Forced()


@contextlib.contextmanager
def force(code: int) -> Iterator[None]:
    before, forced.code = forced.code, code
    try:
        yield
    finally:
        forced.code = before


def route(name: str) -> contextlib.AbstractContextManager[None]:
    """Forces "hopper", "ampere", "portable" or "reference", or goes back to "auto", on every thread, for a block."""
    return force(_code("route", name))


_problems: dict[int, str | None] = {}


def warn(message: str) -> None:
    """At the user's own line."""
    inside = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(inside):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def constant_while_tracing(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the second that it takes to import."""
    vars(function)[_torch.CONSTANT_MARK] = True
    return function


@constant_while_tracing
def has_kernels(device: int) -> bool:
    if device not in _problems:
        problem = _native.device_problem(device)
        is_news = problem is not None and problem not in _problems.values()
        _problems[device] = problem
        if is_news:
            warn(
                f"epifuse runs plain PyTorch here, because {problem}. Reinstall it on this machine, with an NVIDIA "
                "driver that is recent enough; `epifuse info` shows what was built."
            )
    return _problems[device] is None


@constant_while_tracing
def is_exporting() -> bool:
    return is_jit_tracing() or torch.compiler.is_exporting()


@constant_while_tracing
def sums_in_half() -> bool:
    return _torch.sums_in_half()


@functools.cache
def _has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def gives_wide_products(dtype: torch.dtype | None, device: torch.device) -> bool:
    """Whether cuBLAS can give a float32 weight's gradient with no cast after it."""
    return not sums_in_half() if dtype == torch.float16 else dtype in HALVES and _has_bfloat16(device)


def wants_definitions() -> bool:
    """Exporters and function transforms know only PyTorch's own operators."""
    if _IS_UNSUPPORTED or forced.code == REFERENCE:
        return True
    return is_exporting() or are_transforms_active() or _torch.is_forward_ad_on()


class _Pipelining:
    has_begun = False


@constant_while_tracing
def is_pipelined() -> bool:
    """Whether this process trains as a stage of `torch.distributed.pipelining`.

    Its split backward starts again from each node that reads a weight, and takes that to be one of PyTorch's own, with
    one result. The answer then stays, so that a checkpoint's recompute gets it too.
    """
    stages = sys.modules.get("torch.distributed.pipelining.stage")
    if stages is None or not torch.is_grad_enabled():
        return False
    frame: Any = None if _Pipelining.has_begun else sys._getframe()
    while frame is not None and frame.f_globals is not vars(stages):
        frame = frame.f_back
    _Pipelining.has_begun |= frame is not None
    return _Pipelining.has_begun


@constant_while_tracing
def is_watched() -> bool:
    """Whether products must be PyTorch's own: for a pipeline, or a dispatch mode other than a compiler's."""
    has_mode = count_dispatch_modes() > 0 and not all(map(_torch.is_compilers_mode, _torch.dispatch_modes()))
    return has_mode or is_pipelined()


def is_native(x: Tensor, *others: Tensor | None, dtypes: tuple[torch.dtype, ...] = FLOATS) -> bool:
    """Whether our operators take these operands. They refuse, themselves, those that do not fit together."""
    if type(x) not in PLAIN_TYPES or x.dtype not in dtypes or x.layout != _STRIDED or x.is_nested or x.ndim > _MAX_RANK:
        return False
    for other in others:
        if other is not None and (type(other) not in PLAIN_TYPES or other.layout != _STRIDED):
            return False
    if wants_definitions():
        return False
    return has_kernels(x.get_device()) if x.is_cuda else x.is_cpu and has_kernels(-1)


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_strided_batch(x: Tensor) -> bool:
    """Eager multiplies such an input in one product only if the weight needs a gradient, and else batch by batch."""
    if x.ndim <= 2 or not x.is_contiguous():
        return x.ndim > 2
    shape, strides = x.shape, x.stride()  # it also reads those of axes of size 1
    return any(strides[axis] != strides[axis + 1] * shape[axis + 1] for axis in range(x.ndim - 2))


def as_eager_sees(x: Tensor, weights: Sequence[Any]) -> Sequence[Any]:
    """Inside a Function, a view needs a gradient only if its base does, which would change how x is multiplied."""
    if torch.compiler.is_dynamo_compiling() or not is_strided_batch(x):
        return weights
    return [each if each is None else each.detach().requires_grad_(each.requires_grad) for each in weights]


def product_route(x: Tensor, dtype: torch.dtype, weights: Sequence[Tensor | None]) -> int:
    """The route code for x times these. Where eager would not run one float32-summing GEMM, nor do we."""
    if forced.code != AUTO:
        return forced.code
    if dtype == torch.float16 and sums_in_half():
        return PORTABLE
    return strided_route(weights) if is_strided_batch(x) else AUTO


def program_route(has_half: bool) -> int:
    """Unless it is AUTO, it overrules those of a program's own calls."""
    return forced.code or (PORTABLE if has_half and sums_in_half() else AUTO)


def strided_route(weights: Sequence[Tensor | None]) -> int:
    """The code that is right for any input: BATCHED has no effect on one that is not a strided batch."""
    folds = all(weight is None or (weight.ndim == 2 and weight.t().requires_grad) for weight in weights)
    return AUTO if folds and not _FLATTENS_EVERY_INPUT else BATCHED


def route_taken(ran: Collection[str]) -> str:
    """From the names of the kernels that ran."""
    if "linear" in ran or "multi_linear" in ran:
        return "ampere" if "ampere" in ran else "hopper"
    return "portable" if ran else "reference"


def refuse_forced_gemm() -> None:
    if forced.code >= HOPPER:
        name = "ampere" if forced.code == AMPERE or forced.code >= tiling_code("ampere", 0) else "hopper"
        raise ValueError(f"the {name} route cannot run this call: its device, dtype or tensor type takes reference")
