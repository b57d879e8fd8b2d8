"""`epifuse demo`: trains one LYNXNet2 denoiser three ways, on batches whose length changes at every step."""

import contextlib
import copy
import dataclasses
import importlib.util
import statistics
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import epifuse
from epifuse import _native
from epifuse._cli.bench import describe, measure
from epifuse._cli.bench.elementwise import cpu
from epifuse._cli.lynxnet2 import LYNXNet2, denoising_batch
from epifuse._compare import inexactness
from epifuse._ops.routing import route_taken


@dataclasses.dataclass(frozen=True)
class Size:
    device: str
    channels: int
    bins: int
    batch: int
    frames: int
    steps: int
    lengths: int = 12  # which come round again, since cuDNN can take ten steps' time to plan for a new one


ACOUSTIC = Size("cuda", channels=1024, bins=128, batch=48, frames=1041, steps=200)
SMALL = Size("cpu", channels=128, bins=32, batch=4, frames=200, steps=20)


@dataclasses.dataclass
class Run:
    first_output: Tensor
    losses: list[float]
    seconds: list[float]
    peak_bytes: int
    route: str


def train(model: nn.Module, size: Size, title: str) -> Run:
    """On a GPU, with float16 autocast and loss scaling."""
    on_gpu = size.device == "cuda"
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4 if on_gpu else 2e-3, fused=True)
    scaler = torch.amp.GradScaler(size.device, enabled=on_gpu)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    outputs, losses, seconds = [], [], []
    with _native.launches() as ran:
        for step in tqdm(range(size.steps), desc=f"{title:<12}", unit="step"):
            frames = size.frames - 37 * (step % size.lengths) % (size.frames // 5 + 1)
            inputs, noise = denoising_batch(size.bins, size.batch, frames, size.device, seed=step)
            start = time.perf_counter()
            with torch.autocast(size.device, torch.float16, enabled=on_gpu):
                output = model(*inputs)
                loss = F.mse_loss(output, noise)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.item())
            seconds.append(time.perf_counter() - start)
            if step == 0:
                outputs.append(output.detach().cpu())
    return Run(outputs[0], losses, seconds, torch.cuda.max_memory_allocated() if on_gpu else 0, route_taken(ran))


def compare(size: Size) -> dict[str, Run]:
    torch.manual_seed(0)
    original = LYNXNet2(size.channels, size.bins)
    runs = {}
    # The first run finds nothing that the others have cached.
    for title, exact in (("exact=False", False), ("eager", None), ("exact", True)):
        model = copy.deepcopy(original).to(size.device)
        if exact is not None:
            epifuse.fuse(model, exact=exact)
        # On the CPU these blocks gain nothing, and so would run their own forwards.
        with epifuse.route("portable") if size.device == "cpu" else contextlib.nullcontext():
            runs[title] = train(model, size, title)
    return runs


def _column(run: Run, eager: Run, size: Size) -> dict[str, str]:
    difference = (run.first_output.float() - eager.first_output.float()).abs().max().item()
    same = inexactness(run.first_output, eager.first_output) is None
    return {
        "step time": f"{1e3 * statistics.median(run.seconds[size.lengths :] or run.seconds):.1f} ms",
        "slowest later step": f"{1e3 * max(run.seconds[2:] or run.seconds):.1f} ms",
        "peak memory": f"{run.peak_bytes / 1e9:.2f} GB" if run.peak_bytes else "GPU only",
        "first loss": f"{run.losses[0]:.4f}",
        "last loss": f"{run.losses[-1]:.4f}",
        "largest loss gap": f"{max(abs(a - b) for a, b in zip(run.losses, eager.losses, strict=True)):.1e}",
        "route": run.route,
        "first forward": "same bits" if same else f"within {difference:.0e}",
    }


def show_a_real_model(device: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        print("\nWith transformers installed, the demo ends with the report of one of its models.")
        return
    import transformers

    sizes: Any = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    model: Any = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, num_hidden_layers=2, vocab_size=1000))
    model, tokens = model.to(device, torch.float16 if device == "cuda" else None).eval(), torch.randint(1000, (2, 256))
    with torch.no_grad():
        expected = model(tokens.to(device)).logits
        report = epifuse.fuse(model)
        logits = model(tokens.to(device)).logits
    outcome = (
        "has eager's bits"
        if inexactness(logits, expected) is None
        else f"is within {(logits - expected).abs().max():.0e} of eager's"
    )
    print(f"\nTwo layers of transformers' Qwen3 0.6B, with random weights, after `fuse`. Its output {outcome}.\n")
    print(report)


def demo(steps: int | None) -> int:
    size = SMALL
    if torch.cuda.is_available():
        # The shipped batch needs some 12 GB in eager.
        fitting = int(torch.cuda.mem_get_info()[0] / 0.3e9)
        size = dataclasses.replace(ACOUSTIC, batch=max(1, min(ACOUSTIC.batch, fitting)))
    size = dataclasses.replace(size, steps=steps or size.steps)
    where = torch.cuda.get_device_name() if size.device == "cuda" else "the CPU"
    print(f"LYNXNet2 with {size.channels} channels, {size.batch} x up to {size.frames} frames, on {where}", flush=True)

    runs = compare(size)
    columns = {title: _column(runs[title], runs["eager"], size) for title in ("eager", "exact", "exact=False")}
    print(f"\n{'':<20}" + "".join(f"{title:>16}" for title in columns))
    for fact in columns["eager"]:
        print(f"{fact:<20}" + "".join(f"{column[fact]:>16}" for column in columns.values()))
    if size.device == "cuda":
        print("\nThe eager run waits for cuDNN to plan each new length, and the exact run reuses those plans.")
    else:
        print(
            "\nThere is no GPU here, so this shows correctness, not GPU speed. Eager's bits are promised on CUDA only."
        )
        print("Two of the CPU kernels, on 16 million elements:")
        for case in cpu(only=("Swoosh", "bias + GLU, planar")):
            print(describe(measure(case)), flush=True)
    show_a_real_model(size.device)
    return 0
