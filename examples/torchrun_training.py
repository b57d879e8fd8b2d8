"""Trains a fused model under DDP: torchrun --standalone --nproc-per-node=2 examples/torchrun_training.py"""

import os

import torch
import torch.distributed as dist
from torch import nn

import epifuse


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo")
    net = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).to(device)
    epifuse.fuse(net)
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(20):
        x = torch.randn(128, 256, device=device)
        with torch.autocast(device.type, torch.bfloat16):
            loss = nn.functional.mse_loss(model(x), x.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"last loss {loss:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
