"""`fuse` on a whole diffusers pipeline: its text encoders, transformer and VAE. On a GPU the image keeps every bit.

The pipeline here is a small FLUX with random weights, so that nothing is downloaded. Name a real one to use that:

    python examples/pipeline.py black-forest-labs/FLUX.1-schnell
"""

import sys
from typing import Any

import diffusers
import torch
import transformers

import epifuse


def small_pipeline(device: str) -> Any:
    torch.manual_seed(0)
    tokenizer = transformers.ByT5Tokenizer(model_max_length=32)
    clip: Any = transformers.CLIPTextConfig(
        hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2, vocab_size=384
    )
    t5: Any = transformers.T5Config(d_model=64, d_ff=128, num_layers=2, num_heads=2, vocab_size=384)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=64,
        pooled_projection_dim=64,
        axes_dims_rope=(8, 12, 12),
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), norm_num_groups=8, shift_factor=0.1)
    parts: list[Any] = [transformers.CLIPTextModel(clip), transformers.T5EncoderModel(t5), transformer, vae]
    clip, t5, transformer, vae = (part.eval() for part in parts)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline: Any = diffusers.FluxPipeline(scheduler, vae, clip, tokenizer, t5, tokenizer, transformer)
    return pipeline.to(device, torch.bfloat16 if device == "cuda" else torch.float32)


def draw(pipeline: Any) -> torch.Tensor:
    size = 16 * pipeline.vae_scale_factor**2
    options = {"num_inference_steps": 4, "max_sequence_length": 32, "height": size, "width": size}
    return pipeline("a lighthouse at dusk", generator=torch.manual_seed(0), output_type="pt", **options).images


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if len(sys.argv) > 1:
        pipeline = diffusers.FluxPipeline.from_pretrained(sys.argv[1], torch_dtype=torch.bfloat16).to(device)
    else:
        pipeline = small_pipeline(device)
    before = draw(pipeline)
    report = epifuse.fuse(pipeline)
    after = draw(pipeline)
    print(report)
    print(f"\nThe largest change of a pixel is {(after - before).abs().max().item():g}.")


if __name__ == "__main__":
    main()
