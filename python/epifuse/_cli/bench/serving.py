"""Small steps and whole jobs, which wait on the host. The peer is `torch.compile` with CUDA graphs."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from epifuse._cli import checkouts
from epifuse._cli.bench.case import Checkouts, fused, randn
from epifuse._cli.bench.workloads import (
    Make,
    Step,
    Workload,
    build,
    from_diffusers,
    from_transformers,
    generating,
    inference,
    stable_diffusion_vae,
    tokens,
    zipvoice_inputs,
)
from epifuse._cli.lynxnet2 import denoising_batch

_PEER = "reduce-overhead"
GRAPHED = {_PEER: lambda twin: torch.compile(twin, mode=_PEER)}
_T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
QWEN3_SMALL: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_hidden_layers": 28,
}


def _step(model: nn.Module, *inputs: Tensor, autocast: torch.dtype | None = None) -> Workload:
    call = torch.autocast("cuda", autocast, enabled=autocast is not None)(inference(model, *inputs).call)
    others = {"replay=False": lambda: functools.partial(call, fused(model, replay=False))}
    return Workload(model, call, GRAPHED, dict(others))


def _lynxnet2(found: Checkouts) -> Workload:
    model = build(checkouts.lynxnet2, found.diffsinger, 1024, 128, dtype=torch.float32)
    return _step(model, *denoising_batch(128, 1, 1000, "cuda", seed=0)[0], autocast=torch.float16)


def _zipvoice(found: Checkouts) -> Workload | None:
    if found.zipvoice is None:
        return None
    model = build(checkouts.zipvoice_decoder, found.zipvoice, layers=(2,) * 5, dtype=torch.float32)
    return _step(model, *zipvoice_inputs(2, 600), autocast=torch.float16)


def _resnet(_: Checkouts) -> Workload:
    import timm

    return _step(build(timm.create_model, "resnet50"), randn(32, 3, 224, 224))


def _unet(_: Checkouts) -> Workload:
    model = from_diffusers("UNet2DConditionModel", cross_attention_dim=768, layers_per_block=1)
    return _step(model, randn(2, 4, 64, 64), torch.tensor([500, 500], device="cuda"), randn(2, 77, 768))


def _graphed(name: str, *shape: int, **sizes: Any) -> Workload:
    return dataclasses.replace(
        inference(from_transformers(name, use_cache=False, **sizes), tokens(*shape)), peers=GRAPHED
    )


def _with_static_cache(model: Any) -> Any:
    """transformers then compiles each token's step, in that mode."""
    model.generation_config.cache_implementation = "static"
    return model


def _generation(batch: int, count: int, has_peer: bool = False) -> Workload:
    model, prompt = from_transformers("Qwen3ForCausalLM", **QWEN3_SMALL), tokens(batch, 100)
    mask = (torch.arange(100, device="cuda") >= 5 * torch.arange(batch, device="cuda")[:, None]).long()
    generate = generating(prompt, count, attention_mask=mask)
    return Workload(model, generate, peers={_PEER: _with_static_cache} if has_peer else {}, is_job=True)


def _tokens_alone(features: Tensor, count: int) -> Step:
    """Asked for logits, Whisper also copies its whole cache to the CPU. Here we note its scores as they pass."""
    from transformers import LogitsProcessorList

    def generate(variant: Any) -> tuple[Tensor]:
        seen: list[Tensor] = []

        def note(_: Tensor, scores: Tensor) -> Tensor:
            seen.append(scores)
            return scores

        options = {"min_new_tokens": count, "max_new_tokens": count}
        variant.generate(features, logits_processor=LogitsProcessorList([note]), **options)
        return (torch.cat(seen).nan_to_num(math.nan),)

    return generate


def _transcribing(with_cudnn: bool, job: Callable[[Tensor, int], Step] = generating) -> Workload:
    """With cuDNN's attention eager does not repeat itself here, so only the other rows can check our bits."""
    torch.backends.cuda.enable_cudnn_sdp(with_cudnn)  # each row has its own process
    sizes: dict[str, Any] = {"d_model": 1280, "num_mel_bins": 128}
    for part in "encoder", "decoder":
        sizes |= {f"{part}_layers": 32, f"{part}_attention_heads": 20, f"{part}_ffn_dim": 5120}
    model = from_transformers("WhisperForConditionalGeneration", dtype=torch.float16, **sizes)
    return Workload(model, job(randn(1, 128, 3000, dtype=torch.float16), 32), peers={}, is_job=True)


def _stable_diffusion(_: Checkouts) -> Workload:
    import diffusers

    unet = from_diffusers("UNet2DConditionModel", cross_attention_dim=768, sample_size=64, dtype=torch.float16)
    model = nn.ModuleDict({"unet": unet, "vae": stable_diffusion_vae(torch.float16)})
    scheduler = diffusers.DDIMScheduler(beta_end=0.012, clip_sample=False, steps_offset=1)
    prompts = randn(2, 77, 768, dtype=torch.float16)

    def draw(variant: Any) -> tuple[Tensor]:
        parts = {"text_encoder": None, "tokenizer": None, "safety_checker": None, "feature_extractor": None}
        pipeline: Any = diffusers.StableDiffusionPipeline(
            **variant, **parts, scheduler=scheduler, requires_safety_checker=False
        )
        pipeline.set_progress_bar_config(disable=True)
        embeddings = {"prompt_embeds": prompts[:1], "negative_prompt_embeds": prompts[1:]}
        return (pipeline(**embeddings, num_inference_steps=20, output_type="pt").images,)

    return Workload(model, draw, peers={}, is_job=True)


def _at_any_length(model: nn.Module, job: Any, usual: int, lengths: range) -> Workload:
    job, fresh = torch.no_grad()(job), itertools.cycle(lengths)
    return Workload(
        model,
        lambda variant: job(variant, usual),
        peers={},
        call_anew=lambda variant: job(variant, next(fresh)),
        is_job=True,
    )


def _singing(found: Checkouts) -> Workload | None:
    if found.diffsinger is None:
        return None
    phonemes = torch.randint(1, 64, (1, 60), device="cuda")

    def sing(variant: Any, frames: int) -> tuple[Tensor]:
        places = torch.arange(frames, device="cuda")[None]
        return (variant(phonemes, 1 + places * 60 // frames, 200 + 50 * places.sin(), infer=True).diff_out,)

    model = build(checkouts.acoustic_model, found.diffsinger, 64, dtype=torch.float32)
    return _at_any_length(model, sing, 800, range(801, 1300))


def _speaking(found: Checkouts) -> Workload | None:
    if found.zipvoice is None:
        return None
    prompt, words = randn(1, 200, 100, dtype=torch.float32), [[1 + place % 25 for place in range(40)]]

    def speak(variant: Any, frames: int) -> tuple[Tensor]:
        before, after = torch.tensor([[200], [frames - 200]], device="cuda")
        return variant.sample(words, words, prompt, before, after, duration="real", num_step=16, guidance_scale=1.0)[:1]

    return _at_any_length(build(checkouts.zipvoice, found.zipvoice, dtype=torch.float32), speak, 600, range(601, 900))


SERVING: dict[str, Make] = {
    "BERT base": lambda _: _step(from_transformers("BertModel"), tokens(1, 128)),
    "LYNXNet2": _lynxnet2,
    "ZipVoice decoder": _zipvoice,
    "ResNet-50": _resnet,
    "Stable Diffusion 1.5 UNet": _unet,
    "T5-XXL encoder": lambda _: _graphed("T5EncoderModel", 8, 512, num_layers=4, **_T5_XXL),
    "Qwen3-MoE": lambda _: _graphed("Qwen3MoeModel", 4, 1024, num_hidden_layers=2, num_experts=64),
    "Qwen3 0.6B generate, 12 tokens": lambda _: _generation(1, 12, has_peer=True),
    "Qwen3 0.6B generate, 64 tokens": lambda _: _generation(1, 64),
    "Qwen3 0.6B generate, 8 x 64 tokens": lambda _: _generation(8, 64),
    "Whisper large-v3 generate": lambda _: _transcribing(with_cudnn=True),
    "Whisper generate, no cuDNN attention": lambda _: _transcribing(with_cudnn=False),
    "Whisper generate, tokens alone": lambda _: _transcribing(with_cudnn=False, job=_tokens_alone),
    "Stable Diffusion 1.5": _stable_diffusion,
    "DiffSinger acoustic model": _singing,
    "ZipVoice sample": _speaking,
}
