"""Whole models from other people's packages, at their real widths, with fewer layers and random weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from epifuse._cli import checkouts
from epifuse._cli.bench.case import Checkouts, Thunk, randn
from epifuse._cli.lynxnet2 import denoising_batch

Step = Callable[[Any], tuple[Tensor, ...]]


@dataclasses.dataclass
class Workload:
    """`call` runs a step of the model, or of a twin. It returns the output, and in training a gradient.

    `peers` compile a twin, and `others` make more candidates. `call_anew` is a step on a length that this process has
    not seen.
    """

    model: nn.Module
    call: Step
    peers: dict[str, Callable[[Any], Any]] = dataclasses.field(default_factory=lambda: {"compile": torch.compile})
    others: dict[str, Callable[[], Thunk]] = dataclasses.field(default_factory=dict)
    call_anew: Step | None = None
    is_job: bool = False  # of many steps, so that it is timed fewer times


def build(make: Callable[..., Any], *arguments: Any, dtype: torch.dtype = torch.bfloat16, **options: Any) -> nn.Module:
    with torch.device("cuda"):
        model = make(*arguments, **options)
    for parameter in model.parameters():
        if parameter.min() == parameter.max():  # zeros would hide faults, and so would a norm's ones
            parameter.data.add_(torch.randn_like(parameter), alpha=0.02)
    return nn.Module.to(model, "cuda", dtype).eval()


def from_diffusers(name: str, **options: Any) -> nn.Module:
    import diffusers

    return build(getattr(diffusers, name), **options)


def from_transformers(name: str, **options: Any) -> nn.Module:
    import transformers

    kind, dtype = getattr(transformers, name), options.pop("dtype", torch.bfloat16)
    return build(kind, kind.config_class(**options), dtype=dtype)


def _first(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else _first(output[0])


def inference(model: nn.Module, *inputs: Any, **options: Any) -> Workload:
    return Workload(model, torch.no_grad()(lambda variant: (_first(variant(*inputs, **options)),)))


def training_step(
    model: nn.Module, forward: Callable[[Any], Tensor], autocast: torch.dtype | None, *inputs: Tensor
) -> Step:
    """Forward and backward. Its gradient is the first input's or parameter's, which has been through the most."""
    leaves = [each for each in (*inputs, *model.train().parameters()) if each.requires_grad]
    noise: dict[torch.Size, Tensor] = {}

    @torch.enable_grad()
    def step(variant: Any) -> tuple[Tensor, ...]:
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            output = forward(variant)
        if output.shape not in noise:
            noise[output.shape] = torch.randn_like(output) / 64
        grads = torch.autograd.grad(output, leaves, noise[output.shape], allow_unused=True)
        return output.detach(), next(each for each in grads if each is not None)

    return step


def _training(workload: Workload, autocast: torch.dtype | None = None) -> Workload:
    forward = workload.call.__wrapped__  # type: ignore[attr-defined]
    return Workload(workload.model, training_step(workload.model, lambda variant: forward(variant)[0], autocast))


def _times(batch: int) -> Tensor:
    return 1000 * torch.rand(batch, device="cuda")


def tokens(*shape: int) -> Tensor:
    return torch.randint(5, 30000, shape, device="cuda")


def flux(double: int = 2, single: int = 4) -> Workload:
    model = from_diffusers("FluxTransformer2DModel", num_layers=double, num_single_layers=single)
    places = torch.randint(64, (4096, 3), device="cuda").float(), torch.zeros(512, 3, device="cuda")
    return inference(model, randn(1, 4096, 64), randn(1, 512, 4096), randn(1, 768), _times(1) / 1000, *places)


def with_lora(model: nn.Module) -> None:
    import peft

    layers = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2", "proj_mlp"]
    settings = peft.LoraConfig(r=16, target_modules=layers, init_lora_weights=False)
    peft.inject_adapter_in_model(settings, model.requires_grad_(False))


def _flux_lora() -> Workload:
    workload = flux(1, 2)
    with_lora(workload.model)
    # cuDNN's attention crashes in this backward pass under plain PyTorch 2.11.
    without_cudnn = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
    return Workload(workload.model, without_cudnn(_training(workload).call))


def _wan() -> Workload:
    model = from_diffusers("WanTransformer3DModel", num_attention_heads=12, ffn_dim=8960, num_layers=5)
    return inference(model, randn(1, 16, 5, 60, 104), _times(1), randn(1, 512, 4096))


def _sana() -> Workload:
    return inference(
        from_diffusers("SanaTransformer2DModel", num_layers=6), randn(2, 32, 32, 32), randn(2, 300, 2304), _times(2)
    )


def _sdxl() -> Workload:
    model = from_diffusers(
        "UNet2DConditionModel",
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    added = {"text_embeds": randn(4, 1280), "time_ids": randn(4, 6)}
    return inference(model, randn(4, 4, 128, 128), _times(4), randn(4, 77, 2048), added_cond_kwargs=added)


_QWEN3 = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}


def _qwen3() -> Workload:
    return inference(from_transformers("Qwen3Model", num_hidden_layers=4, **_QWEN3), tokens(8, 1024), use_cache=False)


def generating(prompt: Tensor, count: int, **options: Any) -> Step:
    """It gives the logits of so many new tokens."""
    options |= {"min_new_tokens": count, "max_new_tokens": count, "output_logits": True}
    return lambda variant: (torch.cat(variant.generate(prompt, return_dict_in_generate=True, **options).logits),)


def _generation() -> Workload:
    model = from_transformers("Qwen3ForCausalLM", num_hidden_layers=28, **_QWEN3)
    return Workload(model, generating(tokens(1, 64), 16), peers={}, is_job=True)


def _whisper() -> Workload:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    sizes: Any = {"d_model": 1280, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120, "num_mel_bins": 128}
    return inference(build(WhisperEncoder, WhisperConfig(encoder_layers=4, **sizes)), randn(8, 128, 3000))


def _dit() -> Workload:
    model = from_diffusers("DiTTransformer2DModel", num_layers=3, dtype=torch.float32)
    for block in model.transformer_blocks:  # type: ignore[union-attr]
        block.norm1.emb.class_embedder.dropout_prob = 0
    inputs = randn(64, 4, 32, 32, dtype=torch.float32), _times(64), torch.randint(1000, (64,), device="cuda")
    return _training(inference(model, *inputs), torch.bfloat16)


def zipvoice_inputs(batch: int, frames: int = 1000) -> tuple[Tensor, ...]:
    padding = torch.arange(frames, device="cuda") >= frames - 10 * torch.arange(batch, device="cuda")[:, None]
    return randn(batch, frames, 300, dtype=torch.float32), _times(batch) / 1000, padding


def _zipvoice(found: Checkouts) -> Workload | None:
    if found.zipvoice is None:
        return None
    model = build(checkouts.zipvoice_decoder, found.zipvoice, dtype=torch.float32)
    return Workload(model, torch.autocast("cuda", torch.float16)(inference(model, *zipvoice_inputs(16)).call))


def _sampling(found: Checkouts) -> Workload:
    model = build(checkouts.lynxnet2, found.diffsinger, 1024, 128, dtype=torch.float32)
    (noise, _, condition), _ = denoising_batch(128, 1, 1000, "cuda", seed=0)
    times = torch.linspace(0, 1000, 21, device="cuda")[:-1, None]

    @torch.no_grad()
    @torch.autocast("cuda", torch.float16)
    def sample(variant: Any) -> tuple[Tensor]:
        return (functools.reduce(lambda x, t: x + variant(x, t, condition) / 20, times, noise),)

    return Workload(model, sample)


def stable_diffusion_vae(dtype: torch.dtype = torch.bfloat16) -> Any:
    blocks = {"up_block_types": ["UpDecoderBlock2D"] * 4, "down_block_types": ["DownEncoderBlock2D"] * 4}
    return from_diffusers(
        "AutoencoderKL", **blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2, dtype=dtype
    )


def _timm(name: str) -> Workload:
    import timm

    return inference(build(timm.create_model, name), randn(64, 3, 224, 224))


def _text(name: str, *shape: int, **options: Any) -> Workload:
    return inference(from_transformers(name, **options), tokens(*shape))


Make = Callable[[Checkouts], Workload | None]

MODELS: dict[str, Make] = {
    "FLUX.1": lambda _: flux(),
    "Wan 1.3B": lambda _: _wan(),
    "Sana 1.6B": lambda _: _sana(),
    "SDXL UNet": lambda _: _sdxl(),
    "Qwen3 1.7B": lambda _: _qwen3(),
    "Whisper large encoder": lambda _: _whisper(),
    "ZipVoice decoder": _zipvoice,
    "host: Qwen3 1.7B generate": lambda _: _generation(),
    "host: LYNXNet2 sampling": _sampling,
    "training: DiT-XL": lambda _: _dit(),
    "training: Qwen3 1.7B": lambda _: _training(_qwen3()),
    "training: FLUX.1 LoRA": lambda _: _flux_lora(),
}

# Nothing in the library was written for these.
MORE_MODELS: dict[str, Make] = {
    "SD3 medium": lambda _: inference(
        from_diffusers("SD3Transformer2DModel", num_layers=4, num_attention_heads=24, caption_projection_dim=1536),
        *(randn(2, 16, 128, 128), randn(2, 333, 4096), randn(2, 2048), _times(2)),
    ),
    "Qwen-Image": lambda _: inference(
        from_diffusers("QwenImageTransformer2DModel", num_layers=3),
        *(randn(1, 4096, 64), randn(1, 256, 3584)),
        timestep=_times(1) / 1000,
        img_shapes=[[(1, 64, 64)]],
    ),
    "CogVideoX 2B": lambda _: inference(
        from_diffusers("CogVideoXTransformer3DModel", num_layers=3, sample_frames=17),
        *(randn(1, 5, 16, 60, 90), randn(1, 226, 4096), _times(1)),
    ),
    "SD VAE decoder": lambda _: inference(stable_diffusion_vae().decoder, randn(2, 4, 64, 64)),
    "BERT base": lambda _: _text("BertModel", 32, 512),
    "GPT-2": lambda _: _text("GPT2Model", 16, 1024),
    "Gemma 3": lambda _: _text("Gemma3TextModel", 8, 1024, num_hidden_layers=4),
    "ViT-B/16": lambda _: _timm("vit_base_patch16_224"),
    "ConvNeXt tiny": lambda _: _timm("convnext_tiny"),
    "wav2vec 2.0 base": lambda _: inference(from_transformers("Wav2Vec2Model"), randn(16, 160000)),
}
