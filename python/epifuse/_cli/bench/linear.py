"""The matrix products. Their floor is one bare call of cuBLAS."""

import dataclasses
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import epifuse
from epifuse import _native
from epifuse._activations import ACTIVATIONS
from epifuse._cli.bench.case import Case, beside, layer, on_route, randn
from epifuse._cli.bench.timing import wall
from epifuse._compare import inexactness
from epifuse._ops.routing import tiling_code

_SHAPES = [
    (50000, 1024, 1024, "softsign", True),
    (50000, 1024, 1024, "atan", True),
    (80000, 512, 512, "atan", True),
    (24000, 384, 384, "softsign", True),
    (1000, 1024, 1024, "softsign", True),
    (4096, 3072, 9216, "silu", True),
    (4608, 3072, 12288, "gelu_tanh", False),
    (32760, 1536, 8960, "gelu_tanh", False),
]
_MERGES = [(8192, 512, [64] * 10), (512, 3072, [3072] * 3), (4096, 2048, [2048, 512, 512]), (50000, 384, [256] * 20)]


def _name(m: int, k: int, n: int, activation: str, gated: bool) -> str:
    return f"{m} x {k} x {n}, {activation}{' gate' if gated else ''}"


def _linear(m: int, k: int, n: int, activation: str, gated: bool) -> Case:
    inputs = (randn(m, k), *layer(2 * n if gated else n, k))
    function, act = epifuse.linear_glu if gated else epifuse.linear, ACTIVATIONS[activation]

    def eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if not gated:
            return act(F.linear(x, weight, bias))
        value, gate = F.linear(x, weight, bias).chunk(2, -1)
        return value * act(gate)

    name = _name(m, k, n, activation, gated)
    return beside(
        name, lambda: function(*inputs, activation=activation), eager, inputs, floor=lambda: F.linear(*inputs)
    )


def linear() -> Iterator[Case]:
    for shape in _SHAPES:
        yield _linear(*shape)
    for m in (1, 34):
        tiny = _linear(m, 256, 256, "silu", False)
        yield dataclasses.replace(tiny, name=f"host: {tiny.name}", clock=wall)


def sweep() -> Iterator[Case]:
    """The chosen route beside each one that is exact."""
    for k, n, activation, gated in (
        (384, 384, "softsign", True),
        (1024, 1024, "atan", True),
        (3072, 12288, "gelu_tanh", False),
    ):
        for m in (1, 8, 32, 100, 256, 600, 1500, 3000, 7000):
            case = _linear(m, k, n, activation, gated)
            ours = case.candidates["epifuse"]
            del case.candidates["compile"]
            case.candidates["portable"] = on_route("portable", ours)
            for loop in _native.loops_on(torch.cuda.current_device()):
                if inexactness(on_route(loop, ours)(), case.candidates["eager"]()) is None:
                    case.candidates[loop] = on_route(loop, ours)
            yield case


def _on_ampere(m: int, k: int, n: int, activation: str, gated: bool) -> Case:
    x, (weight, bias) = randn(m, k), layer(2 * n if gated else n, k)
    function = epifuse.linear_glu if gated else epifuse.linear

    def ours() -> Tensor:
        return function(x, weight, bias, activation=activation)

    candidates = {
        "epifuse": on_route("ampere", ours),
        "eager": on_route("reference", ours),
        "floor": lambda: F.linear(x, weight, bias),
        "portable": on_route("portable", ours),
        "no activation": on_route("ampere", lambda: epifuse.linear(x, weight, bias)),
    }
    for tiling in _native.tilings("ampere", _native.capability_of(x.get_device())):
        candidates[f"tiling {tiling}"] = on_route(tiling_code("ampere", tiling), ours)
    exact = inexactness(candidates["epifuse"](), candidates["eager"]()) is None  # forcing gives up the promise
    return Case(_name(m, k, n, activation, gated), candidates, exact)


def ampere() -> Iterator[Case]:
    """That route forced, beside the same loop with no activation, and each of its tilings."""
    if "ampere" in _native.loops_on(torch.cuda.current_device()):
        yield from (_on_ampere(*shape) for shape in _SHAPES)


def _merge(m: int, k: int, widths: list[int]) -> Case:
    x = randn(m, k)
    weights, biases = (list(each) for each in zip(*(layer(width, k) for width in widths), strict=True))
    joined = torch.cat(weights), torch.cat(biases)

    def batch_linear_lhs() -> list[Tensor]:
        """What that Inductor pass does, with its results made contiguous."""
        return [y.contiguous() for y in F.linear(x, torch.cat(weights), torch.cat(biases)).split(widths, 1)]

    candidates = {
        "epifuse": lambda: epifuse.multi_linear(x, weights, biases),
        "eager": lambda: [F.linear(x, *each) for each in zip(weights, biases, strict=True)],
        "floor": lambda: F.linear(x, *joined),
        "batch_linear_lhs": batch_linear_lhs,
    }
    return Case(f"{m} x {k}, {f'{len(widths)} of {widths[0]}' if len(set(widths)) == 1 else widths}", candidates)


def multi_linear() -> Iterator[Case]:
    for merge in _MERGES:
        yield _merge(*merge)
