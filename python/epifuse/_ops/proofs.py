"""Compares the prebuilt kernels with this PyTorch, on this GPU. Its formulas, math library and cuBLAS all move."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse._activations import ACTIVATIONS
from epifuse._compare import hard_values, inexactness
from epifuse._ops import blas, definitions, failures, operators, overrides
from epifuse._ops.cache import kept_verdict
from epifuse._ops.form import Form, form_of
from epifuse._ops.operators import call
from epifuse._ops.routing import AMPERE, FLOATS, HOPPER, constant_while_tracing, is_native
from epifuse._torch import without_autocast, without_dispatch_modes, without_function_modes

EMBEDDING = "timestep_embedding"
_PERIOD = 64
_verdicts: dict[tuple[str, torch.dtype, int, int], bool] = {}


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """A trial is no part of the user's computation."""
    with without_dispatch_modes(), without_function_modes(), torch.no_grad(), without_autocast():
        yield


def _compare(name: str, dtype: torch.dtype, device: torch.device) -> bool | None:
    with torch.cuda.device(device), unobserved(), operators.uncounted():
        if torch.cuda.is_current_stream_capturing():
            return None
        if name == EMBEDDING:
            t, options = (
                torch.arange(4096, dtype=torch.float32, device=device) * 0.37,
                (320, False, 1.0, 1.0, 1e4, dtype),
            )
            pair = call(operators.timestep_embedding, t, *options), definitions.timestep_embedding(t, *options)
        else:
            x, form = hard_values(dtype, device), form_of(name)
            pair = call(operators.elementwise, x, None, None, None, 0, form.code, form.clamp), ACTIVATIONS[name](x)
        return inexactness(*pair) is None


@constant_while_tracing
def has_eagers_bits(name: str, dtype: torch.dtype, index: int) -> bool:
    """For an activation or the embedding, on the GPU of this index. The CPU, which is -1, makes no such promise."""
    key = name, dtype, index, overrides.generation()
    if key not in _verdicts:
        if index < 0 or name == "identity" or dtype not in FLOATS or not torch.cuda.is_available():
            return True
        device = torch.device("cuda", index)
        verdict = kept_verdict(f"{name} in {dtype}", device, lambda: _compare(name, dtype, device))
        if verdict is None:  # inside a graph capture
            return blas.is_verified_pytorch() and torch.cuda.get_device_capability(device) == (9, 0)
        _verdicts[key] = verdict
    return _verdicts[key]


def are_proved(forms: Sequence[Form], x: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether a public function may go its usual way on x, in `dtype` if autocast gives one."""
    if not getattr(x, "is_cuda", False):
        return True
    dtype, index = dtype or x.dtype, x.get_device()
    for form in forms:
        for name in form.activation, form.value_activation:
            is_known = name == "identity" or (
                not torch.compiler.is_dynamo_compiling() and _verdicts.get((name, dtype, index, overrides.generation()))
            )
            if not is_known and is_native(x) and not has_eagers_bits(name, dtype, index):
                return False
    return True


class Fallback:
    fused: Callable[..., Callable[..., Tensor]]  # `_fuse`, which is built on this package, sets it


def in_generated_kernels(definition: Callable[..., Tensor], *arguments: object) -> Tensor:
    """Those have PyTorch's own math library, and prove themselves. What they cannot take stays the definition."""
    if torch.compiler.is_dynamo_compiling():
        return definition(*arguments)
    return Fallback.fused(definition)(*arguments)


def cancelling_operands(
    m: int, k: int, n: int, dtype: torch.dtype, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """An input, weight and bias whose products cancel. Only rounding is left, so another order of summing shows."""
    draw = functools.partial(torch.randn, device="cuda", dtype=torch.float32, generator=generator)
    x, weight = (draw(rows, k // 2).pow_(3).to(dtype) for rows in (m, n))
    return torch.cat([x, -x], 1), torch.cat([weight, weight], 1), (1e-4 * draw(n)).to(dtype)


@functools.lru_cache(32)
def _pattern(device: int, dtype: torch.dtype, route: int, k: int, has_bias: bool) -> tuple[Tensor, ...]:
    """Small operands and our product of them. Our order of sums is the same at every M and N."""
    x, weight, bias = cancelling_operands(_PERIOD, k, _PERIOD, dtype, torch.Generator(f"cuda:{device}").manual_seed(0))
    plain = form_of("identity")
    layer = [weight, None, bias if has_bias else None, None]
    return x, weight, bias, call(operators.mlp, x, layer, [plain.code], [plain.clamp], route, None)


def _repeated(pattern: Tensor, rows: int, columns: int, pitch: int) -> Tensor:
    times = -(-rows // pattern.shape[0]), -(-columns // pattern.shape[1])
    whole = pattern.repeat(times)[:rows, :columns]
    pitch = max(pitch, columns)
    return whole if whole.stride(0) == pitch else whole.new_empty_strided(whole.shape, (pitch, 1)).copy_(whole)


def _matches_cublas(question: list[int]) -> bool:
    """src/torch/trials.cpp asks. It takes one product of the real shape."""
    device, type_, loop, m, k, n, x_pitch, weight_pitch, has_bias, by_rows = question
    with unobserved():
        x, weight, bias, ours = _pattern(device, FLOATS[type_], (HOPPER, AMPERE)[loop], k, bool(has_bias))
        if by_rows:
            theirs = _repeated(x, m, k, x_pitch) @ _repeated(weight.t(), k, n, weight_pitch)
        else:
            biases = bias.repeat(-(-n // _PERIOD))[:n] if has_bias else None
            theirs = F.linear(_repeated(x, m, k, x_pitch), _repeated(weight, n, k, weight_pitch), biases)
        band, whole = _repeated(ours, _PERIOD, n, n), m - m % _PERIOD
        theirs[:whole].view(-1, _PERIOD, n).sub_(band)
        theirs[whole:].sub_(band[: m - whole])
        return not theirs.any()


def _answer(question: list[int]) -> bool:
    try:
        return _matches_cublas(question)
    except KeyboardInterrupt as error:  # C++ takes any error for a trial that could not be made
        failures.carried.error = error
        raise


operators.native_library.define("matches_cublas(int[] question) -> bool")
operators.native_library.impl("matches_cublas", _answer, "CompositeImplicitAutograd")
