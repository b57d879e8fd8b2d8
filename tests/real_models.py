"""Small models from the real packages. Each function gives one, its inputs, and the names of its lists of blocks."""

import diffusers
import peft
import torch
import transformers
from torch import randn

from epifuse._cli import checkouts
from models import checkout


def qwen3():
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(**sizes, head_dim=32, num_hidden_layers=3, vocab_size=50)
    return transformers.Qwen3ForCausalLM(config), (torch.randint(50, (2, 19)),), "model.layers"


def flux():
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (8, 12, 12)}
    model = diffusers.FluxTransformer2DModel(
        num_layers=2, num_single_layers=2, joint_attention_dim=32, pooled_projection_dim=16, **sizes
    )
    inputs = randn(1, 24, 64), randn(1, 9, 32), randn(1, 16), torch.rand(1), torch.rand(24, 3), torch.zeros(9, 3)
    return model, inputs, "transformer_blocks single_transformer_blocks"


def wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "text_dim": 32, "ffn_dim": 64}
    inputs = randn(1, 16, 2, 8, 8), torch.rand(1), randn(1, 9, 32)
    return diffusers.WanTransformer3DModel(num_layers=2, **sizes), inputs, "blocks"


def sana():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "caption_channels": 16, "cross_attention_dim": 32}
    model = diffusers.SanaTransformer2DModel(
        num_layers=2, num_cross_attention_heads=2, cross_attention_head_dim=16, **sizes
    )
    return model, (randn(2, 32, 8, 8), randn(2, 9, 16), torch.rand(2)), "transformer_blocks"


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        layers_per_block=2,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        use_linear_projection=True,
        norm_num_groups=8,
    )
    return model, (randn(2, 4, 8, 8), torch.rand(2), randn(2, 9, 32)), "down_blocks.0.resnets up_blocks.1.resnets"


def whisper(layers=20):
    sizes = {"d_model": 64, "encoder_attention_heads": 2, "encoder_ffn_dim": 96, "max_source_positions": 20}
    # Its two convolutions' activations are outside the blocks, so it needs about as many layers as a real one.
    config = transformers.WhisperConfig(encoder_layers=layers, **sizes)
    return transformers.models.whisper.modeling_whisper.WhisperEncoder(config), (randn(2, 80, 40),), "layers"


def t5():
    config = transformers.T5Config(d_model=64, d_ff=96, num_layers=3, num_heads=2, feed_forward_proj="gated-gelu")
    return transformers.T5EncoderModel(config), (torch.randint(50, (2, 19)),), "encoder.block"


def zipvoice():
    model = checkouts.zipvoice_decoder(checkout("ZIPVOICE"), 64, (2, 2, 2, 2, 2))
    return (
        model,
        (randn(2, 40, 300), torch.rand(2), torch.arange(40) >= torch.tensor([[40], [30]])),
        "encoders.0.layers",
    )


def first(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "sample_size": 8, "num_embeds_ada_norm": 10}
    inputs = randn(3, 4, 8, 8), torch.rand(3), torch.randint(10, (3,))
    return diffusers.DiTTransformer2DModel(num_layers=7, **sizes), inputs, "transformer_blocks"


def add_lora(model, name="default"):
    layers = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2", "proj_mlp"]
    settings = peft.LoraConfig(r=4, lora_alpha=2, target_modules=layers, init_lora_weights=False)
    return peft.inject_adapter_in_model(settings, model.requires_grad_(False), name)


def flux_lora():
    model, inputs, lists = flux()
    return add_lora(model), inputs, lists


def placed(build, device, dtype):
    model, inputs, lists = build()
    inputs = [each.to(device, dtype if each.is_floating_point() else None) for each in inputs]
    return torch.nn.Module.to(model, device, dtype), inputs, lists


def assert_every_block_is_generated(report, model, lists):
    blocks = {f"{name}.{place}" for name in lists.split() for place in range(len(model.get_submodule(name)))}
    assert blocks <= {site.name for site in report.fused if "generated kernels" in site.replacement}, report
    assert not [site for site in report.skipped if "stays with PyTorch" in site.reason]


ACTIVATIONS = ("aten::gelu", "aten::silu", "aten::relu", "aten::tanh", "aten::clamp_min")


def activations_in(step):
    """How many values go through PyTorch's own activations."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as recorded:
        step()
    return sum(torch.Size(each.input_shapes[0]).numel() for each in recorded.events() if each.name in ACTIVATIONS)
