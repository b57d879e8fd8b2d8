"""Prints the GPU kernels of one step of a benchmark's model, after `fuse`, slowest first."""

import argparse
import functools
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import epifuse
from epifuse._cli.bench.case import Checkouts, Thunk
from epifuse._cli.bench.models import SUITES

STEPS = 3


def print_profile(step: Thunk, most: int = 40) -> None:
    step()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recorded:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    kernels = sorted(recorded.key_averages(), key=lambda kernel: -kernel.device_time_total)
    print(f"{sum(kernel.device_time_total for kernel in kernels) / STEPS:8.0f} us in all")
    for kernel in kernels[:most]:
        if kernel.device_time_total > 0:
            print(f"{kernel.device_time_total / STEPS:8.0f} us {kernel.count // STEPS:4} x {kernel.key[:150]}")


def main() -> None:
    models = {f"{suite}/{name}": make for suite, rows in SUITES.items() for name, make in rows.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("--inexact", action="store_true", help="fuse with exact=False")
    parser.add_argument("--diffsinger", type=Path)
    parser.add_argument("--zipvoice", type=Path)
    options = parser.parse_args()
    workload = models[options.model](Checkouts(options.diffsinger, options.zipvoice))
    if workload is None:
        parser.error("that model needs its checkout")
    report = epifuse.fuse(workload.model, exact=not options.inexact)
    print_profile(functools.partial(workload.call, workload.model))
    print(report)


if __name__ == "__main__":
    main()
