import pytest
import torch

import epifuse
from epifuse import Layer
from support import (
    assert_close,
    assert_exact,
    check,
    differentiate,
    eager,
    every_activation,
    every_float,
    layer,
    misaligned,
    randn,
    runs,
)

PORTABLE = ("elementwise", "elementwise_backward")


@pytest.fixture(autouse=True)
def portable():
    with epifuse.route("portable"):
        yield


@every_activation
@every_float
def test_promises(device, activation, dtype):
    inputs = (randn(3, 50, 64, device=device, dtype=dtype), *layer(96, 64, device, dtype))
    check(lambda *args: epifuse.linear_glu(*args, activation=activation), inputs, *PORTABLE, never=["linear"])
    kernels = () if activation == "identity" else PORTABLE
    check(lambda *args: epifuse.linear(*args, activation=activation), inputs, *kernels, never=["linear"])


@pytest.mark.parametrize("biases", ["pair", "packed", "gate only", "none"])
def test_separate_weights(device, biases):
    value, value_bias, gate, gate_bias = *layer(48, 64, device, torch.bfloat16), *layer(48, 64, device, torch.bfloat16)
    bias = {
        "pair": (value_bias, gate_bias),
        "packed": torch.cat([value_bias, gate_bias]),
        "gate only": (None, gate_bias),
    }
    inputs = (randn(150, 64, device=device, dtype=torch.bfloat16), (value, gate), bias.get(biases))
    check(lambda *args: epifuse.linear_glu(*args, activation="silu"), inputs, *PORTABLE)


@pytest.mark.parametrize(("k", "n"), [(1, 1), (7, 3), (68, 12), (16, 3420)])
def test_odd_sizes(device, k, n):
    inputs = (randn(9, k, device=device, dtype=torch.float16), *layer(2 * n, k, device, torch.float16))
    with epifuse.route("auto"):
        check(lambda *args: epifuse.linear_glu(*args, activation="atan"), inputs, *PORTABLE)


@pytest.mark.parametrize("shape", [(0, 16), (2, 0, 16), (16,), (4, 0)], ids=str)
def test_empty_and_one_dimensional(device, shape):
    inputs = (randn(*shape, device=device, dtype=torch.bfloat16), *layer(32, shape[-1], device, torch.bfloat16))
    with epifuse.route("auto"):
        check(lambda *args: epifuse.linear_glu(*args, activation="silu"), inputs)


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("offset", [1, 4])
def test_misaligned(device, operand, offset):
    inputs = [randn(300, 64, device=device, dtype=torch.bfloat16), *layer(128, 64, device, torch.bfloat16)]
    inputs[operand] = misaligned(inputs[operand], offset)
    with epifuse.route("auto"):
        check(lambda *args: epifuse.linear_glu(*args, activation="silu"), inputs)


STRIDED = {
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "one transposed": lambda x: x[:1].transpose(1, 2).contiguous().transpose(1, 2),
    "time first": lambda x: x.transpose(0, 1),
    "later steps": lambda x: x[:, 10:],
    "columns": lambda x: torch.cat([x, x], -1)[..., :128],
    "every other": lambda x: torch.cat([x, x], -1)[..., ::2],
    "transposed matrix": lambda x: x[0].t().contiguous().t(),
    "matrix columns": lambda x: torch.cat([x[0], x[0]], -1)[:, 8:136],
}


@pytest.mark.parametrize("arrangement", STRIDED)
@pytest.mark.parametrize("frozen", [False, True])
def test_strided_input(device, arrangement, frozen):
    x = STRIDED[arrangement](randn(3, 333, 128, device=device, dtype=torch.bfloat16))
    weight, bias = layer(256, 128, device, torch.bfloat16)

    def function(x, weight, bias):
        return epifuse.linear_glu(x, weight.detach() if frozen else weight, bias, activation="softsign")

    with epifuse.route("auto"):
        if frozen:
            check(lambda x: function(x, weight.to(x.dtype), bias.to(x.dtype)), [x])
        else:
            check(function, (x, weight, bias))


@pytest.mark.parametrize("arrangement", ["contiguous", *STRIDED])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_autocast_keeps_eagers_bits_in_every_grad_mode(device, arrangement, mode, x_dtype):
    x = STRIDED.get(arrangement, torch.clone)(randn(3, 333, 128, device=device, dtype=x_dtype))
    weight, bias = (tensor.requires_grad_() for tensor in layer(256, 128, device, torch.float32))
    with epifuse.route("auto"), mode(), torch.autocast(device, torch.bfloat16):
        expected = torch.nn.functional.linear(x, weight, bias).relu()
        with runs() as ran:
            assert_exact(epifuse.linear(x, weight, bias, activation="relu"), expected)
    assert ran


def lynxnet(x, *p):
    return epifuse.mlp(
        x, [Layer(*p[:2], activation="atan", gated=True), Layer(*p[2:4], activation="atan", gated=True), Layer(*p[4:])]
    )


def llama(x, up, gate, down):
    return epifuse.mlp(x, [Layer((up, gate), activation="silu", gated=True), Layer(down)])


def gelu(x, *p):
    return epifuse.mlp(x, [Layer(*p[:2], activation="gelu"), Layer(*p[2:])])


def mixed(x, *p):
    pair = Layer((p[2], p[4]), (p[3], p[5]), activation="softsign", gated=True, value_activation="softsign")
    return epifuse.mlp(x, [Layer(*p[:2]), pair, Layer(*p[6:], activation="tanh")])


CHAINS = {
    lynxnet: [(272, 72), (272, 136), (72, 136)],
    llama: [(200, 72), (200, 72), (72, 200)],
    gelu: [(264, 72), (72, 264)],
    mixed: [(80, 72), (136, 80), (136, 80), (64, 136)],
}


def chain_inputs(chain, device, dtype):
    parameters = [tensor for shape in CHAINS[chain] for tensor in layer(*shape, device, dtype)]
    return randn(3, 111, 72, device=device, dtype=dtype), *parameters[:: 2 if chain is llama else 1]


@every_float
@pytest.mark.parametrize("chain", CHAINS)
def test_chains(device, dtype, chain):
    check(chain, chain_inputs(chain, device, dtype), *PORTABLE, never=["linear", "linear_backward"])


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("loop", ["hopper", "ampere"])
def test_chains_on_our_gemm(loop, dtype, chain):
    inputs = chain_inputs(chain, "cuda", dtype)
    with epifuse.route(loop):
        check(chain, inputs, "linear", "linear_backward", never=["elementwise"])
        with runs() as ran:
            differentiate(chain, inputs)
    # What is left is a plain last layer's bias; in `mixed`, the last activation and what precedes separate weights.
    assert ran["elementwise_backward"] == {lynxnet: 1, llama: 0, gelu: 1, mixed: 2}[chain]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_float32_chains_under_autocast(device, dtype, chain, create_graph):
    def function(*inputs):
        with torch.autocast(device, dtype):
            y = chain(*inputs)
        if create_graph and y.requires_grad:
            y = y + 0 * torch.autograd.grad(y.sum(), inputs[0], create_graph=True)[0].sum().to(y.dtype)
        return y

    inputs = chain_inputs(chain, device, torch.float32)
    with epifuse.route("auto"), runs() as ran:
        results, grads = differentiate(function, inputs)
    eager_results, eager_grads = eager(differentiate, function, inputs)
    assert ran
    if device == "cuda":
        assert_exact(results, eager_results)
    assert_close(grads, eager_grads, eager(differentiate, function, inputs, torch.float64)[1])


def test_a_chain_saves_only_its_input_and_pre_activations(device):
    inputs = [tensor.requires_grad_() for tensor in chain_inputs(lynxnet, device, torch.float32)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        lynxnet(*inputs)
    assert [tensor.shape[-1] for tensor in saved if tensor.dim() == 3] == [72, 272, 272]


@pytest.mark.parametrize("trained", range(7))
def test_only_what_is_needed_is_differentiated(device, trained):
    inputs = chain_inputs(lynxnet, device, torch.float32)
    inputs[trained].requires_grad_()
    with runs() as ran:
        (grad,) = torch.autograd.grad(lynxnet(*inputs).sum(), inputs[trained])
    assert ran["elementwise_backward"] == [2, 2, 2, 1, 1, 0, 1][trained]  # the last is the plain layer's bias
    torch.testing.assert_close(
        grad, torch.autograd.grad(eager(lynxnet, *inputs).sum(), inputs[trained])[0], rtol=1e-4, atol=1e-4
    )


@every_float
def test_multi_linear(device, dtype):
    weights, biases = zip(*(layer(width, 64, device, dtype) for width in (192, 16, 3)), strict=True)
    x = randn(2, 77, 64, device=device, dtype=dtype)
    check(epifuse.multi_linear, (x, weights, (biases[0], None, biases[2])))
    assert all(y.is_contiguous() for y in epifuse.multi_linear(x, weights))


def test_an_unused_layer_gets_no_gradient(device):
    weights = [layer(8, 8, device, torch.float32)[0].requires_grad_() for _ in range(2)]
    x = randn(4, 8, device=device)
    epifuse.multi_linear(x, weights)[0].sum().backward()
    assert weights[1].grad is None
    torch.testing.assert_close(weights[0].grad, x.sum(0).expand(8, 8))


def test_no_layers():
    assert epifuse.multi_linear(torch.ones(2, 2), []) == ()


def test_reference_is_plain_pytorch():
    x, (weight, bias) = torch.randn(5, 8), layer(6, 8, "cpu", torch.float32)
    gate, value = torch.nn.functional.linear(x, weight, bias).chunk(2, -1)
    expected = (torch.nn.functional.softsign(value) * gate.atan()).clamp(-0.25, 0.25)
    options = {"activation": "atan", "gate_first": True, "value_activation": "softsign", "clamp": 0.25}
    with runs(never=PORTABLE):
        assert_exact(eager(epifuse.linear_glu, x, weight, bias, **options), expected)
