"""The nodes, through the patcher and sampler of the checkout that COMFYUI names."""

import gc
import logging
import runpy
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from epifuse._cli import comfy_jobs, main
from epifuse._cli.checkouts import import_from
from epifuse._compare import distance
from epifuse._program import evaluating_on_the_cpu
from epifuse.compat import comfyui
from models import checkout
from support import assert_exact, runs

_SMALL_FLUX = {"hidden_size": 64, "num_heads": 2, "axes_dim": [8, 12, 12], "depth": 2, "depth_single_blocks": 3}
_UNET = {
    **{"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 64, "channel_mult": [1, 1]},
    **{"num_res_blocks": [1, 1], "use_spatial_transformer": True, "context_dim": 32, "legacy": False},
    **{"transformer_depth": [1, 0], "transformer_depth_middle": 7, "transformer_depth_output": [1, 1, 0, 0]},
}
# The class, its sizes, a latent, and blocks that must all be fused.
MODELS = {
    "Flux": (comfy_jobs.FLUX | _SMALL_FLUX | {"context_in_dim": 32}, (1, 16, 8, 8), "double_blocks single_blocks"),
    "WAN21_T2V": (
        comfy_jobs.WAN | {"dim": 48, "ffn_dim": 96, "num_heads": 2, "num_layers": 3, "text_dim": 32},
        (1, 16, 2, 8, 8),
        "blocks",
    ),
    "SD15": (_UNET, (1, 4, 8, 8), "middle_block.1.transformer_blocks input_blocks.1 output_blocks.0"),
}
every_model = pytest.mark.parametrize("kind", MODELS)


@pytest.fixture
def comfy():
    found = comfy_jobs.comfy_from(checkout("COMFYUI"))
    with evaluating_on_the_cpu():
        yield found
    found.model_management.unload_all_models()


@pytest.fixture
def reports(caplog):
    caplog.set_level(logging.DEBUG, "epifuse")
    return lambda: [each.args[1] for each in caplog.records if each.funcName == "_fused"]


def job_of(comfy, kind="Flux", **settings):
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    return comfy_jobs.job(comfy, kind, *MODELS[kind][:2], (7, 32), dtype=dtype, **settings)


def with_node(patcher):
    return comfyui.EpifuseModel().fuse(patcher)[0]


def assert_same_image(actual, expected):
    if torch.cuda.is_available():
        assert_exact(actual, expected)
    else:
        assert distance(actual, expected, 1e-5) is None


def sample_both_ways(job, plain, fused, reports):
    """Returns the image, and how many graphs the model has had."""
    with runs(never=["generated", "elementwise", "linear"]):
        expected = job.sample(plain)
    job.comfy.model_management.unload_all_models()  # else a second sampling loads more, and merges more of a LoRA
    assert_same_image(job.sample(fused), expected)
    job.comfy.model_management.unload_all_models()
    report, model = reports()[-1], job.patcher.model
    lists = MODELS[type(model.model_config).__name__][2].split()
    blocks = {f"{name}.{place}" for name in lists for place in range(len(model.diffusion_model.get_submodule(name)))}
    assert blocks <= {each.name for each in report.fused if "generated kernels" in each.replacement}, report
    return expected, report.capturing.graphs


def with_vram_for(comfy, share, job):
    """Of the model's weights. On the CPU ComfyUI would load them all."""
    loaded, size = comfy.model_management.LoadedModel, max(0.1, share * job.patcher.model_size())
    load = loaded.model_load
    comfy.model_management.unload_all_models()
    return mock.patch.object(loaded, "model_load", lambda self, _=0, **options: load(self, size, **options))


@every_model
@pytest.mark.parametrize("settings", [{}, {"weights": torch.float8_e4m3fn}], ids=["plain", "float8"])
def test_only_the_nodes_branch_is_fused(comfy, reports, kind, settings):
    job = job_of(comfy, kind, **settings)
    job.guidance, modules = 2.0, list(job.patcher.model.modules())
    job.sample(job.patcher)
    comfy.model_management.unload_all_models()

    def state():
        return [(type(each), [*vars(each)], [x.requires_grad for x in each.parameters()]) for each in modules]

    before, fused = state(), with_node(with_node(job.patcher))
    graphs = [sample_both_ways(job, job.patcher, fused, reports)[1] for _ in range(2)]
    assert graphs[0] == graphs[1] <= 16
    assert state() == before


@every_model
@pytest.mark.parametrize("share", [2, 0.5, 0], ids=["merged", "partly loaded", "low VRAM"])
def test_a_new_lora_or_strength_costs_no_capture(comfy, reports, kind, share):
    job = job_of(comfy, kind, weights=torch.float8_e4m3fn)
    loras = [(1.0, 16, "blocks."), (0.5, 16, "blocks."), (2.0, 4, "blocks." if share < 1 else "attn")]
    images, graphs = [], []
    with with_vram_for(comfy, share, job):
        for place, lora in enumerate(loras):
            plain = job.with_lora(job.patcher, *lora)
            fused = job.with_lora(with_node(job.patcher), *lora) if place % 2 else with_node(plain)
            image, count = sample_both_ways(job, plain, fused, reports)
            images.append(image), graphs.append(count)
        job.sample(plain)
        assert any(getattr(each, "weight_function", None) for each in job.patcher.model.modules()) == (share < 1)
    assert len(set(graphs)) == 1
    assert not torch.equal(images[0], images[1])


def test_weights_with_scales_run_as_they_are(comfy, reports):
    job = job_of(comfy, weights=torch.float8_e4m3fn, operations=comfy.ops.fp8_ops)
    with mock.patch.object(comfy.ops, "fp8_linear", lambda _, x: x.clamp_(-1, 1) is None or None):
        sample_both_ways(job, job.patcher, with_node(job.patcher), reports)


def test_attention_that_chooses_its_backend(comfy, reports):
    def attention(*args, **kwargs):
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], set_priority=True):
            return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)

    job = job_of(comfy)
    with mock.patch.object(comfy.ops, "scaled_dot_product_attention", attention), with_vram_for(comfy, 0, job):
        plain = job.with_lora(job.patcher, 1.0)
        sample_both_ways(job, plain, with_node(plain), reports)


def test_patches_and_controlnet_keep_their_effect(comfy, reports):
    class Control(import_from(checkout("COMFYUI"), "comfy.controlnet").ControlBase):
        def get_control(self, x, *_):
            return {"input": [torch.full((1, 16, 64), 0.3, device=x.device)], "output": []}

    def round_a_block(arguments, extras):
        results = extras["original_block"](arguments)
        return {**results, "img": 0.5 * results["img"]}

    job = job_of(comfy)
    patcher, images = job.patcher.clone(), []
    changes = (
        lambda: None,
        lambda: patcher.set_model_patch_replace(round_a_block, "dit", "single_block", 1),
        lambda: patcher.model_options["transformer_options"].update(
            optimized_attention_override=lambda attend, *args, **kwargs: 2 * attend(*args, **kwargs)
        ),
        lambda: job.prompt[0][1].update(control=Control()),
    )
    for change in changes:
        change()
        images.append(sample_both_ways(job, patcher, with_node(patcher), reports)[0])
    assert not any(map(torch.equal, images, images[1:]))


def test_cancel_stops_at_the_next_block_and_leaves_the_model_plain(comfy):
    job, management = job_of(comfy), comfy.model_management
    blocks, called = job.patcher.model.diffusion_model.single_blocks, []
    kind = type(blocks[0])
    for block in blocks:
        block.register_forward_hook(lambda *_: called.append(management.interrupt_current_processing()))
    with pytest.raises(management.InterruptProcessingException):
        job.sample(with_node(job.patcher))
    assert (len(called), type(blocks[0])) == (1, kind)


def test_a_model_that_comfyui_lets_go_is_freed(comfy):
    job = job_of(comfy)
    job.sample(with_node(job.patcher))
    weights = [weakref.ref(each) for each in job.patcher.model.parameters()]
    comfy.model_management.unload_all_models()
    del job
    gc.collect()
    assert not any(each() is not None for each in weights)


def test_the_vae(comfy, reports):
    sys.modules.setdefault("torchaudio", mock.MagicMock(__spec__=mock.Mock()))  # which only its audio models need
    sizes = {"double_z": True, "z_channels": 4, "resolution": 32, "in_channels": 3, "out_ch": 3, "ch": 32}
    sizes |= {"ch_mult": [1, 1, 1, 1], "num_res_blocks": 1, "attn_resolutions": []}
    with torch.inference_mode():
        vae = import_from(checkout("COMFYUI"), "comfy.sd").VAE(
            {}, config={"params": {"ddconfig": sizes, "embed_dim": 4}}
        )
        comfy_jobs.fill(vae.first_stage_model)
        (fused,), latent = comfyui.EpifuseVAE().fuse(vae), torch.randn(1, 4, 4, 4)
        for call in (lambda each: each.decode(latent)), (lambda each: each.decode_tiled(latent)):
            with runs(never=["generated"]):
                expected = call(vae)
            assert_same_image(call(fused), expected)
            assert not [each for each in reports()[-1].skipped if "cannot" in each.reason], reports()[-1]
            assert "generated kernels" in str(reports()[-1])


def test_the_command_installs_what_comfyui_loads(tmp_path, capsys):
    assert main(["comfyui", str(tmp_path)]) == 2
    assert "no custom_nodes" in capsys.readouterr().err
    (tmp_path / "custom_nodes").mkdir()
    assert main(["comfyui", str(tmp_path)]) == 0
    (loader,) = (tmp_path / "custom_nodes").iterdir()
    nodes = runpy.run_path(str(loader))["NODE_CLASS_MAPPINGS"]
    sockets = {
        name: (node.INPUT_TYPES(), node.RETURN_TYPES, hasattr(node, node.FUNCTION)) for name, node in nodes.items()
    }
    assert sockets == {
        "EpifuseModel": ({"required": {"model": ("MODEL",)}}, ("MODEL",), True),
        "EpifuseVAE": ({"required": {"vae": ("VAE",)}}, ("VAE",), True),
    }
