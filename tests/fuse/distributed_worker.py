"""One of the two processes of test_distributed.py."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import epifuse
from epifuse._fuse import pace
from epifuse._program import evaluating_on_the_cpu
from models import GatedMLP, sequential
from support import eager, runs

pace.is_wanted = lambda: False  # as in conftest.py


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def step(model, x):
    model.zero_grad()
    y = model(x)
    y.square().sum().backward()
    return [y, *(whole(parameter.grad) for parameter in model.parameters())]


def compare(distribute, x, fuse_first, launches):
    torch.manual_seed(0)
    model = nn.Sequential(GatedMLP(), sequential())
    original = distribute(copy.deepcopy(model))
    if fuse_first:
        epifuse.fuse(model)
    model = distribute(model)
    if not fuse_first:
        epifuse.fuse(model)
    expected = step(original, x)
    with runs() as ran:
        torch.testing.assert_close(step(model, x), expected)
    assert ran["elementwise"] == launches, (distribute.__name__, fuse_first, ran)
    epifuse.unfuse(model)
    with runs(never=["elementwise"]):
        torch.testing.assert_close(step(model, x), expected, rtol=0, atol=0)


def compare_generated(distribute, x):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)) for _ in range(2)))
    expected = step(distribute(copy.deepcopy(model)), x)
    epifuse.fuse(model)
    with evaluating_on_the_cpu(), runs("generated", "generated_backward"):
        torch.testing.assert_close(step(distribute(model), x), expected, rtol=1e-4, atol=1e-4)


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    shared = torch.randn(6, 32, generator=torch.manual_seed(5))

    def shard_blocks(model):
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    def shard_one_child(model):
        fully_shard(model[0].down, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def split_weights(model):
        parallelize_module(
            model[0], mesh, {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
        )
        return model

    for fuse_first in (True, False):
        compare(nn.parallel.DistributedDataParallel, shared + rank, fuse_first, 2)
        compare(shard_blocks, shared + rank, fuse_first, 2)
        compare(shard_one_child, shared + rank, fuse_first, 2)
        compare(split_weights, shared, fuse_first, 0)  # and the second block here gets a subclass

    for distribute in (nn.parallel.DistributedDataParallel, shard_blocks):
        compare_generated(distribute, shared + rank)

    # Each process holds one half of this packed weight, so a kernel on the local part would be wrong.
    weight = torch.randn(16, 32, generator=torch.manual_seed(6))
    operands = distribute_tensor(shared, mesh, [Replicate()]), distribute_tensor(weight, mesh, [Shard(0)])
    with runs(never=["elementwise"]):
        y = epifuse.linear_glu(*operands, activation="silu").full_tensor()
    torch.testing.assert_close(y, eager(epifuse.linear_glu, shared, weight, activation="silu"))
    dist.destroy_process_group()
    print("passed")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
