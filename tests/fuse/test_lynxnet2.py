import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import epifuse
from epifuse._cli import checkouts, demo
from epifuse._cli.lynxnet2 import GLUS, LYNXNet2, LYNXNet2Block, SinusoidalPosEmb, denoising_batch
from epifuse._patterns import runtime
from hazards import assert_as_eager, assert_one_node, nodes_behind
from models import assert_near, checkout, fuse_and_compare, replacements, results
from support import assert_close, assert_exact, assert_layers, randn, runs


class DdspBlock(LYNXNet2Block):
    """DDSP-SVC's layout: nine entries, after a norm with no weight."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.net = nn.Sequential(*self.net[1:])

    def forward(self, x):
        return x + self.net(F.rms_norm(x, (x.size(-1),)))


class CastingLayerNorm(nn.LayerNorm):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class TaggedConv1d(nn.Conv1d):
    pass


class NewerBlock(LYNXNet2Block):
    """Subclasses of the layers, and children called one by one."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.net[0].__class__, self.net[2].__class__ = CastingLayerNorm, TaggedConv1d

    def forward(self, x):
        y = self.net[3](self.net[2](self.net[1](self.net[0](x))))
        for index in range(4, 10):
            y = self.net[index](y)
        return x + y


@pytest.mark.parametrize("kind", [LYNXNet2Block, DdspBlock, NewerBlock])
@pytest.mark.parametrize("glu_type", GLUS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("exact", [True, False])
def test_every_block(device, kind, glu_type, training, exact):
    block = kind(64, glu_type).to(device).train(training)
    with torch.autocast(device, torch.bfloat16):
        report, ran = fuse_and_compare(block, randn(3, 77, 64, device=device).requires_grad_(), exact=exact)
    kinds = [each.partition("(")[0] for each in replacements(report)]
    assert kinds == (["depthwise"] * (device == "cuda") if exact else ["norm_conv1d"]) + ["mlp"]
    assert "no norm" not in str(report.fused)
    assert_layers(ran, activated=2, plain=1)
    assert bool(ran["norm_conv1d"]) == ran["norm_conv1d_backward"] == (device == "cuda")


@pytest.mark.parametrize("use", ["once", "twice", "second derivative"])
def test_a_convolutions_result_is_made_again_and_not_saved(device, use):
    block, x = LYNXNet2Block(64, "atanglu").to(device).eval(), randn(2, 40, 64, device=device).requires_grad_()

    def gradients():
        y, leaves = block(x), [x, *block.parameters()]
        if use == "second derivative":
            return torch.autograd.grad(
                sum(each.square().sum() for each in torch.autograd.grad(y.square().sum(), leaves, create_graph=True)),
                leaves,
            )
        if use == "twice":
            torch.autograd.grad(y, leaves, x.detach(), retain_graph=True)
        return torch.autograd.grad(y, leaves, x.detach())

    expected = gradients()
    epifuse.fuse(block, exact=False)
    for ours, theirs in zip(gradients(), expected, strict=True):
        assert_near(ours, theirs)
    y = block(x)
    saved = [each for node in nodes_behind(y) for each in getattr(node, "saved_tensors", ()) if each is not None]
    kept = {each.data_ptr(): each.nbytes for each in saved if each.shape[:2] == (2, 40) and each.stride(1) >= 64}
    assert sum(kept.values()) == y.nbytes + 2 * 2 * y.nbytes  # x, and two gates' sums


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [LYNXNet2Block, DdspBlock, NewerBlock])
@pytest.mark.parametrize("frozen", ["", "net.0 net.2", "net.4", "net"])
def test_inexact_blocks_are_one_node(kind, frozen):
    def story(t):
        block = t.block(lambda s, x: s.second(s.first(x)), first=kind(64, "atanglu"), second=kind(64, "atanglu"))
        for name in frozen.split():
            block.first.get_submodule(name).requires_grad_(False)
        if t.fuses:
            t.reports[:] = [epifuse.fuse(block, exact=False)]
        x = t.data(3, 77, 64, trains=True)
        with torch.autocast("cuda", torch.bfloat16):
            y = block(x)
        assert_one_node(t, y)
        y.backward(x.detach())
        return [each.bfloat16() for each in (y, x.grad, *(p.grad for p in block.parameters() if p.grad is not None))]

    assert_as_eager(story, "cuda", "norm_conv1d", "norm_conv1d_backward")


@pytest.mark.parametrize("autocast", [False, True])
def test_swiglu_in_half_is_rewritten_only_as_inexact(device, autocast):
    block = LYNXNet2Block(64, "swiglu").to(device, torch.float32 if autocast else torch.float16)
    block.net[4].weight.data *= 60  # so that the product passes 1000
    original, x = copy.deepcopy(block), randn(2, 40, 64, device=device, dtype=block.net[4].weight.dtype)
    # No gradients: they jump at the clamp, which the least rounding moves.
    with torch.autocast(device, torch.float16, enabled=autocast), torch.no_grad():
        report = epifuse.fuse(block)
        assert_exact(block(x), original(x))
        assert "SwiGLU in float16" in str(report)
        report, ran = fuse_and_compare(block, x, exact=False)
    assert not any(site.exact for site in report.fused)
    assert_layers(ran, activated=2, plain=1)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("glu_type", ["atanglu", "softsign_glu"])
def test_every_gradient_of_the_backbone_is_close_and_repeats(device, exact, glu_type):
    channels, frames, dtype = (256, 1041, torch.float16) if device == "cuda" else (64, 70, torch.bfloat16)
    original = LYNXNet2(channels, 64, 2, glu_type).to(device)
    model, inputs = copy.deepcopy(original), denoising_batch(64, 6, frames, device, seed=0)[0]
    epifuse.fuse(model, exact=exact)
    with torch.autocast(device, dtype), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        with runs() as ran:
            actual = results(model, *inputs)
        assert_exact(results(model, *inputs), actual)
        expected = results(original, *inputs)
    ran["elementwise"] -= 2 * (exact and device == "cuda")  # the biases of cuDNN's convolutions
    assert_layers(ran, activated=5, plain=3)
    if exact and device == "cuda":
        assert_exact(actual[0], expected[0])
    assert_close(actual, expected, results(original.double(), *(each.double() for each in inputs)))


@pytest.mark.parametrize("dim", [4, 129, 384, 1024])
def test_the_sinusoid_has_eagers_bits(device, dim):
    times = 1000 * torch.rand(200, device=device)
    for t in (times, times.half(), times.long()):
        model = SinusoidalPosEmb(dim)
        expected = model(t)
        report = epifuse.fuse(model)
        with runs("timestep_embedding"):
            actual = model(t)
        assert replacements(report) == [f"timestep_embedding(dim {dim // 2 * 2})"]
        if device == "cuda":
            assert_exact(actual, expected)
        else:
            torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    assert_exact(model(times[:, None]), SinusoidalPosEmb(dim)(times[:, None]))


def test_the_sinusoid_has_eagers_frequencies_at_every_width():
    t = torch.ones(1, requires_grad=True)  # which takes the definition
    for half in range(2, 2050):
        assert_exact(
            runtime.embedded(t, half, False, -math.log(10000) / (half - 1), 1, 1), SinusoidalPosEmb(2 * half)(t)
        )


@pytest.mark.parametrize("glu_type", ["atanglu", "swiglu", "softsign_glu"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("exact", [True, False])
def test_diffsingers_own_runs_our_kernels_in_every_block(device, glu_type, training, exact):
    source = checkout("DIFFSINGER")
    if glu_type not in (source / "modules/backbones/lynxnet2.py").read_text(encoding="utf-8"):
        pytest.skip(f"this DiffSinger has no {glu_type}")
    model = checkouts.lynxnet2(source, 256, 64, glu_type, layers=3).to(device).train(training)
    with torch.autocast(device, torch.float16), torch.set_grad_enabled(training):
        report, ran = fuse_and_compare(model, *denoising_batch(64, 4, 200, device, seed=0)[0], exact=exact)
    gates = [part for each in replacements(report) for part in each.split(",") if "gate" in part]
    assert len(gates) == 6, report
    assert ran["linear"] + ran["elementwise"] >= 6
    assert not training or ran["linear_backward"] + ran["elementwise_backward"] >= 6
    assert exact or device == "cpu" or ran["norm_conv1d"] >= 3


@pytest.mark.slow
def test_training_follows_the_eager_loss_curve(device):
    size = dataclasses.replace(demo.ACOUSTIC, channels=256, batch=8, frames=500) if device == "cuda" else demo.SMALL
    runs_by_title = demo.compare(dataclasses.replace(size, lengths=size.steps))
    eager = torch.tensor(runs_by_title.pop("eager").losses)
    assert eager[-5:].mean() < 0.8 * eager[0]
    for run in runs_by_title.values():
        assert run.route != "reference"
        torch.testing.assert_close(torch.tensor(run.losses), eager, rtol=0.01, atol=0)
