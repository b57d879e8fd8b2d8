"""What the pass rewrites, and what it must not. Most of these run the graph as it is, which is quick."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from epifuse._cli.lynxnet2 import LYNXNet2Block
from epifuse.compiler import record
from models import GatedMLP, compile_and_compare, module_of, swiglu, swoosh
from support import assert_layers, randn


class Heads(nn.Module):
    def __init__(self, *widths, bias=True):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(32, width, bias or index != 1) for index, width in enumerate(widths))

    def forward(self, x):
        return torch.cat([head(x).view(-1) for head in self.heads])


@pytest.mark.parametrize("shape", [(32,), (5, 32), (2, 5, 32), (2, 2, 5, 32)], ids=str)
@pytest.mark.parametrize("widths", [(192, 16), (8,) * 10], ids=len)
def test_a_list_of_linears_merges_once(device, shape, widths):
    log, _ = compile_and_compare(Heads(*widths, bias=False).to(device), randn(*shape, device=device))
    assert log.rewrites == {"multi_linear": 1}


@pytest.mark.hopper
@pytest.mark.parametrize("inductor", [False, True])
def test_merged_linears_take_one_launch(inductor):
    x = randn(4, 2048, 32, device="cuda", dtype=torch.bfloat16)
    _, ran = compile_and_compare(Heads(192, 16, 64).to("cuda", x.dtype), x, inductor=inductor)
    assert ran["multi_linear"] == 1


def spellings(self, x):
    return self.a(x) + F.linear(x, self.b.weight) * torch._C._nn.linear(x, weight=self.b.weight, bias=self.a.bias)


def edited(self, x):
    x = x.clone()
    first = F.linear(x, self.a.weight.detach())
    x.mul_(2)
    return first + self.b(x)


def edited_through_a_view(self, x):
    x = x.clone()
    row = x[0]
    first = F.linear(x, self.a.weight.detach())
    F.leaky_relu(row, 0.1, True)
    return first + self.b(x)


def residual_in_place(self, x):
    x = x * self.out.bias
    x += F.gelu(F.linear(x, self.out.weight.detach()))
    return x


def biased_input_edited(self, x):
    x = x * self.out.bias
    x += F.relu(x + self.out.bias)
    return x


def gate_edited(self, x):
    gate = x * self.out.bias
    gate += x * gate.sigmoid()
    return gate


def weight_edited(self, x):
    weight = self.b.weight.clone()
    first = self.a(x)
    weight[0] = 0
    return first + F.linear(x, weight)


def unused(self, x):
    self.b(x)
    return self.a(x)


def detached(self, x):
    return self.a(x) + self.b(x).detach()


def one_without_grad(self, x):
    with torch.no_grad():
        first = self.a(x)
    return first + self.b(x)


def one_under_autocast(self, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        first = self.a(x)
    return first + self.b(x)


class Balancer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def chain(self, x):
    return self.out(F.gelu(self.out(swiglu(self.a(x)))))


def planar_bias(self, x):
    value, gate = (x.view(3, 32, 3, 3) + self.out.bias.view(1, -1, 1, 1)).chunk(2, 1)
    return value * F.silu(gate)


def sum_edited(self, x):
    x = x.clone()
    total = x + self.out.bias
    x.zero_()
    return F.silu(total) + x


# The forward, its rewrites, and a word of the near miss.
GRAPHS = {
    "three spellings": (spellings, {"multi_linear": 1}, None),
    "x edited": (edited, {}, "may edit"),
    "x edited through a view": (edited_through_a_view, {}, "may edit"),
    "residual in place": (residual_in_place, {"linear": 1}, None),
    "biased input edited": (biased_input_edited, {"activate": 1}, None),
    "gate edited": (gate_edited, {"glu": 1}, None),
    "weight edited": (weight_edited, {}, "may edit"),
    "weight made later": (lambda self, x: self.a(x) + F.linear(x, 2 * self.b.weight), {}, "made after"),
    "one unused": (unused, {}, None),
    "one detached": (detached, {}, "one of them and not the other"),
    "one without grad": (one_without_grad, {}, "change a mode"),
    "one under autocast": (one_under_autocast, {}, "change a mode"),
    "two inputs": (lambda self, x: self.a(x) + self.b(x + 1), {}, None),
    "vector weight": (lambda self, x: F.linear(x, self.out.bias).relu() + F.linear(x, self.out.bias), {}, None),
    "linear and activation": (lambda self, x: F.gelu(self.a(x), approximate="tanh"), {"linear": 1}, None),
    "split and gate": (lambda self, x: swiglu(self.a(x)), {"linear_glu": 1}, None),
    "sliced gate": (
        lambda self, x: (lambda z: F.silu(z[:, :, :32]) * z[:, :, 32:])(self.a(x)),
        {"linear_glu": 1},
        None,
    ),
    "gate and up": (lambda self, x: F.silu(self.a(x)) * self.b(x), {"linear_glu": 1}, None),
    "chain": (chain, {"mlp": 1}, None),
    "checkpointed": (lambda self, x: checkpoint(chain, self, x, use_reentrant=False), {"mlp": 1}, None),
    "bias and activation": (lambda self, x: F.silu(x + self.out.bias), {"activate": 1}, None),
    "planar bias and gate": (planar_bias, {"glu": 1}, None),
    "residual and activation": (lambda self, x: F.silu(x + self.out(x)), {}, None),
    "sum's input edited": (sum_edited, {}, None),
    "gate alone": (lambda self, x: swiglu(x), {"glu": 1}, None),
    "swoosh": (lambda self, x: swoosh(x), {"activate": 1}, None),
    "broadcast gate": (lambda self, x: x * torch.sigmoid(x[:1]), {}, "differ in shape"),
    "sum used twice": (lambda self, x: (lambda z: F.gelu(z) + z)(self.a(x)), {}, "used elsewhere"),
    "balancer": (lambda self, x: swoosh(Balancer.apply(self.a(x))), {"activate": 1}, None),
    "not exact": (lambda self, x: F.glu(self.a(x)), {}, "round differently"),
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_graphs(device, graph):
    forward, rewrites, miss = GRAPHS[graph]
    # With no gradient, a GPU would run these in generated kernels.
    x = randn(3, 9, 32, device=device).requires_grad_(graph in ("gate alone", "swoosh", "broadcast gate"))
    log, ran = compile_and_compare(module_of(forward).to(device), x)
    assert log.rewrites == rewrites
    assert miss is None or miss in str(log)
    assert bool(ran["elementwise"]) == bool(set(rewrites) - {"multi_linear"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "graph",
    ["three spellings", "x edited", "one unused", "gate edited", "chain", "checkpointed", "planar bias and gate"],
)
def test_graphs_under_inductor(device, graph):
    forward, rewrites, _ = GRAPHS[graph]
    log, ran = compile_and_compare(module_of(forward).to(device), randn(3, 9, 32, device=device), inductor=True)
    assert log.rewrites == rewrites
    assert bool(ran["elementwise"]) == bool(set(rewrites) - {"multi_linear"})


def joined(self, x):
    first = F.gelu(self.a(x))
    return F.linear(torch.cat([x[..., :8], first, x[..., 8:24].sin()], dim=2), x.new_ones(4, 88))


def joined_after_an_edit(self, x):
    weight = self.a.weight.clone()
    first = F.gelu(F.linear(x, weight))
    weight[0] = 0
    return F.linear(torch.cat([first, x], -1), x.new_ones(4, 96))


def joined_with(parts, width, dim=-1):
    return lambda self, x: F.linear(torch.cat(parts(F.gelu(self.a(x)), x), dim), x.new_ones(4, width))


# The forward, and how many neighbours our kernel copies. With none, the concatenation is left as it is.
CONCATENATIONS = {
    "between two": (joined, 2),
    "odd neighbour": (joined_with(lambda y, x: (x[..., :3], y), 67), 1),
    "weight edited": (joined_after_an_edit, 0),
    "given twice": (joined_with(lambda y, x: [y, y], 128), 0),
    "used elsewhere": (joined_with(lambda y, x: [y, y[..., :8]], 72), 0),
    "a small part": (joined_with(lambda y, x: [y, x, x, x], 160), 0),
    "another axis": (joined_with(lambda y, x: [y, x.repeat(1, 1, 2)], 64, dim=0), 0),
    "another dtype": (
        lambda self, x: F.linear(torch.cat([self.a(x).relu(), x.float()], 2), x.new_ones(4, 96).float()),
        0,
    ),
}


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CONCATENATIONS)
def test_a_result_is_written_into_its_concatenation(device, case, inductor):
    forward, copies = CONCATENATIONS[case]
    model, x = module_of(forward).to(device, torch.bfloat16), randn(3, 9, 32, device=device, dtype=torch.bfloat16)
    with torch.no_grad():
        log, ran = compile_and_compare(model, x, inductor=inductor)
    assert log.rewrites == {"linear": 1}
    assert ran["linear"] + ran["elementwise"] == 1 + copies


@pytest.mark.parametrize("autocast", [False, True])
def test_a_concatenation_that_needs_a_gradient_or_is_promoted_is_left(device, autocast):
    with torch.autocast(device, torch.bfloat16, enabled=autocast), torch.set_grad_enabled(not autocast):
        _, ran = compile_and_compare(module_of(joined).to(device), randn(3, 9, 32, device=device))
    assert ran["linear"] + ran["elementwise"] == 1


def test_merged_results_have_eagers_strides(device):
    model, x = module_of(lambda self, x: (self.a(x), self.out(x))).to(device), randn(3, 9, 32, device=device)
    with record() as log, torch.no_grad():
        merged = torch.compile(model, backend="epifuse", options={"inductor": False})(x)
    assert log.rewrites == {"multi_linear": 1}
    assert [y.stride() for y in merged] == [y.stride() for y in model(x)]


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_flux_block(device, inductor):
    from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock

    block = FluxSingleTransformerBlock(64, 2, 32).to(device, torch.bfloat16)
    inputs = [randn(*shape, device=device, dtype=torch.bfloat16) for shape in ((2, 50, 64), (2, 14, 64), (2, 64))]
    log, ran = compile_and_compare(block, *inputs, inductor=inductor)
    assert log.rewrites == {"multi_linear": 1, "linear": 1}
    assert ran["linear"] + ran["elementwise"] == 1
    with torch.autocast(device, torch.bfloat16, enabled=not inductor), torch.no_grad():
        _, ran = compile_and_compare(block, *inputs, inductor=inductor)
    assert ran["linear"] + ran["elementwise"] == 2  # and the copy of the attention's result


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_llama(device, inductor):
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=2,
        vocab_size=50,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16)
    log, ran = compile_and_compare(
        model, torch.randint(50, (2, 40), device=device), inductor=inductor, return_dict=False
    )
    assert log.rewrites == {"multi_linear": 2, "mlp": 2}
    assert_layers(ran, activated=2, plain=2)


@pytest.mark.slow
def test_lynxnet2_under_inductor_gets_the_convolution(device):
    block = LYNXNet2Block(64).to(device).eval()
    with torch.autocast(device, torch.bfloat16):
        log, ran = compile_and_compare(block, randn(2, 50, 64, device=device), inductor=True)
    assert log.rewrites == {"norm_conv1d": 1, "mlp": 1}
    assert ran["norm_conv1d_backward"] == (device == "cuda")


def test_options_that_need_inductor_are_refused_without_it():
    with pytest.raises(Exception, match="max_autotune, which need Inductor"):
        torch.compile(GatedMLP(), backend="epifuse", options={"inductor": False, "max_autotune": True})(torch.ones(32))
