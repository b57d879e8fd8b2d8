"""Other people's models, from the real packages."""

import copy

import diffusers
import pytest
import timm.layers
import torch
import torchvision
import transformers
from diffusers.models.attention import FeedForward
from diffusers.models.embeddings import TimestepEmbedding, Timesteps
from diffusers.models.transformers.sana_transformer import GLUMBConv
from diffusers.models.transformers.transformer_flux2 import Flux2FeedForward, Flux2SwiGLU
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.phi3.modeling_phi3 import Phi3MLP

import epifuse
from models import fuse_and_compare, replacements
from support import assert_exact, every_float, randn, runs

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
MODULES = {
    "FeedForward gelu": (lambda: FeedForward(64, activation_fn="gelu"), "mlp(gelu, plain)"),
    "FeedForward tanh": (lambda: FeedForward(64, activation_fn="gelu-approximate"), "mlp(gelu_tanh, plain)"),
    "FeedForward geglu": (lambda: FeedForward(64, activation_fn="geglu"), "mlp(gelu gate, plain)"),
    "FeedForward quick": (lambda: FeedForward(64, activation_fn="geglu-approximate"), "mlp(quick_gelu, plain)"),
    "FeedForward swiglu": (
        lambda: FeedForward(64, activation_fn="swiglu", final_dropout=True),
        "mlp(silu gate, plain)",
    ),
    "FeedForward silu": (lambda: FeedForward(64, activation_fn="linear-silu"), "mlp(silu, plain)"),
    "Flux2FeedForward": (lambda: Flux2FeedForward(64), "mlp(silu gate, plain)"),
    "TimestepEmbedding": (lambda: TimestepEmbedding(64, 96), "mlp(silu, plain)"),
    "LlamaMLP": (lambda: LlamaMLP(transformers.LlamaConfig(**SMALL)), "mlp(silu gate, plain)"),
    "Gemma's activation": (
        lambda: LlamaMLP(transformers.LlamaConfig(**SMALL, hidden_act="gelu_pytorch_tanh")),
        "mlp(gelu_tanh gate, plain)",
    ),
    "Phi3MLP": (lambda: Phi3MLP(transformers.Phi3Config(**SMALL)), "mlp(silu gate, plain)"),
    "timm Mlp": (lambda: timm.layers.Mlp(64, 96), "mlp(gelu, plain)"),
    "timm SwiGLU": (lambda: timm.layers.SwiGLU(64, 96), "mlp(silu gate, plain)"),
    "timm GluMlp": (lambda: timm.layers.GluMlp(64, 96), "mlp(sigmoid gate, plain)"),
}


@every_float
@pytest.mark.parametrize("name", MODULES)
def test_feed_forwards(device, dtype, name):
    build, expected = MODULES[name]
    report, _ = fuse_and_compare(build().to(device, dtype), randn(2, 150, 64, device=device, dtype=dtype))
    assert replacements(report) == [expected]


def test_gelu_new_needs_exact_false():
    model = LlamaMLP(transformers.LlamaConfig(**SMALL, hidden_act="gelu_new"))
    assert "exact=False" in {site.remedy for site in fuse_and_compare(model, torch.randn(3, 64))[0].skipped}
    assert replacements(fuse_and_compare(model, torch.randn(3, 64), exact=False)[0]) == ["mlp(gelu_tanh gate, plain)"]


def test_flux2_swiglu_on_a_column_slice(device):
    x = randn(2, 19, 3 * 64, device=device, dtype=torch.bfloat16)[..., 64:]
    assert fuse_and_compare(Flux2SwiGLU(), x)[0].fused[0].replacement == (
        "generated kernels" if x.is_cuda else "glu(silu gate)"
    )
    assert replacements(fuse_and_compare(Flux2SwiGLU(), x.requires_grad_())[0]) == ["glu(silu gate)"]


@every_float
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
def test_sana_convolutions(device, dtype, memory_format):
    x = randn(2, 32, 9, 8, device=device, dtype=dtype).contiguous(memory_format=memory_format)
    report, _ = fuse_and_compare(GLUMBConv(32, 32).to(device, dtype), x)
    assert replacements(report) == ["glu(convolution's bias + silu gate)", "activate(convolution's bias + silu)"]


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16], ids=str)
def test_timesteps(device, dtype):
    _, ran = fuse_and_compare(Timesteps(256, True, 0), torch.tensor([3, 999], device=device).to(dtype))
    assert ran["timestep_embedding"] == 1


def test_a_pipeline():
    unet = diffusers.UNet2DModel(
        8, block_out_channels=(32, 32), down_block_types=["DownBlock2D"] * 2, up_block_types=["UpBlock2D"] * 2
    )
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())

    def sample():
        return pipeline(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images

    expected = sample()
    report = epifuse.fuse(pipeline, example_inputs={"num_inference_steps": 1})
    assert {"unet.time_proj", "unet.time_embedding"} <= {site.name for site in report.fused if site.route}
    with runs("timestep_embedding", "elementwise"):
        torch.testing.assert_close(sample(), expected, rtol=0, atol=1e-3)
    epifuse.unfuse(pipeline)
    assert (sample() == expected).all()


def test_a_whole_llama(device):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_hidden_layers=2, vocab_size=50))
    tokens = torch.randint(50, (2, 40), device=device)
    report, _ = fuse_and_compare(model.to(device, torch.bfloat16), tokens, return_dict=False)
    assert [site.name for site in report.fused if "mlp(" in site.replacement] == ["model.layers.0", "model.layers.1"]


@pytest.mark.hopper
@pytest.mark.parametrize(("name", "sites"), [("vit_b_16", 12), ("convnext_tiny", 18)])
def test_torchvision_logits_have_the_same_bits(name, sites):
    with torch.device("cuda"):
        model = torchvision.models.get_model(name).bfloat16().eval()
    for key, parameter in model.named_parameters():
        if "head" in key or "layer_scale" in key or "bias" in key:  # these start at zero, or nearly
            parameter.data.normal_(0, 0.1)
    images, original = randn(32, 3, 224, 224, device="cuda", dtype=torch.bfloat16), copy.deepcopy(model)
    report = epifuse.fuse(model)
    with torch.no_grad(), runs(never=["elementwise"]) as ran:
        logits = model(images)
        assert_exact(logits, original(images))
    assert replacements(report).count("mlp(gelu, plain)") == sites <= ran["linear"]
    assert logits.std() > 0.1


@pytest.mark.gpu
def test_a_few_wide_rows_take_pytorchs_operators():
    model, x = FeedForward(1024).cuda().bfloat16(), randn(1, 9, 1024, device="cuda", dtype=torch.bfloat16)
    expected = model(x[:, :1])
    report = epifuse.fuse(model)
    with runs(never=["linear", "elementwise"]):
        assert_exact(model(x[:, :1]), expected)
    assert "the host is the limit" in report.skipped[0].reason
    with runs() as ran:
        model(x)
    assert ran
