"""Real models under the tools for small cards. On the CPU an interpreter runs the generated kernels."""

import contextlib
import copy
import functools
import runpy
from pathlib import Path

import accelerate
import peft
import pytest
import torch
from accelerate.hooks import remove_hook_from_module
from diffusers.hooks import apply_group_offloading, apply_layerwise_casting
from torch import nn

import epifuse
from epifuse import _native
from epifuse._fuse.graphs import Graphs
from epifuse._program import evaluating_on_the_cpu
from models import assert_near, assert_same, results, sequential
from real_models import activations_in, add_lora, assert_every_block_is_generated, first, flux, placed, qwen3
from recordings import with_no_links
from support import assert_exact, runs

pytestmark = pytest.mark.slow


def small(build, device):
    model, inputs, lists = placed(build, device, torch.bfloat16 if device == "cuda" else torch.float32)
    return model.eval(), inputs, lists


def assert_as_eager(model, original, inputs, **options):
    """Returns the share of the activations that is left to PyTorch."""
    model, original = (functools.partial(each, **options) for each in (model, original))
    # The profiler would count what a link traces too.
    with torch.no_grad(), evaluating_on_the_cpu(), with_no_links():
        for _ in range(2):  # the first call proves the kernels, and shows a prefetcher the order of the layers
            actual = first(model(*inputs))
            (assert_exact if actual.is_cuda else assert_near)(actual, first(original(*inputs)))
        return activations_in(lambda: model(*inputs)) / activations_in(lambda: original(*inputs))


def by_groups(**options):
    def switch_on(model, device):
        streams = {"use_stream": True} if options.get("use_stream") and device == "cuda" else {"use_stream": False}
        apply_group_offloading(model, torch.device(device), **options | streams)
        return lambda: without_diffusers_hooks(model).to(device)

    return switch_on


def without_diffusers_hooks(model):
    for module in model.modules():
        for name in list(getattr(getattr(module, "_diffusers_hook", None), "hooks", ())):
            module._diffusers_hook.remove_hook(name, recurse=False)
    return model


def sequentially(model, device):
    accelerate.cpu_offload(model, torch.device(device))
    return lambda: remove_hook_from_module(model, recurse=True).to(device)


def as_a_whole(model, device):
    accelerate.cpu_offload_with_hook(model, torch.device(device))
    return lambda: remove_hook_from_module(model).to(device)


def in_float8(model, device):
    """diffusers cannot undo it."""
    apply_layerwise_casting(model, torch.float8_e4m3fn, next(model.parameters()).dtype)


def in_float8_by_leaf(model, device):
    in_float8(model, device)
    by_groups(offload_type="leaf_level", use_stream=True)(model, device)


TOOLS = {
    "by block": by_groups(offload_type="block_level", num_blocks_per_group=1),
    "by block, prefetched": by_groups(offload_type="block_level", num_blocks_per_group=1, use_stream=True),
    "by leaf": by_groups(offload_type="leaf_level"),
    "by leaf, prefetched": by_groups(offload_type="leaf_level", use_stream=True),
    "sequentially": sequentially,
    "as a whole": as_a_whole,
    "float8": in_float8,
    "float8 by leaf": in_float8_by_leaf,
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("build", [flux, qwen3])
@pytest.mark.parametrize("tool", TOOLS)
def test_offloading_and_casting(device, tool, build, when):
    if device == "cpu" and "prefetched" in tool:
        pytest.skip("needs CUDA streams")
    model, inputs, lists = small(build, device)
    original = copy.deepcopy(model)
    if when == "after":
        report = epifuse.fuse(model)
        assert_as_eager(model, original, inputs)
    undoings = [TOOLS[tool](each, device) for each in (model, original)]
    if when == "before":
        report = epifuse.fuse(model)
    assert assert_as_eager(model, original, inputs) < 0.1
    assert_every_block_is_generated(report, model, lists)
    states = [{key: (x.device, x.dtype) for key, x in each.state_dict().items()} for each in (model, original)]
    assert states[0] == states[1]
    if undoings[0]:
        [undo() for undo in undoings]
        assert assert_as_eager(model, original, inputs) < 0.1
        assert_every_block_is_generated(report, model, lists)
    epifuse.unfuse(model)
    with runs() as ran:
        assert assert_as_eager(model, original, inputs) == 1
    assert not ran


@pytest.mark.gpu
def test_leaves_are_held_no_longer_than_a_few_at_a_time():
    parts = (part for _ in range(12) for part in (nn.Linear(2048, 2048), nn.LayerNorm(2048), nn.SiLU()))
    model = nn.Sequential(*parts).bfloat16()
    apply_group_offloading(model, torch.device("cuda"), offload_type="leaf_level")
    report, x = epifuse.fuse(model), torch.randn(64, 2048, device="cuda", dtype=torch.bfloat16)
    with torch.no_grad():
        model(x)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with runs("generated"):
            model(x)
    assert [site.name for site in report.fused] == [""]
    assert torch.cuda.max_memory_allocated() - before < 3 * model[0].weight.nbytes


@pytest.mark.parametrize("when", ["before", "after"])
def test_accelerate_prepares_and_unwraps(device, when):
    model, x = sequential(), torch.randn(40, 32, device=device)
    original = copy.deepcopy(model)
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu")
    report = epifuse.fuse(model) if when == "after" else None
    model, original = accelerator.prepare(model, original)
    report = report or epifuse.fuse(model)
    with torch.autocast(device, torch.bfloat16):
        assert_same(results(model, x), results(original, x))
    assert report.fused[0].replacement == "mlp(gelu, plain)"
    model, original = (accelerator.unwrap_model(each, keep_fp32_wrapper=False) for each in (model, original))
    with runs("elementwise"):
        assert_same(results(model, x), results(original, x))


@contextlib.contextmanager
def nothing_new(monkeypatch):
    before = _native.compilations()
    with monkeypatch.context() as patched:
        patched.setattr(Graphs, "add", lambda *_: pytest.fail("a block was captured again"))
        yield
    assert _native.compilations() == before


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_lora_is_loaded_scaled_merged_and_unloaded(device, when, monkeypatch):
    model, inputs, lists = small(flux, device)
    original = copy.deepcopy(model)
    donor = add_lora(copy.deepcopy(model))
    weights = {f"transformer.{key}": x for key, x in peft.get_peft_model_state_dict(donor).items()}

    def both(change):
        change(model), change(original)
        assert assert_as_eager(model, original, inputs) < 0.1
        assert_every_block_is_generated(report, model, lists)

    report = epifuse.fuse(model) if when == "after" else None
    for each in (model, original):
        each.load_lora_adapter(dict(weights), adapter_name="style")
    report = report or epifuse.fuse(model)
    both(lambda each: None)
    with nothing_new(monkeypatch):
        for scale in (0.7, 0.0, -1.3, 2):
            both(lambda each, scale=scale: each.set_adapters("style", scale))
    for scale, context in (0.31, contextlib.nullcontext()), (0.77, nothing_new(monkeypatch)):  # a new argument at first
        with context:
            assert assert_as_eager(model, original, inputs, joint_attention_kwargs={"scale": scale}) < 0.1
    for change in "fuse_lora", "unfuse_lora", "disable_lora", "enable_lora", "unload_lora":
        both(lambda each, change=change: getattr(each, change)())


def test_many_loras_in_turn():
    model, x = sequential(), torch.randn(5, 32)
    epifuse.fuse(model)
    for rank in range(1, 11):
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=["0"], init_lora_weights=False))
        with torch.no_grad(), evaluating_on_the_cpu(), runs("generated"):
            y = model(x)
        with epifuse.route("reference"):
            assert_near(y, model(x))
        adapted.unload()


@pytest.mark.parametrize("tool", ["float8", "sequentially"])
def test_a_lora_on_stored_weights(device, tool):
    model, inputs, lists = small(flux, device)
    original = copy.deepcopy(add_lora(model))
    for each in (model, original):
        TOOLS[tool](each, device)
    report = epifuse.fuse(model)
    assert assert_as_eager(model, original, inputs) < 0.1
    assert_every_block_is_generated(report, model, lists)


def test_a_lora_trains_on_float8_weights(device):
    model, inputs, lists = placed(flux, device, torch.float32)  # in which gradients can be compared closely
    original = copy.deepcopy(model)
    for each in (model, original):
        in_float8(each, device)
        torch.manual_seed(1)
        for name, parameter in add_lora(each).named_parameters():
            if "lora" in name:  # which peft has stored as their base is
                parameter.data = parameter.data.to(inputs[0].dtype)
    report = epifuse.fuse(model)
    with evaluating_on_the_cpu(), runs("generated_backward"):
        arguments = *inputs, None, None, None, None, False
        assert_same(results(model, *arguments), results(original, *arguments))
    assert_every_block_is_generated(report, model, lists)


def test_the_example_pipeline(device):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pipeline.py"))
    pipeline = example["small_pipeline"](device)
    expected = example["draw"](pipeline)
    report = epifuse.fuse(pipeline)
    with evaluating_on_the_cpu():
        actual = example["draw"](pipeline)
    (assert_exact if device == "cuda" else assert_near)(actual, expected)
    fused = {site.name.split(".")[0] for site in report.fused if "generated kernels" in site.replacement}
    assert fused == {"text_encoder", "text_encoder_2", "transformer", "vae"}
