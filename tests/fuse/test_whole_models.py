"""Whole models from the real packages. On the CPU an interpreter runs the generated kernels."""

import copy

import diffusers
import pytest
import torch
import transformers
from torch import randn

import epifuse
from epifuse._cli import checkouts
from epifuse._fuse.graphs import Graphs
from epifuse._program import evaluating_on_the_cpu, nvrtc
from models import assert_near, checkout
from support import assert_exact, runs

pytestmark = pytest.mark.slow
ACTIVATIONS = ("aten::gelu", "aten::silu", "aten::relu", "aten::tanh", "aten::clamp_min")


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


def whisper():
    sizes = {"d_model": 64, "encoder_attention_heads": 2, "encoder_ffn_dim": 96, "max_source_positions": 20}
    config = transformers.WhisperConfig(encoder_layers=7, **sizes)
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


def activations_in(step):
    """How many values go through PyTorch's own activations."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as recorded:
        step()
    return sum(torch.Size(each.input_shapes[0]).numel() for each in recorded.events() if each.name in ACTIVATIONS)


def assert_every_block_is_generated(report, model, lists):
    blocks = {f"{name}.{place}" for name in lists.split() for place in range(len(model.get_submodule(name)))}
    assert blocks <= {site.name for site in report.fused if "generated kernels" in site.replacement}, report
    assert not [site for site in report.skipped if "stays with PyTorch" in site.reason]


def compare(model, inputs, lists):
    """Returns the report, and the share of activations that is left to PyTorch."""
    with torch.no_grad(), evaluating_on_the_cpu():
        expected, before = first(model(*inputs)), activations_in(lambda: model(*inputs))
        report = epifuse.fuse(model)
        for _ in range(2):  # the first call proves the kernels
            actual = first(model(*inputs))
            (assert_exact if actual.is_cuda else assert_near)(actual, expected)
        after = activations_in(lambda: model(*inputs))
    assert_every_block_is_generated(report, model, lists)
    return report, after / max(before, 1)


@pytest.mark.parametrize("build", [qwen3, flux, wan, sana, unet, whisper, t5, zipvoice])
def test_every_block_is_fused(device, build):
    model, inputs, lists = build()
    dtype = torch.bfloat16 if device == "cuda" and build is not zipvoice else torch.float32
    inputs = [each.to(device, dtype if each.is_floating_point() else None) for each in inputs]
    report, share = compare(torch.nn.Module.to(model, device, dtype).eval(), inputs, lists)
    # Whisper's two convolutions stand outside its blocks, and weigh much beside two layers.
    assert share < (0.6 if build is whisper else 0.1)
    if device == "cpu" and nvrtc.is_loaded():
        capture = report._sites[f"{lists.split()[0]}.1"].last.capture
        assert sum(program.compile(86) for program in capture.optimised.programs) >= 2


@pytest.mark.parametrize(
    ("name", "lists"),
    [
        ("distilbert/distilgpt2", "h"),
        ("sentence-transformers/all-MiniLM-L6-v2", "encoder.layer"),
        ("google/flan-t5-small", "block"),
    ],
)
def test_trained_weights(device, name, lists):
    try:
        model = transformers.AutoModel.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    model = model.encoder if model.config.is_encoder_decoder else model
    dtype, length = (torch.bfloat16, 200) if device == "cuda" else (torch.float32, 6)
    model = copy.deepcopy(model)  # weights mapped from a file need not be aligned
    compare(model.to(device, dtype), [torch.randint(100, 20000, (1, length), device=device)], lists)


def test_generating_shares_graphs_between_layers_and_steps(device, monkeypatch):
    made, add = [], Graphs.add
    monkeypatch.setattr(Graphs, "add", lambda self, *arguments: made.append(self.name) or add(self, *arguments))
    model, (tokens,), lists = qwen3()
    model, options = model.to(device).eval(), {"output_logits": True, "return_dict_in_generate": True}

    def logits():
        return torch.cat(model.generate(tokens[:1].to(device), min_new_tokens=6, max_new_tokens=6, **options).logits)

    expected, report = logits(), epifuse.fuse(model)
    with evaluating_on_the_cpu():
        (assert_exact if device == "cuda" else assert_near)(logits(), expected)
    assert_every_block_is_generated(report, model, lists)
    assert sum("DecoderLayer" in name for name in made) <= 3


def test_a_switch_of_diffusers_attention_is_obeyed(monkeypatch):
    from diffusers.models import attention_dispatch

    model, inputs, _ = flux()
    original, registry = copy.deepcopy(model), attention_dispatch._AttentionBackendRegistry
    monkeypatch.setitem(
        registry._backends, attention_dispatch.AttentionBackendName._NATIVE_MATH, lambda query, **_: query
    )
    epifuse.fuse(model)
    with torch.no_grad(), runs("elementwise"):
        usual = model(*inputs)[0]
        with diffusers.attention_backend("_native_math"):
            assert_near(model(*inputs)[0], original(*inputs)[0])
            assert not torch.allclose(model(*inputs)[0], usual, atol=1e-3)
