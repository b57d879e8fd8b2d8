"""Our operators, fused models and the pass, inside PyTorch's own compiler."""

import copy
import math

import pytest
import torch
from torch import nn

import epifuse
from epifuse import Layer
from epifuse._cli.lynxnet2 import LYNXNet2, denoising_batch
from epifuse._ops import routing
from epifuse.compat import k2
from epifuse.compiler import Pass, backend, record
from models import GatedMLP, assert_same, module_of, results
from operations import every_operation
from support import assert_exact, differentiate, eager, layer, randn, runs

GATED_SILU, INF = 1 << 16 | 2, math.inf


def samples(t):
    image = t(2, 8, 3, 4).contiguous(memory_format=torch.channels_last)
    parameters = (t(8, 1, 5), t(8), t(8), None)
    layers = [t(8, 8).t(), None, t(8), None, t(16, 8), None, t(16), None, t(24, 8), None, None, None]
    saved, needed = [t(2, 5, 8), t(2, 5, 16)], [1, *(int(each is not None) for each in layers)]
    logits, targets = t(3, 12289), t(3).abs().long()
    return {
        "elementwise": [
            (image, None, t(8), None, 1, GATED_SILU, INF),
            (t(3, 16)[:, 8:], t(3, 8), None, None, -1, GATED_SILU, 2.0),
            (t(4, 6).t(), None, None, None, 0, 2, INF),
        ],
        "elementwise_out": [(t(3, 8), None, None, None, -1, GATED_SILU, INF, t(3, 4))],
        "elementwise_backward": [(t(2, 4, 3, 4), image, None, t(8), None, 1, GATED_SILU, INF, 5)],
        "mlp": [
            (
                t(2, 8, 5).mT,
                [t(16, 8), None, t(16), None, t(24, 8), None, None, None],
                [GATED_SILU, 0],
                [INF, INF],
                0,
                None,
            ),
            (t(5, 8), [t(16, 8).float(), None, None, None], [2], [INF], 0, torch.bfloat16),
        ],
        "mlp_between": [([t(2, 3, 5).mT], [t(2, 5, 8)], t(2, 5, 8), [t(16, 8), None, None, None], [2], [INF], 0)],
        "mlp_saving": [
            (t(2, 5, 8), [t(16, 8), t(16, 8), None, t(16)], [GATED_SILU], [INF], 0),
            (t(2, 5, 8), layers, [0, GATED_SILU, 0], [INF] * 3, 0),
        ],
        "mlp_backward": [
            (t(2, 5, 24), saved, t(2, 5, 8), layers, [0, GATED_SILU, 0], [INF] * 3, 0, needed, wide)
            for wide in (False, True)
        ],
        "multi_linear": [(t(2, 5, 8), [t(16, 8), t(8, 8)], [None, t(8)], 0)],
        "multi_linear_backward": [
            ([t(2, 5, 16), t(2, 4, 5).mT], t(2, 5, 8), [t(16, 8), t(4, 8)], [1, 0, 1, 1, 0], wide)
            for wide in (False, True)
        ],
        "cast": [([t(8, 4).float(), t(4, 6).float().t(), t(3).float()], torch.bfloat16)],
        "contiguous": [(t(2, 8, 5).mT,)],
        "norm_conv1d": [(t(2, 8, 9).mT, *parameters, 1, 1e-5, torch.bfloat16)],
        "norm_conv1d_backward": [(t(2, 9, 8), None, t(2, 9, 2).float(), t(2, 9, 8), *parameters, 1, 15)],
        "timestep_embedding": [(t(5), 7, True, 0.0, 1.0, 10000.0, torch.float16)],
        "pick_log_probabilities": [(logits, targets, -100, copies) for copies in (False, True)],
        "pick_log_probabilities_backward": [(t(3, 1).float(), logits, targets, t(3, 2).float().abs(), False)],
        "dropout_mask": [(t(3, 8), 0.9, -5, 8, 1)],
        "k2_swoosh": [(t(3, 5).t(), t(1).long(), True, 0.1, True)],
        "k2_swoosh_backward": [(t(3, 5).float(), t(3, 5).abs().byte(), 0.1, torch.bfloat16)],
    }


@pytest.mark.parametrize(
    "name", [name[9:] for name in sorted(torch._C._dispatch_get_all_op_names()) if name.startswith("epifuse::")]
)
def test_opcheck(device, name):
    if device == "cpu" and name.startswith(("norm_conv1d", "dropout_mask", "pick_log_probabilities")):
        pytest.skip("needs a CUDA GPU")
    for arguments in samples(lambda *shape: randn(*shape, device=device, dtype=torch.bfloat16))[name]:
        operator = getattr(torch.ops.epifuse, name).default
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@every_operation
@pytest.mark.parametrize("grad", [False, True])
def test_every_operation_in_one_dynamic_graph(device, operation, grad):
    compiled = torch.compile(operation.function, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (400, 777, 3000):
        inputs = operation.inputs(device, length=length, grad=grad)

        def run(function, inputs=inputs):
            with torch.autocast(device, torch.bfloat16), runs() as ran:
                y = function(*inputs)
            return ran, [y, *(torch.autograd.grad(y, inputs, torch.ones_like(y)) if grad else ())]

        with torch.compiler.set_stance("default" if length == 400 else "fail_on_recompile"):
            (ran, actual), (expected_ran, expected) = run(compiled), run(operation)
        assert ran == expected_ran
        with torch.autocast(device, torch.bfloat16):  # to which a traced backward rounds a float32 weight's gradient
            assert_same(actual, expected)


@every_operation
def test_frozen_parameters_in_one_graph(device, operation):
    x, *parameters = operation.inputs(device, grad=False)

    def gradient(function):
        return torch.autograd.grad(function(x.requires_grad_(), *parameters).square().sum(), x)

    compiled = torch.compile(operation.function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(gradient(compiled), gradient(operation), exact=False)


GIVEN_TWICE = {
    "tied layers": lambda x, w, b: epifuse.mlp(x, [Layer(w, b, activation="gelu"), Layer(w, b)]),
    "both halves": lambda x, w, b: epifuse.glu((x, x), "tanh", bias=(b, b)) @ w,
    "merged twins": lambda x, w, b: torch.mul(*epifuse.multi_linear(x, [w, w], [b, b])),
    "input as weight": lambda x, w, b: x @ epifuse.linear(w, w, b, activation="gelu"),
    "two biases": lambda x, w, b: epifuse.norm_conv1d(x, w[:, None, :3], b, norm="layer", norm_weight=b, norm_bias=b),
}


@pytest.mark.parametrize("case", GIVEN_TWICE)
def test_a_tensor_given_twice_gets_both_gradients(device, case):
    inputs = [each.requires_grad_() for each in (randn(2, 5, 16, device=device), *layer(16, 16, device, torch.float32))]
    compiled = torch.compile(GIVEN_TWICE[case], backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        differentiate(compiled, inputs), eager(differentiate, GIVEN_TWICE[case], inputs), rtol=1e-4, atol=1e-4
    )


def test_a_fused_model_with_tied_weights(device):
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)).to(device)
    model[2].weight, x = model[0].weight, randn(5, 32, device=device)
    expected = results(model, x)
    epifuse.fuse(model)
    with runs("elementwise_backward"):
        assert_same(results(torch.compile(model, backend="aot_eager", fullgraph=True), x), expected)


def test_the_other_functions_have_no_graph_break(device):
    def function(x, t, out):
        epifuse.glu(x.detach(), "silu", out=out)
        return k2.swoosh_l(x), k2.swoosh_r_forward_and_deriv(x), epifuse.timestep_embedding(t, 8), out

    x, t = randn(4, 8, device=device).requires_grad_(), torch.arange(6, device=device).view(2, 3)
    with runs("swoosh", "timestep_embedding", "elementwise"):
        actual = torch.compile(function, backend="aot_eager", fullgraph=True)(x, t, torch.zeros(4, 4, device=device))
    assert_exact(actual, function(x, t, torch.zeros(4, 4, device=device)))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
@pytest.mark.parametrize("how", ["fuse", "backend"])
def test_a_whole_model(device, options, how):
    original = LYNXNet2(64, 16, 1).to(device).train(how == "fuse")
    # Later Inductors recompile PyTorch's own convolution backward for each length, and the CPU has no other.
    without_convolutions = device == "cpu" and "dynamic" in options
    if without_convolutions:
        original = original.residual_layers[0].net[4:].train(how == "fuse")
    model = copy.deepcopy(original)
    if how == "fuse":
        epifuse.fuse(model, exact=False)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if how == "fuse" else "epifuse", **options)
    with runs("elementwise", "elementwise_backward"):
        for step, frames in enumerate((50, 77, 130) if "dynamic" in options else (50, 50, 50)):
            inputs = denoising_batch(16, 3, frames, device, seed=step)[0]
            if without_convolutions:
                inputs = [randn(3, frames, 64, device=device)]
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                torch.compiler.cudagraph_mark_step_begin()
                assert_same(results(compiled, *inputs), results(original, *inputs), exact=False)


def test_a_change_after_compiling_a_fused_model_is_obeyed():
    model, x = GatedMLP(), torch.randn(4, 32)
    epifuse.fuse(model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with runs("elementwise"):
        compiled(x)
    with epifuse.route("reference"), runs(never=["elementwise"]):
        compiled(x)
    model.act = nn.Tanh()
    with runs("elementwise"):
        assert_same([compiled(x)], [model.down(model.gate(x).tanh() * model.up(x))])


@pytest.mark.slow
def test_the_pass_alone_and_no_stale_cache(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model = module_of(lambda self, x: nn.functional.glu(self.a(x)) + self.b(x)[..., :32] * self.out(x)).to(device)
    x = randn(3, 9, 32, device=device)
    for graph_pass, launches in ((None, 0), (Pass(), 1), (Pass(exact=True), 0), (Pass(), 1)):
        torch.compiler.reset()
        with torch._inductor.config.patch(pre_grad_custom_pass=graph_pass), runs() as ran:
            assert_same(results(torch.compile(model, fullgraph=True), x), results(model, x), exact=False)
        assert ran["elementwise"] == launches
    torch.compiler.reset()
    with record() as log, runs("elementwise"):
        torch.compile(model, backend=backend)(x)
    assert log.rewrites == {"linear_glu": 1, "multi_linear": 1}


def test_the_cache_key_follows_the_source_the_options_and_the_route(monkeypatch):
    keys = [Pass().uuid(), Pass(exact=True).uuid()]
    with routing.route("portable"):
        keys.append(Pass().uuid())
    monkeypatch.setattr(epifuse.compiler, "_source_digest", lambda: "another release")
    assert len({*keys, Pass().uuid()}) == 4
