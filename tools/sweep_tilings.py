"""Measures what src/kernels/gemm/plan.cpp is fitted to, on a Hopper GPU, and writes it as CSV.

python tools/sweep_tilings.py exactness > exactness.csv    where the Hopper kernel has cuBLAS's bits
python tools/sweep_tilings.py speed > speed.csv            the time of each tiling and route
"""

import argparse
import csv
import functools
import itertools
import random
import sys
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

import epifuse
from epifuse import _native
from epifuse._cli.bench.case import layer, randn
from epifuse._cli.bench.timing import graph_replay
from epifuse._ops import routing
from epifuse._ops.proofs import cancelling_operands
from epifuse._ops.routing import HALVES

Row = dict[str, object]
MOST_ROWS, MOST_COLUMNS = 65536, 32768


def _sample(most: int, step: int = 1) -> int:
    """Spread evenly over the orders of magnitude, and a round number half the time."""
    size = most ** random.random() if step == 1 else step * (most / step) ** random.random()
    unit = max(step, 2 ** (int(size).bit_length() - 2)) if random.random() < 0.5 else step
    return max(step, int(size) // unit * unit)


def exactness(count: int) -> Iterator[Row]:
    depths = [8, 16, 32, 64, 72, 128, 200, 256, 320, 384, 448, 512, 520, 640, 768, 896, 1024, 1152, 1280, 1536, 1792]
    depths += [2048, 2240, 2560, 3072, 3584, 4096, 5120, 6144, 8192, 11008, 14336, 28672]
    for dtype, k in itertools.product(HALVES, depths):
        x, weight, bias = cancelling_operands(MOST_ROWS, k, MOST_COLUMNS, dtype)
        shapes = [(_sample(MOST_ROWS), _sample(MOST_COLUMNS, 8), random.random() < 0.5) for _ in range(count)]
        shapes = [(m, n, biased) for m, n, biased in shapes if m * n * k < 4e11]
        same, chosen = [], []
        for m, n, biased in shapes:
            operands = (x[:m], weight[:n], bias[:n] if biased else None)
            with epifuse.route("hopper"):
                same.append((epifuse.linear(*operands) == F.linear(*operands)).all())
            epifuse.linear(*operands, activation="relu")
            chosen.append(_native.ask("last_obstacle") is None)
        for (m, n, biased), exact, hopper in zip(shapes, torch.stack(same).tolist(), chosen, strict=True):
            yield {
                "dtype": dtype,
                "m": m,
                "k": k,
                "n": n,
                "bias": int(biased),
                "exact": int(exact),
                "chosen": int(hopper),
            }


def _forcing(code: int, function: Callable[[], object]) -> object:
    with routing.force(code):
        return function()


def speed(count: int) -> Iterator[Row]:
    routes = {"auto": routing.AUTO, "portable": routing.PORTABLE}
    routes |= {f"tiling{index}": routing.tiling_code("hopper", index) for index in _native.tilings("hopper")}
    while count > 0:
        m, k, n = 4 * _sample(MOST_ROWS // 4), _sample(8192, 128), _sample(16384, 128)
        if m * n * k > 1.5e11:
            continue
        count -= 1
        kind, activation = random.choice([("gated", "silu"), ("gated", "atan"), ("plain", "gelu"), ("multi", "")])
        x, (weight, bias) = randn(m, k), layer(n if kind == "plain" else 2 * n, k)
        function: Callable[[], object] = functools.partial(
            epifuse.linear_glu if kind == "gated" else epifuse.linear, x, weight, bias, activation=activation
        )
        if kind == "multi":
            function = functools.partial(epifuse.multi_linear, x, weight.chunk(2), bias.chunk(2))
        candidates: dict[str, Callable[[], object]] = {
            name: functools.partial(_forcing, code, function) for name, code in routes.items()
        }
        candidates["floor"] = functools.partial(F.linear, x, weight, bias)
        times = graph_replay(candidates, rounds=3, span=300, rest=0)
        yield {
            "kind": kind,
            "activation": activation,
            "m": m,
            "k": k,
            "n": n,
            **{name: round(time, 2) for name, time in times.items()},
        }


def main() -> None:
    sweeps = {"exactness": exactness, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweep", choices=sweeps)
    parser.add_argument("--count", type=int, default=1000, help="shapes; for exactness, for each K and dtype")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random.seed(options.seed)
    writer = csv.writer(sys.stdout)
    for index, row in enumerate(sweeps[options.sweep](options.count)):
        writer.writerows([row.keys(), row.values()] if index == 0 else [row.values()])
        sys.stdout.flush()


if __name__ == "__main__":
    main()
