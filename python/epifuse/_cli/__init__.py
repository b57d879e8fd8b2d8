"""The command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from epifuse._cli import bench, comfyui, demo, info, verify


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return Path(text).resolve()


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="epifuse", description="Speeds up PyTorch models, and keeps eager's bits.")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="show versions, what was built and the route that calls take").set_defaults(
        run=info.info
    )
    commands.add_parser("verify", help="prove eager's bits on this GPU and PyTorch").set_defaults(run=verify.verify)

    training = commands.add_parser("demo", help="train a LYNXNet2 denoiser, eager and fused")
    training.add_argument("--steps", type=_positive, help="training steps (default: 200 on a GPU, 20 on the CPU)")
    training.set_defaults(run=demo.demo)

    nodes = commands.add_parser("comfyui", help="install the nodes for ComfyUI")
    nodes.add_argument("folder", type=_folder, metavar="DIR", help="ComfyUI's folder, which holds custom_nodes")
    nodes.set_defaults(run=comfyui.install)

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
    timing.add_argument(
        "--diffsinger", type=_folder, metavar="DIR", help="a checkout, whose LYNXNet2 the rows then use"
    )
    timing.add_argument("--zipvoice", type=_folder, metavar="DIR", help="a checkout, which adds its decoder's row")
    timing.add_argument("--comfyui", type=_folder, metavar="DIR", help="a checkout, for the suite of that name")
    timing.set_defaults(run=bench.bench)

    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(command_line().parse_args(arguments))
    return options.pop("run")(**options)
