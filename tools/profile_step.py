"""Prints the GPU kernels of one LYNXNet2 training step after `fuse(model, exact=False)`, slowest first."""

import argparse

import torch
from torch.profiler import ProfilerActivity, profile

from epifuse._cli.bench.training import SIZES, fused, lynxnet2_step

STEPS = 3


def main() -> None:
    sizes = {size[0]: size for size in SIZES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("channels", type=int, nargs="?", default=1024, choices=sizes)
    channels = parser.parse_args().channels
    model, step_of = lynxnet2_step(*sizes[channels], "atanglu")
    step = step_of(fused(model, exact=False))
    step()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recorded:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    kernels = sorted(recorded.key_averages(), key=lambda kernel: -kernel.device_time_total)
    print(f"C = {channels}: {sum(kernel.device_time_total for kernel in kernels) / STEPS:.0f} us")
    for kernel in kernels:
        if kernel.device_time_total > 0:
            print(f"{kernel.device_time_total / STEPS:8.0f} us {kernel.count // STEPS:4} x {kernel.key[:150]}")


if __name__ == "__main__":
    main()
