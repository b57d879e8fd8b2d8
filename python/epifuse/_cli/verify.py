"""`epifuse verify`: the proofs of exactness, on this GPU and this PyTorch."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import epifuse
from epifuse import _native
from epifuse._activations import ACTIVATIONS
from epifuse._compare import every_value, hard_values, inexactness
from epifuse._ops import routing
from epifuse._ops.blas import tell_conditions
from epifuse._ops.proofs import cancelling_operands
from epifuse._ops.routing import FLOATS, HALVES

SWEEP_ROWS = (1, 2, 8, 16, 33, 64, 128, 250, 512, 1000, 2048, 4096, 16384)
SWEEP_DEPTHS = (16, 64, 256, 520, 1024, 1536, 2048, 2560, 3072, 4096, 8192, 14336)
SWEEP_WIDTHS = (16, 64, 256, 768, 1024, 2048, 4096, 12288)


class Outcome(NamedTuple):
    problem: str | None
    is_fused: bool  # else a proof has sent it to PyTorch's own operators


Proof = Iterator[tuple[str, Outcome]]


def _against_eager(
    function: Callable[..., Tensor], *arguments: object, shown: Tensor | None, **options: object
) -> Outcome:
    with _native.launches() as ran:
        actual = function(*arguments, **options)
    with epifuse.route("reference"):
        expected = function(*arguments, **options)
    return Outcome(inexactness(actual, expected, shown), bool(ran))


def _halves() -> tuple[torch.dtype, ...]:
    return HALVES if torch.cuda.is_bf16_supported(including_emulation=False) else (torch.float16,)


def _activations() -> Proof:
    for dtype, name in itertools.product(FLOATS, ACTIVATIONS):
        x = hard_values(dtype, "cuda").view(-1, 256)
        other = torch.randn_like(x)
        yield f"{name}, {x.dtype}", _against_eager(epifuse.activate, x, name, shown=x)
        yield f"bias + {name}, {x.dtype}", _against_eager(epifuse.activate, x, name, bias=other[0], shown=x)
        yield f"{name} gate, {x.dtype}", _against_eager(epifuse.glu, (other, x), name, shown=x)


def _epilogues(loop: str) -> Proof:
    for dtype, name in itertools.product(_halves(), ACTIVATIONS):
        gates = every_value(dtype, "cuda")
        x, weight, bias = gates.new_zeros(len(gates), 16), gates.new_zeros(32, 16), gates.new_zeros(32)
        x[:, 0], weight[16:, 0], bias[:16] = gates, 1, torch.randn(16)  # the gate is x, and the value its bias
        for function, width in ((epifuse.linear, 32), (epifuse.linear_glu, 16)):
            with epifuse.route(loop):
                outcome = _against_eager(
                    function, x, weight, bias, activation=name, shown=gates[:, None].expand(-1, width)
                )
            yield f"{function.__name__} with {name}, {dtype}", outcome


def _shapes(loop: str | None) -> Proof:
    """On the route that calls take. With a loop, on that one, wherever it would be taken with no trial."""
    device = torch.cuda.current_device()
    code = routing.forced.code if routing.forced.code < routing.HOPPER else routing.AUTO
    for dtype, k in itertools.product(_halves(), SWEEP_DEPTHS):
        x, weight, bias = cancelling_operands(max(SWEEP_ROWS), k, max(SWEEP_WIDTHS), dtype)
        for m, n, biased in itertools.product(SWEEP_ROWS, SWEEP_WIDTHS, (False, True)):
            if loop is None or _native.library.epifuse_is_known_exact(device, m, k, n):
                operands = (x[:m], weight[:n], bias[:n] if biased else None)
                with epifuse.route(loop) if loop else routing.force(code):
                    outcome = _against_eager(epifuse.linear, *operands, activation="softsign", shown=None)
                yield f"{m} x {k} x {n}, {dtype}", outcome


class _Block(nn.Module):
    """Something of each kind that generated kernels hold."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer, self.rms, self.group = nn.LayerNorm(width), nn.RMSNorm(width, 1e-6), nn.GroupNorm(4, width)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x: Tensor, scale: Tensor) -> Tensor:
        modulated = self.layer(x) * (1 + scale) + scale
        even, odd = self.rms(x).unflatten(-1, (-1, 2)).unbind(-1)
        rotated = x * scale.cos() + torch.stack([-odd, even], -1).flatten(-2) * scale.sin()
        by_mean = (x.float() * x.float().pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype)
        grouped = F.silu(self.group(x.mT.contiguous())).mT
        return torch.cat([F.gelu(modulated), F.relu(rotated), by_mean.tanh(), grouped], -1)


def _generated() -> Proof:
    for dtype, width in itertools.product((torch.float32, *_halves()), (128, 2240)):
        original = _Block(width).to("cuda", dtype)
        block, inputs = copy.deepcopy(original), [torch.randn(2, rows, width).to("cuda", dtype) for rows in (333, 1)]
        report = epifuse.fuse(block)
        yield f"width {width}, {dtype}", Outcome(inexactness(block(*inputs), original(*inputs)), not report.skipped)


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
    if problem := _native.device_problem(torch.cuda.current_device()):
        print(f"Nothing was verified, because {problem}.")
        return 2
    tell_conditions()
    proofs: dict[str, Callable[[], Proof]] = {
        "activations": _activations,
        "timestep embeddings": _embeddings,
        "generated kernels": _generated,
        "matrix shapes": functools.partial(_shapes, None),
    }
    for loop in _native.loops_on(torch.cuda.current_device()):
        proofs[f"epilogues on {loop}"] = functools.partial(_epilogues, loop)
        proofs[f"matrix shapes on {loop}"] = functools.partial(_shapes, loop)
    with torch.no_grad():
        return int(not all([_passes(title, list(proof())) for title, proof in proofs.items()]))  # noqa: C419


def _passes(title: str, outcomes: list[tuple[str, Outcome]]) -> bool:
    failures = [f"{case}: {outcome.problem}" for case, outcome in outcomes if outcome.problem]
    unfused = [case for case, outcome in outcomes if not outcome.is_fused]
    if outcomes:
        print(f"{title}: {len(outcomes) - len(failures)} of {len(outcomes)} cases have eager's bits", flush=True)
    if unfused:
        print(f"  {len(unfused)} were left to PyTorch, such as {unfused[0]}")
    if failures:
        print(f"  first mismatch: {failures[0]}")
    return not failures
