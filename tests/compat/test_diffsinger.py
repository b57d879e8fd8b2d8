import copy
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from epifuse._cli import lynxnet2
from epifuse._cli.lynxnet2 import GLUS, LYNXNet2, LYNXNet2Block, denoising_batch
from epifuse._fuse import patch
from epifuse._fuse.report import LiveReport
from epifuse.compat import diffsinger
from models import assert_same, results
from support import assert_layers, layer, randn, runs


@pytest.mark.parametrize("is_double", [False, True])
@pytest.mark.parametrize("shape", [(16,), (2, 5, 16)], ids=str)
def test_the_function_and_the_modules(device, is_double, shape):
    name = "DoubleSoftSignGLU" if is_double else "SoftSignGLU"
    x, (weight, bias) = randn(*shape, device=device), layer(24, 16, device, torch.float32)
    expected = getattr(lynxnet2, name)().eval()(F.linear(x, weight, bias))
    with runs() as ran:
        assert_same([diffsinger.fused_linear_softsign_glu(x, weight, bias, is_double)], [expected])
        assert_same([getattr(diffsinger, name)()(F.linear(x, weight, bias))], [expected])
    assert ran["elementwise"] == 2


@pytest.mark.parametrize("name", ["SoftSignGLU", "DoubleSoftSignGLU"])
def test_a_block_built_with_our_modules_is_patched(name):
    block = LYNXNet2Block(16)
    block.net[5] = block.net[7] = getattr(diffsinger, name)()
    original, x = copy.deepcopy(block), torch.randn(2, 9, 16)
    assert diffsinger.patch_lynxnet2_model(block) == 1
    assert_same(results(block, x), results(original, x))


@pytest.mark.parametrize("glu_type", GLUS)
def test_inexact_in_training_and_exact_in_eval(device, glu_type):
    original = LYNXNet2(64, 16, 2, glu_type)
    model = copy.deepcopy(original)
    # On the CPU, twice, and with a glu_type that is not the blocks' own.
    assert [diffsinger.patch_lynxnet2_model(model, "softsign_glu") for _ in range(2)] == [2, 2]
    model, inputs = pickle.loads(pickle.dumps(model)).to(device), denoising_batch(16, 2, 50, device, seed=0)[0]
    for training in (True, False):
        with torch.autocast(device, torch.bfloat16), runs() as ran:
            assert_same(
                results(model.train(training), *inputs),
                results(original.to(device).train(training), *inputs),
                not training,
            )
        assert_layers(ran, activated=4, plain=2)
        assert ran["norm_conv1d_backward"] == (2 if device == "cuda" else 0)
        sites = {name: patch.site_of(block) for name, block in model.residual_layers.named_children()}
        assert [site.exact for site in LiveReport(sites, {}).fused] == [not training] * 2


def test_counts_and_unexpected_layouts():
    diffusion = types.SimpleNamespace(denoise_fn=LYNXNet2(16, 8, 2), velocity_fn=LYNXNet2(16, 8, 3))
    assert diffsinger.patch_diffusion_module(diffusion) == 5
    assert (
        diffsinger.patch_diffusion_module(types.SimpleNamespace(denoise_fn=nn.Sequential(nn.Linear(4, 4), nn.GELU())))
        == 0
    )
    block = LYNXNet2Block(16)
    block.net = nn.Sequential(nn.Linear(16, 16), nn.GELU())
    with pytest.warns(UserWarning, match="unexpected layout"):
        assert diffsinger.wrap_lynxnet2_block(block) is block
    with runs(never=["elementwise"]):
        block(torch.ones(1, 2, 16))


def test_acoustic_and_variance_models():
    def diffusion(layers):
        return types.SimpleNamespace(velocity_fn=LYNXNet2(16, 8, layers))

    model = types.SimpleNamespace(diffusion=diffusion(2), pitch_predictor=diffusion(3), variance_predictor=diffusion(4))
    assert diffsinger.patch_acoustic_model(model, glu_type="atanglu") == 2
    assert diffsinger.patch_variance_model(model, glu_type="softsign_glu") == 7
    with runs() as ran:
        model.variance_predictor.velocity_fn(*denoising_batch(8, 2, 20, "cpu", seed=0)[0])
    assert ran["elementwise"] == 8
    model.diffusion = model.pitch_predictor = None
    assert (diffsinger.patch_acoustic_model(model), diffsinger.patch_variance_model(model)) == (0, 4)


def test_warm_up_does_nothing():
    model = LYNXNet2(16, 8, 1)
    state = torch.get_rng_state()
    assert diffsinger.warmup_fused_backbone(model, 50000, torch.float16) == 0
    assert diffsinger.warmup_fused_backbone(model, glu_type="softsign_glu", num_channels=16, M=50000) == 0
    assert diffsinger.warmup_fused_backbones([model], 50000, "16-mixed") is None
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.slow
def test_under_lightning(device):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, patched):
            super().__init__()
            torch.manual_seed(0)
            self.denoise_fn, self.losses = LYNXNet2(64, 16, 2), []
            if patched:
                diffsinger.patch_diffusion_module(self)

        def training_step(self, seed):
            inputs, noise = denoising_batch(16, 4, 60 + seed, device, seed)
            loss = F.mse_loss(self.denoise_fn(*inputs), noise)
            self.losses.append(loss.item())
            return loss

        def validation_step(self, seed):
            self.training_step(seed)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    def fit(patched):
        task, quiet = Task(patched), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        precision = "16-mixed" if device == "cuda" else "bf16-mixed"  # Lightning has no float16 on the CPU
        trainer = lightning.Trainer(accelerator=device, devices=1, precision=precision, max_epochs=2, **quiet)
        trainer.fit(task, *(torch.utils.data.DataLoader(seeds, None) for seeds in (range(5), range(5, 7))))
        return torch.tensor(task.losses)

    with runs("elementwise_backward", *["norm_conv1d_backward"] * (device == "cuda")):
        torch.testing.assert_close(fit(True), fit(False), rtol=0.01, atol=0)
