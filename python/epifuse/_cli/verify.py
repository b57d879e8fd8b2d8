"""`epifuse verify`: the proofs of exactness, on this GPU and this PyTorch."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import epifuse
from epifuse import _native
from epifuse._activations import ACTIVATIONS
from epifuse._compare import every_value, hard_values, inexactness
from epifuse._ops.routing import FLOATS, HALVES

SWEEP_ROWS = (1, 2, 8, 16, 33, 64, 128, 250, 512, 1000, 2048, 4096, 16384)
SWEEP_DEPTHS = (16, 64, 256, 520, 1024, 1536, 2048, 2560, 3072, 4096, 8192, 14336)
SWEEP_WIDTHS = (16, 64, 256, 768, 1024, 2048, 4096, 12288)

# What is tried, and how it differs from eager or None.
Proof = Iterator[tuple[str, str | None]]


def _against_eager(
    function: Callable[..., Tensor], *arguments: object, shown: Tensor | None, **options: object
) -> str | None:
    with _native.launches() as ran:
        actual = function(*arguments, **options)
    with epifuse.route("reference"):
        expected = function(*arguments, **options)
    return inexactness(actual, expected, shown) if ran else "no kernel of ours ran"


def _activations() -> Proof:
    for dtype, name in itertools.product(FLOATS, ACTIVATIONS):
        x = hard_values(dtype, "cuda").view(-1, 256)
        other = torch.randn_like(x)
        yield f"{name}, {x.dtype}", _against_eager(epifuse.activate, x, name, shown=x)
        yield f"bias + {name}, {x.dtype}", _against_eager(epifuse.activate, x, name, bias=other[0], shown=x)
        yield f"{name} gate, {x.dtype}", _against_eager(epifuse.glu, (other, x), name, shown=x)


def _epilogues() -> Proof:
    for dtype, name in itertools.product(HALVES, ACTIVATIONS):
        gates = every_value(dtype, "cuda")
        x, weight, bias = gates.new_zeros(len(gates), 16), gates.new_zeros(32, 16), gates.new_zeros(32)
        x[:, 0], weight[16:, 0], bias[:16] = gates, 1, torch.randn(16)  # the gate is x, and the value its bias
        for function, width in ((epifuse.linear, 32), (epifuse.linear_glu, 16)):
            with epifuse.route("hopper"):
                problem = _against_eager(
                    function, x, weight, bias, activation=name, shown=gates[:, None].expand(-1, width)
                )
            yield f"{function.__name__} with {name}, {dtype}", problem


def cancelling_operands(m: int, k: int, n: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """An input, weight and bias whose products cancel. Only rounding is left, so another order of summing shows."""
    x, weight = (torch.randn(rows, k // 2, device="cuda").pow_(3).to(dtype) for rows in (m, n))
    return torch.cat([x, -x], 1), torch.cat([weight, weight], 1), (1e-4 * torch.randn(n, device="cuda")).to(dtype)


def _shapes() -> Proof:
    for dtype, k in itertools.product(HALVES, SWEEP_DEPTHS):
        x, weight, bias = cancelling_operands(max(SWEEP_ROWS), k, max(SWEEP_WIDTHS), dtype)
        for m, n, biased in itertools.product(SWEEP_ROWS, SWEEP_WIDTHS, (False, True)):
            operands = (x[:m], weight[:n], bias[:n] if biased else None)
            yield (
                f"{m} x {k} x {n}, {dtype}",
                _against_eager(epifuse.linear, *operands, activation="softsign", shown=None),
            )


def _embeddings() -> Proof:
    t = torch.cat([torch.arange(1000.0), 1000 * torch.rand(1000)]).cuda()
    for dim, shift, scale in itertools.product((5, 32, 256, 320, 1280), (0, 1, 0.3), (1, 1000)):
        options = {"downscale_freq_shift": shift, "scale": scale}
        yield (
            f"dim {dim}, {options}",
            _against_eager(epifuse.timestep_embedding, t, dim, shown=t[:, None].expand(-1, dim), **options),
        )


def verify() -> int:
    if not torch.cuda.is_available():
        print("The exact promise is about CUDA, and PyTorch finds no GPU here: nothing was verified.")
        return 2
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    proofs = {"activations": _activations, "timestep embeddings": _embeddings, "matrix shapes": _shapes}
    if _native.hopper_obstacle(torch.cuda.current_device()) is None:
        proofs["Hopper epilogues"] = _epilogues
    failed = False
    for title, proof in proofs.items():
        outcomes = list(proof())
        failures = [f"{case}: {problem}" for case, problem in outcomes if problem]
        print(f"{title}: {len(outcomes) - len(failures)} of {len(outcomes)} cases have eager's bits")
        if failures:
            print(f"  first mismatch: {failures[0]}")
            failed = True
    return int(failed)
