"""Each kind of transformers' caches, and what else its models do that a trace cannot."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, DynamicCache

import epifuse
from epifuse._program import evaluating_on_the_cpu
from hazards import assert_as_eager, mlp
from models import assert_same
from real_models import assert_every_block_is_generated
from support import downloaded

LAYERS = 8
_DECODER = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
_DECODER |= {"num_hidden_layers": LAYERS}
_PAIR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": LAYERS, "decoder_ffn_dim": 48, "encoder_ffn_dim": 48}
# The kind of model, its sizes, its list of blocks, and the cache that `generate` is asked for.
MODELS = {
    "encoder-decoder": ("bart", _PAIR, "model.decoder.layers", None),
    "encoder-decoder, with a bias that is handed on": (
        "t5",
        {"d_model": 32, "d_ff": 48, "num_layers": LAYERS, "num_heads": 2, "d_kv": 16},
        "decoder.block",
        None,
    ),
    "encoder-decoder, static": ("bart", _PAIR, "model.decoder.layers", "static"),
    "static": ("llama", _DECODER, "model.layers", "static"),
    "sliding": ("mistral", _DECODER | {"sliding_window": 6}, "model.layers", None),
    "a state": ("mamba", {"hidden_size": 32, "state_size": 4, "num_hidden_layers": LAYERS}, "backbone.layers", None),
    "with the first layer's length": (
        "mpt",
        {"d_model": 32, "n_heads": 2, "n_layers": LAYERS, "use_cache": True},
        "transformer.blocks",
        None,
    ),
    "hybrid": ("lfm2", _DECODER | {"full_attn_idxs": [2, 5]}, "model.layers", None),
}


def built(kind, sizes, device):
    config = AutoConfig.for_model(kind, vocab_size=50, decoder_start_token_id=1, pad_token_id=0, **sizes)
    maker = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return maker.from_config(config).to(device).eval()


def logits_of(model, *inputs, **options):
    settings = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True, "do_sample": False}
    return torch.stack(model.generate(*inputs, min_new_tokens=5, max_new_tokens=5, **settings, **options).logits)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_all_layers_share_their_graphs(device, name):
    kind, sizes, blocks, cache = MODELS[name]
    model, tokens = built(kind, sizes, device), torch.randint(3, 50, (2, 4), device=device)
    expected = logits_of(model, tokens, cache_implementation=cache)
    report = epifuse.fuse(model)
    with evaluating_on_the_cpu():
        for _ in range(2):
            assert_same([logits_of(model, tokens, cache_implementation=cache)], [expected])
    assert_every_block_is_generated(report, model, blocks)
    assert f"{blocks}.{LAYERS - 1}" not in dict(report.capturing.again), report
    assert not [each for each in report.skipped if each.name.startswith(blocks)], report


@pytest.mark.slow
def test_a_pretrained_encoder_decoder_with_beams(device):
    original = downloaded(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny").to(device).eval()
    features = torch.randn(1, 80, 3000, device=device) / 3
    model = copy.deepcopy(original)  # whose weights are aligned, unlike a mapped file's
    report = epifuse.fuse(model.model.decoder)
    options = {"num_beams": 2, "max_new_tokens": 5, "language": "en"}
    with evaluating_on_the_cpu():
        assert torch.equal(model.generate(features, **options), original.generate(features, **options))
    assert_every_block_is_generated(report, model.model.decoder, "layers")


@torch.no_grad()
def test_a_static_cache_is_still_marked_for_the_users_compile(device):
    model, marks = built("llama", _DECODER, device), []
    for fuses in False, True:
        report = fuses and epifuse.fuse(model)
        cache = transformers.StaticCache(model.config, 8)
        with evaluating_on_the_cpu():
            model(torch.ones(1, 4, dtype=torch.long, device=device), past_key_values=cache)
        marks.append([vars(each) for layer in cache.layers for each in (layer.keys, layer.values)])
    assert marks[0] == marks[1] != [{}] * 2 * LAYERS
    assert_every_block_is_generated(report, model, "model.layers")


INDICES = {
    "by default": lambda s, cache, given: cache.get_seq_length(),
    "written out": lambda s, cache, given: cache.layers[0].keys.shape[-2],
    "given": lambda s, cache, given: cache.get_seq_length(given),
    "all": lambda s, cache, given: sum(layer.keys.shape[-2] for layer in cache.layers),
}


@pytest.mark.parametrize("index", INDICES)
def test_an_index_that_is_one_blocks_own_by_chance_is_not_taken_for_anothers(device, index):
    measure = INDICES[index]

    @torch.no_grad()
    def story(t):
        first, cache = t.block(lambda s, x, *more: mlp(s, x) * measure(s, *more), layer_idx=0), DynamicCache()
        second = copy.deepcopy(first)
        second.layer_idx = 1
        for place in 0, 1:
            cache.update(*[t.data(1, 1, 2 + place, 4)] * 2, place)
        return [block(t.data(), cache, 0) for block in (first, t.fuse(second))]

    reasons = {"all": "the whole cache", "by default": None}
    assert_as_eager(story, device, because=reasons.get(index, "another layer's cache"))


@torch.no_grad()
def test_the_hooks_that_transformers_leaves_behind_are_no_obstacle_while_idle(device):
    model, tokens = built("llama", _DECODER, device), torch.randint(50, (2, 5), device=device)
    model.set_attn_implementation("eager")
    expected = model(tokens, output_hidden_states=True, output_attentions=True)
    report = epifuse.fuse(model)
    with evaluating_on_the_cpu():
        for options in {}, {"output_hidden_states": True}, {"output_attentions": True}, {}:
            actual = model(tokens, **options)
            for name in "hidden_states", "attentions":
                for pair in zip(actual[name], expected[name], strict=True) if f"output_{name}" in options else ():
                    assert_same(pair[:1], pair[1:])
            assert_same([actual.logits], [expected.logits])
            if "output_attentions" not in options:
                assert_every_block_is_generated(report, model, "model.layers")
    assert f"model.layers.{LAYERS - 1}" not in dict(report.capturing.again)


def test_a_warning_that_is_given_once_is_given_once(device, caplog):
    logger = logging.getLogger("a model")

    def forward(s, x):
        logger.warning_once("slow")
        return mlp(s, x)

    def story(t):
        block, _ = t.block(forward), caplog.clear()
        for _ in range(2):
            transformers.utils.logging.warning_once.cache_clear()
            results = block(t.data()), block(t.data())
        return results, [each for each in caplog.messages if each]

    assert_as_eager(story, device)


def test_a_block_may_ask_whether_a_cuda_graph_is_being_captured(device, monkeypatch):
    def forward(s, x):
        return F.gelu(s.up(x)) * (2 if transformers.utils.import_utils.is_tracing(x) else 3)

    def story(t):
        block, results = t.block(forward), []
        for answer in (None,) if device == "cuda" else (None, False, True):
            with monkeypatch.context() as patched:
                if answer is not None:
                    patched.setattr(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", lambda answer=answer: answer)
                results.append(block(t.data()))
        return results

    (report,) = assert_as_eager(story, device)
    assert not report.skipped
