"""Decoding through a link gives eager's logits and leaves eager's cache, at every token."""

import copy

import pytest
import torch
import transformers

import epifuse
from epifuse._fuse import stack, trial
from epifuse._replay import memory
from models import assert_near
from recordings import linking_on, replays
from support import assert_exact, downloaded

pytestmark = pytest.mark.slow

LAYERS = 8
SIZES = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
OPTIONS = {**SIZES, "head_dim": 32, "num_hidden_layers": LAYERS, "vocab_size": 50, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def linking(device):
    with linking_on(device):
        yield


def assert_alike(actual, expected):
    for ours, eagers in zip(actual, expected, strict=True):
        (assert_exact if ours.is_cuda else assert_near)(ours, eagers)
        assert ours.stride() == eagers.stride()


def generate(model, prompt, mask, count=16, **options):
    options |= {"min_new_tokens": count, "max_new_tokens": count, "return_dict_in_generate": True, "pad_token_id": 0}
    output = model.generate(prompt, attention_mask=mask, do_sample=False, output_logits=True, **options)
    (cache,) = (each for each in output.values() if isinstance(each, transformers.Cache))
    return *output.logits, *(
        each for layer in cache.layers if layer.is_initialized for each in (layer.keys, layer.values)
    )


def check(*arguments, **options):
    assert_alike(generate(*arguments, **options), trial.as_eager(lambda: generate(*arguments, **options)))


def prompt_of(length, padding, device):
    mask = (torch.arange(length) >= torch.tensor([[0], [padding]])).long()
    return torch.randint(1, 50, (2, length), device=device), mask.to(device)


def linked(device, padding=0, kind="Qwen3", **options):
    model = getattr(transformers, f"{kind}ForCausalLM")(getattr(transformers, f"{kind}Config")(**OPTIONS, **options))
    model = model.to(device, torch.bfloat16 if device == "cuda" else None).eval()
    report = epifuse.fuse(model)
    check(model, *prompt_of(7, padding, device))
    assert f"{LAYERS + 2} blocks, linked" in str(report), report.plan("")
    return model, report


@pytest.mark.parametrize("padding", [0, 3])
def test_a_token_is_one_replay_for_each_layer(device, padding):
    model, report = linked(device, padding)
    prompt, mask = prompt_of(30, padding, device)
    check(model, prompt, mask)
    assert report.plan("").count("run_block") == 3
    cache = transformers.DynamicCache(config=model.config)
    name = "cache" if "cache" in model(prompt) else "past_key_values"
    model(prompt[:, :-1], attention_mask=mask[:, :-1], **{name: cache})
    for _ in range(14):
        twin = copy.deepcopy(cache)
        model(prompt[:, -1:], attention_mask=mask, **{name: twin})
    with replays((LAYERS + 2) * (device == "cuda"), report):  # with the rotary embedding's
        model(prompt[:, -1:], attention_mask=mask, **{name: cache})
    assert "linked" in str(report), report.plan("")


def test_a_window_that_fills_and_then_slides(device):
    model, _ = linked(device, kind="Mistral", sliding_window=40)
    check(model, *prompt_of(30, 0, device), count=24)


def test_beams_whose_cache_is_reordered(device):
    model, _ = linked(device)
    prompt, mask = prompt_of(9, 0, device)
    check(model, prompt[:1], mask[:1], num_beams=2)


CHANGES = {
    "a weight's place": lambda block: setattr(block.mlp.up_proj.weight, "data", -block.mlp.up_proj.weight),
    "a setting": lambda block: setattr(block.self_attn, "scaling", 1.0),
    "a hook": lambda block: block.mlp.register_forward_hook(lambda *given: -given[2]),
    "its place in the cache": lambda block: setattr(block.self_attn, "layer_idx", 4),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_layer_is_seen(device, change):
    model, _ = linked(device)
    CHANGES[change](model.model.layers[5])
    check(model, *prompt_of(7, 0, device), count=6)


def test_a_link_that_fails_late_leaves_the_cache_to_the_blocks(device, monkeypatch):
    model, report = linked(device)
    run = stack.Stack.run

    def run_out_of_memory(*arguments):
        run(*arguments)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(stack.Stack, "run", run_out_of_memory)
    check(model, *prompt_of(7, 0, device), count=6)
    assert "linked" not in str(report)


@pytest.mark.gpu
def test_a_cache_past_the_limit_is_never_held_twice(monkeypatch):
    with linking_on("cuda"):
        model, report = linked("cuda")
        monkeypatch.setattr(memory, "limit_on", lambda _: 2**20)
        check(model, *prompt_of(300, 0, "cuda"), count=4)
    assert "linked" not in str(report)


def test_a_pretrained_model(device):
    model = downloaded(transformers.AutoModelForCausalLM, "openai-community/gpt2").to(device).eval()
    report = epifuse.fuse(model)
    check(model, *prompt_of(7, 2, device), count=12)
    assert "linked" in str(report), report.plan("")


def transcriber(kind):
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": LAYERS, "vocab_size": 50, "pad_token_id": 0}
    sizes |= {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in (("attention_heads", 2), ("ffn_dim", 96))
    }
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    if kind == "Bart":
        return transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes, **tokens))
    config = transformers.WhisperConfig(**sizes, **tokens, max_source_positions=12, begin_suppress_tokens=None)
    return transformers.WhisperForConditionalGeneration(config)


@pytest.mark.parametrize("kind", ["Whisper", "Bart"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_decoder_that_attends_to_an_encoder(device, kind, beams):
    """In float16, Bart's encoder reads the host, and so runs its own forward."""
    model = transcriber(kind).to(device, torch.float16 if device == "cuda" else None).eval()
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "num_beams": beams, "return_dict_in_generate": True}

    def logits(source):
        return transformers.GenerationMixin.generate(model, source, output_logits=True, **options).logits

    report = epifuse.fuse(model)
    for _ in range(2):
        source = prompt_of(9, 0, device)[0] if kind == "Bart" else torch.randn(2, 80, 24).to(device, model.dtype)
        assert_alike(logits(source), trial.as_eager(lambda: logits(source)))  # noqa: B023
    links = {each.name for each in report.fused if each.replacement.endswith("linked")}
    assert links & {"", "model", "model.decoder"}, [report.plan(name) for name in ("", "model", "model.decoder")]
