"""What users may rely on. Add to it, but do not edit it to fit a change."""

import dataclasses
import importlib
import inspect

import pytest

import epifuse
from epifuse._activations import ACTIVATIONS
from epifuse._cli import command_line
from epifuse._fuse.report import Fused, Skipped

GATE = "gate_first=False, value_activation='identity', clamp=None"
SIGNATURES = {
    "epifuse": {
        "activate": "x, activation, *, bias=None, dim=-1",
        "glu": f"x, activation, *, bias=None, dim=-1, {GATE}, out=None",
        "linear": "x, weight, bias=None, *, activation='identity'",
        "linear_glu": f"x, weight, bias=None, *, activation, {GATE}",
        "Layer": f"weight, bias=None, *, activation='identity', gated=False, {GATE}",
        "mlp": "x, layers",
        "multi_linear": "x, weights, biases=None",
        "norm_conv1d": "x, weight, bias=None, *, norm=None, norm_weight=None, norm_bias=None, eps=1e-05",
        "timestep_embedding": "t, dim, *, flip_sin_to_cos=False, downscale_freq_shift=1.0, scale=1.0, "
        "max_period=10000, dtype=torch.float32",
        "fuse": "model, *, exact=True, example_inputs=None, replay=True",
        "unfuse": "model",
        "Report": "fused, skipped",
        "route": "name",
    },
    "epifuse.compiler": {
        "backend": "module, example_inputs, *, mode=None, options=None",
        "Pass": "*, exact=False",
        "record": "",
        "Log": "rewrites=<factory>, near_misses=<factory>",
    },
    "epifuse.compat.comfyui": {"EpifuseModel": "", "EpifuseVAE": ""},
    "epifuse.compat.k2": {
        "install": "",
        "swoosh": "x, name",
        **{f"swoosh_{side}": "x, dropout_prob=0.0" for side in "lr"},
        **{f"swoosh_{side}_forward{more}": "x" for side in "lr" for more in ("", "_and_deriv")},
    },
    "epifuse.compat.sglang": {
        **{f"{can}fused_bias_{kind}": "x, bias" for can in ("", "can_use_") for kind in ("silu", "glu")},
        "can_use_fused_silu_mul": "a, b",
        "fused_silu_mul_bitexact": "a, b",
        "fused_packed_silu_mul_bitexact": "x, out=None",
        "fused_linear_gelu_tanh": "x, weight, bias",
        "can_use_linear_gelu": "linear, x",
        "can_use_linear_gelu_static": "linear",
        "mark_fused_gelu_site": "module, linear_attr",
        "fused_gelu_active": "module",
        **{f"{un}mount_fused_linear_gelu": "root" for un in ("", "un")},
        "timestep_embedding": "t, dim, flip_sin_to_cos=False, downscale_freq_shift=0.0, scale=1, max_period=10000, "
        "dtype=torch.float32",
    },
    "epifuse.compat.diffsinger": {
        "SoftSignGLU": "dim=-1",
        "DoubleSoftSignGLU": "dim=-1",
        "fused_linear_softsign_glu": "x, weight, bias, is_double=False",
        "wrap_lynxnet2_block": "block, glu_type='softsign_glu'",
        "patch_lynxnet2_model": "model, glu_type='softsign_glu'",
        "patch_diffusion_module": "diffusion, glu_type='softsign_glu'",
        "warmup_fused_backbone": "backbone, max_frames=None, autocast_dtype=None"
        ", M=None, *, glu_type='softsign_glu', num_channels=None",
        **{f"patch_{kind}_model": "model, glu_type='softsign_glu'" for kind in ("acoustic", "variance")},
        "warmup_fused_backbones": "backbones, max_frames, precision",
    },
}


def spelling(function):
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


@pytest.mark.parametrize("name", SIGNATURES)
def test_names_and_signatures(name):
    module = importlib.import_module(name)
    assert {each: spelling(getattr(module, each)) for each in module.__all__} == SIGNATURES[name]


def test_reports_and_layers():
    assert spelling(Fused) == "name, replacement, exact, route='', replayed=False"
    assert spelling(Skipped) == "name, reason, remedy=''"
    with pytest.raises(dataclasses.FrozenInstanceError):
        epifuse.Layer(None).bias = 1


def test_activations_keep_their_names_and_numbers():
    names = "identity relu silu sigmoid tanh gelu gelu_tanh quick_gelu softsign atan swoosh_l swoosh_r mish"
    for number, name in enumerate(names.split()):
        assert name in ACTIVATIONS
        assert epifuse._native.activation_number(name) == number


@pytest.mark.parametrize(
    "flags",
    [
        "info",
        "verify",
        "comfyui .",
        "bench --suite comfyui --comfyui .",
        "demo --steps 3",
        "bench --suite cpu --match x --no-compile --json f",
        "bench --suite models --diffsinger . --zipvoice .",
    ],
)
def test_the_command_line_keeps_its_flags(flags):
    command_line().parse_args(flags.split())
    with pytest.raises(SystemExit):
        command_line().parse_args([*flags.split(), "--unknown"])
