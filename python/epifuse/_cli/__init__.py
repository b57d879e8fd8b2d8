"""The command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from epifuse._cli import bench, demo, info, verify


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="epifuse", description="Fused kernels for PyTorch that keep eager's bits.")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="show versions, what was built and the route that calls take").set_defaults(
        run=info.info
    )
    commands.add_parser("verify", help="prove eager's bits on this GPU and PyTorch").set_defaults(run=verify.verify)

    training = commands.add_parser("demo", help="train a LYNXNet2 denoiser, eager and fused")
    training.add_argument("--steps", type=_positive, help="training steps (default: 200 on a GPU, 20 on the CPU)")
    training.set_defaults(run=demo.demo)

    timing = commands.add_parser("bench", help="time epifuse beside eager, torch.compile and the floor")
    timing.add_argument(
        "--suite",
        dest="suites",
        action="append",
        default=[],
        choices=bench.SUITES,
        help="may be repeated (default: all)",
    )
    timing.add_argument("--match", default="", metavar="TEXT", help="only the rows whose name holds this")
    timing.add_argument(
        "--no-compile", dest="with_compile", action="store_false", help="skip the torch.compile baseline"
    )
    timing.add_argument("--json", dest="output", type=Path, metavar="FILE", help="also write the results here")
    timing.set_defaults(run=bench.bench)

    options = vars(parser.parse_args(arguments))
    return options.pop("run")(**options)
