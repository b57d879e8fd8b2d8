"""A replay gives what the block's own forward gives, whatever has changed since it was recorded."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import epifuse
import real_models
from epifuse import _native
from epifuse._fuse import trial
from epifuse._replay import recorder
from models import module_of
from recordings import Block, assert_as_own_forward, assert_replayed, on_a_waiting_gpu, replays, warm, with_no_links
from support import assert_exact, every_float, misaligned, randn, runs

pytestmark = pytest.mark.gpu


def fused_block(dtype=torch.bfloat16, **options):
    block, x = Block().to("cuda", dtype), randn(2, 50, 128, device="cuda", dtype=dtype)
    return block, x, epifuse.fuse(block, **options)


@every_float
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_result_is_the_callers_own(dtype, mode):
    block, x, report = fused_block(dtype)
    with mode():
        x = x.clone()
        warm(lambda: block(x))
        inputs = [torch.randn_like(x) for _ in range(20)]
        with replays(20, report), runs("generated"):
            results = [block(each) for each in inputs]
        assert [each.replayed for each in report.fused] == [True]
        assert_as_own_forward(results, lambda: [block(each) for each in inputs])
    assert results[0].is_inference() == (mode is torch.inference_mode)


@with_no_links()
def test_equal_blocks_each_read_their_own_weights():
    model = nn.Sequential(*(Block() for _ in range(8))).cuda().half()
    x, report = randn(1, 40, 128, device="cuda", dtype=torch.float16), epifuse.fuse(model)
    warm(lambda: model(x))
    assert_replayed(lambda: model(-x), 8, report)


LAYOUTS = {
    "misaligned by one": lambda x: misaligned(x, 1),
    "misaligned by eight": lambda x: misaligned(x, 8),
    "transposed": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "with gaps": lambda x: torch.cat([x, x], 1)[:, 3:53],
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_inputs(layout):
    def forward(s, x, mask, nothing):
        return torch.cat([nothing, s.out(s.out(x).masked_fill(mask, 0).tanh() + x) * 2])

    block = module_of(forward).cuda().bfloat16()
    report = epifuse.fuse(block)

    def inputs(lay_out):
        x = lay_out(randn(2, 50, 32, device="cuda", dtype=torch.bfloat16))
        return x, (torch.rand(53, 1, device="cuda") < 0.5)[3:], x.new_empty(0)

    for lay_out in torch.clone, LAYOUTS[layout]:
        warm(lambda: block(*inputs(lay_out)))  # noqa: B023
        given = inputs(lay_out)
        assert_replayed(lambda: block(*given), 1, report)  # noqa: B023


def test_results_that_share_memory_still_do():
    def forward(s, x):
        both = s.a(s.out(x).tanh() * 2).sin()
        return both, both[:, 3:].mT, s.b(x).cos()[..., 8:], both.sum(-1)

    block, x = module_of(forward).cuda(), randn(2, 9, 32, device="cuda")
    report = epifuse.fuse(block)
    warm(lambda: block(x))
    whole, part, *_ = assert_replayed(lambda: block(-x), 1, report)
    assert part._base is whole


CHANGES = {
    "an edit in place": lambda block: block.qkv.weight.mul_(2),
    "an edit through data": lambda block: block.out.bias.data.add_(1),
    "other data": lambda block: setattr(block.out.weight, "data", block.out.weight * 2),
    "other strides": lambda block: setattr(block.out.weight, "data", block.out.weight.data.t()),
    "another parameter": lambda block: setattr(block.norm, "weight", nn.Parameter(block.norm.weight * 3)),
    "loading": lambda block: block.load_state_dict(Block().state_dict()),
    "offloading": lambda block: block.cpu().apply(lambda each: getattr(each, "reset_parameters", int)()).cuda(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_that_change_or_move(change):
    block, x, report = fused_block()
    warm(lambda: block(x))
    before = assert_replayed(lambda: block(x), 1, report)
    CHANGES[change](block)
    assert_as_own_forward(block(x), lambda: block(x))
    warm(lambda: block(x))
    assert not torch.equal(assert_replayed(lambda: block(x), 1, report), before)


def test_weights_that_come_anew_for_each_call_are_never_recorded(monkeypatch):
    block, x, _ = fused_block()
    monkeypatch.setattr(recorder, "record", lambda *_: pytest.fail("it was recorded"))
    with replays(0):
        warm(lambda: (block.cuda()(x), block.cpu()), 40)


@pytest.mark.parametrize("is_one_region", [False, True])
def test_autocasts_cache_of_weights(is_one_region):
    def forward(s, x):
        return s.out(s.out(x.transpose(0, 1)).tanh() @ s.matrix) * 2

    block = module_of(forward, matrix=nn.Parameter(torch.randn(32, 32))).cuda()
    x, report = randn(5, 70, 32, device="cuda"), epifuse.fuse(block)
    call = torch.autocast("cuda", torch.float16)(lambda: block(x))
    with torch.autocast("cuda", torch.float16) if is_one_region else torch.no_grad():
        warm(call)
        assert_replayed(call, 1, report)
    for each in block.parameters():
        each.mul_(0.5)
    torch.cuda.empty_cache()
    assert_replayed(call, 1, report)


def test_settings_that_choose_other_kernels(set_backend):
    block = module_of(lambda s, x: s.block(s.conv(x.mT).mT), block=Block(), conv=nn.Conv1d(128, 128, 3)).cuda()
    x, report = randn(2, 66, 128, device="cuda"), epifuse.fuse(block)
    warm(lambda: block(x))
    results = [assert_replayed(lambda: block(x), 1, report)]
    with sdpa_kernel(SDPBackend.MATH):
        results.append(block(x))
        assert_as_own_forward(results[-1], lambda: block(x))
    for backend in torch.backends.cudnn, torch.backends.cuda.matmul:
        set_backend(backend, "allow_tf32", True)
        results.append(block(x))
        assert_as_own_forward(results[-1], lambda: block(x))
    assert len({each.double().sum().item() for each in results}) == 4


def test_sums_in_float16_may_be_allowed_after_a_recording(set_backend):
    block, x = Block(1024).cuda().half(), randn(2, 66, 1024, device="cuda", dtype=torch.float16)
    report = epifuse.fuse(block)
    warm(lambda: block(x))
    before = assert_replayed(lambda: block(x), 1, report)
    set_backend(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert_as_own_forward(after := block(x), lambda: block(x))
    assert not torch.equal(before, after)


def test_an_adapters_scale():
    model, inputs, _ = real_models.placed(real_models.flux_lora, "cuda", torch.bfloat16)
    report, results = epifuse.fuse(model.eval()), []
    for scale in 1.0, 0.3:

        def call(scale=scale):
            return model(*inputs, joint_attention_kwargs={"scale": scale})[0]

        warm(call)
        results.append(call())
        assert all(each.replayed for each in report.fused if "transformer_blocks" in each.name), report
        assert_as_own_forward(results[-1], call)
    assert not torch.equal(*results)


def test_a_block_that_draws_moves_the_generator_as_in_eager():
    block = module_of(lambda s, x: s.out(F.dropout(s.out(x).tanh() * 2, 0.5)) + torch.randn_like(x)).cuda()
    x, report = randn(64, 32, device="cuda"), epifuse.fuse(block)

    def draws():
        torch.manual_seed(0)
        return [*(block(x) for _ in range(8)), torch.rand(4, device="cuda")]

    with on_a_waiting_gpu(), replays(0):
        assert_as_own_forward(draws(), draws)
    assert "not replayed: it may draw at random" in report.plan("")


def test_a_constant_made_on_the_device():
    block = module_of(lambda s, x: s.out(torch.logaddexp(torch.tensor(0.0, device="cuda"), s.out(x) - 4)) * 2).cuda()
    x, report = randn(64, 32, device="cuda"), epifuse.fuse(block)
    warm(lambda: block(x))
    assert_replayed(lambda: block(-x), 1, report)


def test_an_operator_that_cannot_be_captured_harms_nothing():
    block = module_of(lambda s, x: s.out(s.out(x).tanh()[[3, 1, 2]] * 2).sin() * 2).cuda()
    x, report = randn(64, 32, device="cuda"), epifuse.fuse(block)
    with on_a_waiting_gpu(), replays(0):
        assert_as_own_forward([block(x + turn) for turn in range(8)], lambda: [block(x + turn) for turn in range(8)])
    assert "not replayed" in report.plan("")
    block, x, report = fused_block()
    warm(lambda: block(x))
    assert_replayed(lambda: block(x), 1, report)


def test_a_block_that_chooses_its_attention():
    class Choosing(Block):
        def forward(self, x):
            with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
                return super().forward(x)

    block, x = Choosing().cuda().half(), torch.randn(2, 50, 128, device="cuda").half()
    report = epifuse.fuse(block)
    warm(lambda: block(x))
    assert_replayed(lambda: block(x), 1, report)
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_recording_that_gives_other_bits_is_not_kept(monkeypatch):
    play = recorder._play
    monkeypatch.setattr(recorder, "_play", lambda *inputs: [each + 1 for each in play(*inputs)])
    block, x, report = fused_block()
    warm(lambda: block(x))
    assert_replayed(lambda: block(x), 0)
    assert "a replay does not give what a plain run gives" in report.plan("")
    torch.compiler.reset()  # since other tests' blocks would share that section


def test_it_can_be_turned_off():
    block, x, _ = fused_block(replay=False)
    for each in block, copy.deepcopy(block), pickle.loads(pickle.dumps(block)):
        with replays(0), runs("generated"):
            warm(lambda: each(x))  # noqa: B023


def test_inside_the_users_own_capture():
    block, x, _ = fused_block()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        warm(lambda: block(x))
    with replays(0), runs("generated"), torch.cuda.graph(graph, stream=stream):
        results = [block(x) for _ in range(6)]
        epifuse.unfuse(block)
    torch.cuda.empty_cache()
    x.neg_()
    graph.replay()
    assert_exact(results, [block(x)] * 6)


@pytest.mark.parametrize("padding", [0, 3])
@with_no_links()
def test_decoding_with_a_growing_cache(padding):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(**sizes, head_dim=32, num_hidden_layers=8, vocab_size=50)
    model, prompt = transformers.Qwen3ForCausalLM(config).cuda().bfloat16().eval(), torch.randint(50, (2, 9)).cuda()
    mask, report = torch.ones_like(prompt), epifuse.fuse(model)
    mask[0, :padding] = 0

    def generate(count):
        options = {"min_new_tokens": count, "max_new_tokens": count, "return_dict_in_generate": True}
        output = model.generate(prompt, attention_mask=mask, output_logits=True, **options)
        return [*output.logits, *(x for each in output.past_key_values.layers for x in (each.keys, each.values))]

    warm(lambda: generate(9), 1)
    before, actual = _native.replays(), generate(14)
    assert _native.replays() - before >= 2 * 8 * 12, report.plan("model.layers.1")
    assert_exact(actual, trial.as_eager(lambda: generate(14)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "flux", "wan", "sana", "unet", "whisper", "t5", "zipvoice", "dit"])
@with_no_links()
def test_every_block_of_a_real_model(name):
    dtype = torch.float32 if name == "zipvoice" else torch.bfloat16
    model, inputs, lists = real_models.placed(getattr(real_models, name), "cuda", dtype)
    report = epifuse.fuse(model.eval())
    warm(lambda: model(*inputs), 6)
    inputs = [each.flip(0) if each.is_floating_point() else each for each in inputs]
    actual = real_models.first(model(*inputs))
    blocks = {f"{each}.{place}" for each in lists.split() for place in range(len(model.get_submodule(each)))}
    assert [
        (each.name, report.plan(each.name)[-200:]) for each in report.fused if not each.replayed and each.name in blocks
    ] == []
    assert blocks <= {each.name for each in report.fused}
    assert_as_own_forward(actual, lambda: real_models.first(model(*inputs)))


@pytest.mark.hopper
def test_a_mixture_of_experts_whatever_they_are_chosen():
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=8, vocab_size=500, num_experts=16)
    model = transformers.Qwen3MoeModel(config).to("cuda", torch.bfloat16).eval()
    report, batches = epifuse.fuse(model), torch.randint(500, (4, 2, 90), device="cuda")
    with with_no_links():
        warm(lambda: model(batches[0], use_cache=False))
        for tokens in batches:
            actual = model(tokens, use_cache=False)[0]
            assert [each.replayed for each in report.fused if "layers" in each.name] == [True] * 8, report.plan(
                "layers.1"
            )
            assert_as_own_forward(actual, lambda: model(tokens, use_cache=False)[0])  # noqa: B023
