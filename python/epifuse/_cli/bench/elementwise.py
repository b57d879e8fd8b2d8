"""The elementwise operations. Their floor is a copy that moves as many bytes."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import epifuse
from epifuse._activations import ACTIVATIONS
from epifuse._cli.bench.case import Case, Thunk, beside, randn
from epifuse._cli.bench.timing import wall
from epifuse._ops import definitions
from epifuse.compat import k2

_swoosh = ACTIVATIONS["swoosh_l"]


@dataclasses.dataclass
class _Chain:
    name: str
    ours: Callable[..., Tensor]
    eager: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


def _copy_of(*tensors: Tensor) -> Thunk:
    source = tensors[0].new_empty(sum(tensor.nbytes for tensor in tensors) // 8, dtype=torch.float32).normal_()
    target = torch.empty_like(source)
    return lambda: torch.mul(source, 1, out=target)  # as a kernel: in a CUDA graph, copy_ is slower at some sizes


def _bias_glu(x: Tensor, bias: Tensor) -> Tensor:
    value, gate = (x + bias[:, None, None]).chunk(2, 1)
    return value * F.silu(gate)


def _chains(rows: int, images: int, channels: int, **kind: Any) -> Iterator[_Chain]:
    halves = (randn(rows, 1536, **kind), randn(rows, 1536, **kind))
    yield _Chain("SiLU-multiply", lambda v, g: epifuse.glu((v, g), "silu"), lambda v, g: v * F.silu(g), halves)
    yield _Chain("Swoosh", lambda x: epifuse.activate(x, "swoosh_l"), lambda x: _swoosh(x), halves[:1])
    del halves
    for layout, memory_format in (("planar", torch.contiguous_format), ("channels-last", torch.channels_last)):
        inputs = (
            randn(images, channels, 32, 32, **kind).contiguous(memory_format=memory_format),
            randn(channels, **kind),
        )
        silu = (lambda x, b: epifuse.activate(x, "silu", bias=b, dim=1), lambda x, b: F.silu(x + b[:, None, None]))
        yield _Chain(f"bias + SiLU, {layout}", *silu, inputs)
        yield _Chain(f"bias + GLU, {layout}", lambda x, b: epifuse.glu(x, "silu", bias=b, dim=1), _bias_glu, inputs)


def _forward(chain: _Chain, suffix: str = "") -> Case:
    floor = _copy_of(*chain.inputs, chain.ours(*chain.inputs))
    return beside(chain.name + suffix, lambda: chain.ours(*chain.inputs), chain.eager, chain.inputs, floor=floor)


def _backward(chain: _Chain, *also_read: Tensor) -> Case:
    """The backward pass alone. It reads the inputs unless `also_read` says otherwise."""
    leaves = [tensor.detach().requires_grad_() for tensor in chain.inputs]
    grad = torch.randn_like(chain.ours(*chain.inputs))

    def backward_of(function: Callable[..., Tensor]) -> Thunk:
        with torch.enable_grad():
            y = function(*leaves)
        return lambda: torch.autograd.grad(y, leaves, grad, retain_graph=True)

    floor = _copy_of(grad, *(also_read or chain.inputs), *chain.inputs)
    candidates = {"epifuse": backward_of(chain.ours), "eager": backward_of(chain.eager), "floor": floor}
    return Case(f"{chain.name}, backward", candidates, exact=False)


def _k2(x: Tensor) -> Iterator[Case]:
    wide, codes, leaf = x.float(), x.to(torch.uint8), x.detach().requires_grad_()

    def train() -> Tensor:
        with torch.enable_grad():
            return k2.swoosh_l(leaf).detach()

    def eager(x: Tensor) -> Tensor:
        return _swoosh(x.float())

    def with_derivative(x: Tensor) -> tuple[Tensor, Tensor]:
        return eager(x), torch.sigmoid(x.float() - 4) - 0.08

    for case in (
        beside("k2 forward", lambda: k2.swoosh_l_forward(x), eager, [x], floor=_copy_of(x, wide)),
        beside(
            "k2 with derivative",
            lambda: k2.swoosh_l_forward_and_deriv(x),
            with_derivative,
            [x],
            floor=_copy_of(x, wide, wide),
        ),
        beside("k2 training", train, eager, [x], floor=_copy_of(x, wide, codes)),
    ):
        yield dataclasses.replace(case, exact=False)
    yield _backward(_Chain("k2", k2.swoosh_l, eager, (x,)), codes)


def elementwise() -> Iterator[Case]:
    for chain in _chains(47000, 8, 11200):
        yield _forward(chain)
        yield _backward(chain)
    x = randn(47000, 1536, dtype=torch.float16)
    yield _forward(_Chain("Swoosh, float16", lambda x: epifuse.activate(x, "swoosh_l"), lambda x: _swoosh(x), (x,)))
    yield from _k2(x)

    value, gate, t = randn(34, 512), randn(34, 512), 1000 * torch.rand(16, device="cuda")
    small = {"epifuse": lambda: epifuse.glu((value, gate), "silu"), "eager": lambda: value * F.silu(gate)}
    yield Case("host: SiLU-multiply, 34 x 512", small, clock=wall)
    yield Case("host: 16 timesteps of dim 256", _embeddings(t), clock=wall)


def _embeddings(t: Tensor) -> dict[str, Thunk]:
    try:
        from diffusers.models.embeddings import get_timestep_embedding
    except ImportError:
        eager: Thunk = lambda: definitions.timestep_embedding(t, 256, True, 0, 1, 10000, torch.float32)  # noqa: E731
    else:
        eager = lambda: get_timestep_embedding(t, 256, True, 0)  # noqa: E731
    return {
        "epifuse": lambda: epifuse.timestep_embedding(t, 256, flip_sin_to_cos=True, downscale_freq_shift=0),
        "eager": eager,
    }


def scaling() -> Iterator[Case]:
    for chain in _chains(470000, 80, 11200):
        case = _forward(chain, ", ten times the size")
        del case.candidates["compile"]
        yield case


def cpu(only: tuple[str, ...] = ("",)) -> Iterator[Case]:
    """At 16 million elements."""
    for dtype in (torch.float32, torch.bfloat16):
        for chain in _cpu_chains(dtype):
            if chain.name.startswith(only):
                candidates: dict[str, Thunk] = {
                    "epifuse": lambda chain=chain: chain.ours(*chain.inputs),  # type: ignore[misc]
                    "eager": lambda chain=chain: chain.eager(*chain.inputs),  # type: ignore[misc]
                }
                yield Case(f"{chain.name}, {dtype}", candidates, exact=False, clock=wall)
    if only == ("",):
        yield Case("16384 timesteps of dim 256", _embeddings(1000 * torch.rand(16384)), exact=False, clock=wall)


def _cpu_chains(dtype: torch.dtype) -> Iterator[_Chain]:
    yield from _chains(10923, 4, 4096, dtype=dtype, device="cpu")
    x = randn(4096, 4096, dtype=dtype, device="cpu")
    for name, eager in ACTIVATIONS.items():
        if name != "identity":
            yield _Chain(name, lambda x, name=name: epifuse.activate(x, name), eager, (x,))
