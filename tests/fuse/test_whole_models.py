"""Whole models from the real packages. On the CPU an interpreter runs the generated kernels."""

import copy

import diffusers
import pytest
import torch
import transformers
from torch import randn

import epifuse
from epifuse._fuse.graphs import Graphs
from epifuse._program import evaluating_on_the_cpu, nvrtc
from epifuse._program.prepare import products
from models import assert_near
from real_models import (
    activations_in,
    assert_every_block_is_generated,
    first,
    flux,
    placed,
    qwen3,
    sana,
    t5,
    unet,
    wan,
    whisper,
    zipvoice,
)
from support import assert_exact, downloaded, runs

pytestmark = pytest.mark.slow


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
    model, inputs, lists = placed(
        build, device, torch.bfloat16 if device == "cuda" and build is not zipvoice else torch.float32
    )
    report, share = compare(model.eval(), inputs, lists)
    assert share < 0.1
    if device == "cpu" and nvrtc.is_loaded():
        capture = report._sites[f"{lists.split()[0]}.1"].last.capture
        assert sum(program.compile(86) for program in capture.optimised.programs) >= 2


@torch.no_grad()
def test_a_shallow_model_is_fused_with_its_stem(device):
    model, inputs, _ = placed(lambda: whisper(layers=4), device, torch.float32)
    expected, report = first(model.eval()(*inputs)), epifuse.fuse(model)
    with evaluating_on_the_cpu():
        (assert_exact if device == "cuda" else assert_near)(first(model(*inputs)), expected)
    assert [each.name for each in report.fused] == [""]


@pytest.mark.parametrize(
    ("name", "lists"),
    [
        ("distilbert/distilgpt2", "h"),
        ("sentence-transformers/all-MiniLM-L6-v2", "encoder.layer"),
        ("google/flan-t5-small", "block"),
    ],
)
def test_trained_weights(device, name, lists):
    model = downloaded(transformers.AutoModel, name)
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


@pytest.mark.parametrize("build", [sana, unet])
def test_a_new_size_costs_one_more_capture_and_then_none(device, build, monkeypatch):
    made, add = [], Graphs.add
    monkeypatch.setattr(Graphs, "add", lambda self, *arguments: made.append(self.name) or add(self, *arguments))
    if device == "cpu":  # which has no cuDNN
        monkeypatch.setattr(products, "adds_bias_after_rounding", lambda *_: True)
    model, (image, *others), lists = placed(build, device, torch.bfloat16)
    report = epifuse.fuse(model.eval())
    for turn, size in enumerate((4, 6, 8, 12)):
        made.clear()
        with torch.no_grad(), evaluating_on_the_cpu():
            model(randn(*image.shape[:2], size, size + 4).to(image), *others)
        assert turn < 2 or not made
        assert_every_block_is_generated(report, model, lists)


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
