"""Trains stages under the zero-bubble schedules, in a process of its own, which stays marked as a pipeline's."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble, ScheduleZBVZeroBubble
from torch.utils.checkpoint import checkpoint

from epifuse._program import evaluating_on_the_cpu
from models import ByFunctions, GatedMLP, assert_near, by_fuse, module_of, sequential
from support import runs


def block():
    def forward(self, x):
        h = self.norm(x) * 1.5
        return x + self.out((self.a(h) + self.b(h).tanh() * 2)[:, :32] * self.gain) + self.mlp(h)

    return module_of(forward, norm=nn.LayerNorm(32), mlp=GatedMLP(), gain=nn.Parameter(torch.randn(32)))


def checkpointed(model):
    return module_of(lambda self, x: checkpoint(self.a, x, use_reentrant=False), a=by_fuse(model), b=None, out=None)


def gradients(schedule, modules, x):
    stages = [PipelineStage(module, place, len(modules), x.device) for place, module in enumerate(modules)]
    schedule(stages, 4, loss_fn=F.mse_loss).step(x, target=x)
    return [parameter.grad for module in modules for parameter in module.parameters()]


def main(device, store):
    dist.init_process_group("gloo" if device == "cpu" else "nccl", init_method=f"file://{store}", rank=0, world_size=1)
    PipelineStage._get_init_p2p_neighbors_ops = lambda self: []  # a greeting, which one process cannot send itself
    x = torch.randn(64, 32, device=device)
    cases = [(by_fuse, block), (checkpointed, block), (by_fuse, sequential), (ByFunctions, sequential)]
    for schedule in ScheduleInterleavedZeroBubble, ScheduleZBVZeroBubble:
        for way, build in cases:
            modules = [build().to(device) for _ in range(2)]
            expected = gradients(schedule, copy.deepcopy(modules), x)
            with evaluating_on_the_cpu(), runs("elementwise", "elementwise_backward"):
                actual = gradients(schedule, [*map(way, modules)], x)
            for ours, theirs in zip(actual, expected, strict=True):
                assert_near(ours, theirs)
    dist.destroy_process_group()
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
