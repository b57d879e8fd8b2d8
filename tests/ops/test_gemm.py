"""Our GEMM, forced, on each loop and with each tiling. Hopper runs them all, and its cuBLAS has their bits."""

import pytest
import torch

import epifuse
from epifuse import Layer
from epifuse._compare import every_value
from epifuse._ops import routing
from support import (
    TILINGS,
    assert_exact,
    check,
    differentiate,
    eager,
    every_activation,
    every_half,
    every_loop,
    every_tiling,
    forced_tiling,
    layer,
    poison,
    randn,
    runs,
)

pytestmark = pytest.mark.hopper

RAGGED = [(333, 72, 40), (1000, 520, 264), (129, 8, 8), (1, 1096, 72), (13, 136, 4104), (20011, 200, 392)]


@every_activation
@every_half
def test_eagers_bits_for_every_tiling(activation, dtype):
    for m, k, n in RAGGED:
        x, (weight, bias) = randn(m, k, device="cuda", dtype=dtype, scale=2), layer(2 * n, k, "cuda", dtype)
        for function in (epifuse.linear, epifuse.linear_glu):
            expected = eager(function, x, weight, bias, activation=activation)
            for tiling in TILINGS:
                poison("cuda")
                with forced_tiling(tiling), runs("linear"):
                    assert_exact(function(x, weight, bias, activation=activation), expected)


@every_activation
@every_half
@every_loop
def test_every_gate_value_through_the_epilogue(loop, activation, dtype):
    gates = every_value(dtype, "cuda")
    x = torch.zeros(len(gates), 16, device="cuda", dtype=dtype)
    x[:, 0] = gates
    # The gate is x's first column, and the value is its bias.
    weight, bias = torch.zeros(32, 16, device="cuda", dtype=dtype), torch.zeros(32, device="cuda", dtype=dtype)
    weight[16:, 0], bias[:16] = 1, randn(16, device="cuda", dtype=dtype)
    for function in (epifuse.linear, epifuse.linear_glu):
        expected = eager(function, x, weight, bias, activation=activation)
        with epifuse.route(loop), runs("linear"):
            assert_exact(function(x, weight, bias, activation=activation), expected, gates[:, None].expand_as(expected))


@every_tiling
@every_half
@pytest.mark.parametrize("options", [{}, {"gate_first": True, "clamp": 0.7}, {"value_activation": "softsign"}], ids=str)
def test_training(tiling, dtype, options):
    x, (weight, bias) = randn(3, 333, 136, device="cuda", dtype=dtype), layer(400, 136, "cuda", dtype)
    with forced_tiling(tiling):
        check(lambda *args: epifuse.linear_glu(*args, activation="softsign", **options), (x, weight, bias), "linear")
        check(lambda x, w: epifuse.linear_glu(x, w.chunk(2), activation="silu", **options), (x, weight), "linear")
        check(lambda *args: epifuse.linear(*args, activation="gelu"), (x, weight, bias), "linear")


@every_tiling
def test_late_bias(tiling):
    x = randn(3, 136, 333, device="cuda", dtype=torch.float16).transpose(1, 2)
    with forced_tiling(tiling):
        check(
            lambda *args: epifuse.linear_glu(*args, activation="atan"), (x, *layer(400, 136, "cuda", x.dtype)), "linear"
        )


@every_half
@pytest.mark.parametrize("bias", [None, 0.0, -0.0])
@pytest.mark.parametrize("shape", [(512, 64, 128), (4096, 1024, 1024), (300, 72, 40)], ids=str)
@every_loop
def test_signed_zeros(loop, dtype, bias, shape):
    m, k, n = shape
    x, weight = torch.zeros(m, k, device="cuda", dtype=dtype), -randn(n, k, device="cuda", dtype=dtype).abs()
    x[::2, 0] = 1e-30  # products that underflow in bfloat16
    weight[::2] *= 1e-20
    bias = None if bias is None else torch.full((n,), bias, device="cuda", dtype=dtype)
    with epifuse.route(loop), runs("linear"):
        assert_exact(
            epifuse.linear(x, weight, bias, activation="tanh"), torch.nn.functional.linear(x, weight, bias).tanh()
        )


@every_activation
@every_half
@pytest.mark.parametrize(
    "options", [{}, {"gated": True}, {"gated": True, "clamp": 0.7, "value_activation": "softsign"}], ids=str
)
@pytest.mark.parametrize("rows", [777, 75])
@every_loop
def test_fused_backward(loop, activation, dtype, options, rows):
    width = 200 if options else 400
    inputs = (
        randn(rows, 72, device="cuda", dtype=dtype),
        *layer(400, 72, "cuda", dtype),
        layer(136, width, "cuda", dtype)[0],
    )

    def function(x, *p):
        return epifuse.mlp(x, [Layer(*p[:2], activation=activation, **options), Layer(*p[2:])])

    poison("cuda")
    with epifuse.route(loop):
        check(function, inputs, "linear_backward", never=["elementwise_backward"])


@every_tiling
@every_half
@pytest.mark.parametrize("gated", [False, True])
def test_backward_with_each_tiling(tiling, dtype, gated):
    first, (second, _) = layer(400, 72, "cuda", dtype), layer(200, 200 if gated else 400, "cuda", dtype)

    def function(x, *p):
        return epifuse.mlp(x, [Layer(*p[:2], activation="silu", gated=gated), Layer(p[2])])

    poison("cuda")
    with forced_tiling(tiling):
        kernels = "linear_backward", *["ampere"] * (tiling[0] == "ampere")
        check(function, (randn(777, 72, device="cuda", dtype=dtype), *first, second), *kernels)


@every_tiling
@every_half
@pytest.mark.parametrize("widths", [(192, 16), (8, 520, 64, 72, 264), (40,) * 53], ids=len)
def test_multi_linear(tiling, dtype, widths):
    weights, biases = zip(*(layer(width, 136, "cuda", dtype) for width in widths), strict=True)
    inputs = (randn(3, 1111, 136, device="cuda", dtype=dtype), weights, (None, *biases[1:]))
    poison("cuda")
    with forced_tiling(tiling):
        check(epifuse.multi_linear, inputs, "multi_linear")


@every_tiling
def test_ten_thousand_repeats_beside_a_busy_stream(tiling):
    dtype = torch.bfloat16
    x, (weight, bias) = randn(9000, 200, device="cuda", dtype=dtype), layer(528, 200, "cuda", dtype)
    kernels = {
        "gated": lambda: [epifuse.linear_glu(x, weight, bias, activation="silu")],
        "plain": lambda: [epifuse.linear(x, weight, bias, activation="silu")],
        "multi": lambda: epifuse.multi_linear(x, weight.chunk(2), bias.chunk(2)),
    }
    if tiling in (("hopper", 0), ("ampere", 0), ("ampere", 1), ("ampere", 6)):  # these give each tiling of backward
        grad, sums = (randn(9000, width, device="cuda", dtype=dtype) for width in (528, 400))

        def backward(form, sums):
            """Of a layer with this epilogue and these pre-activations, which `weight` follows."""
            first, first_bias = layer(sums.shape[1], 200, "cuda", dtype)
            chain = ([first, None, first_bias, None, weight, None, None, None], [form, 0], [float("inf")] * 2)
            needed = [1, 0, 0, 1, 0, 1, 0, 0, 0]
            return lambda: torch.ops.epifuse.mlp_backward(grad, [sums], x, *chain, routing.forced.code, needed, False)

        kernels["gated backward"] = backward(1 << 16 | 2, sums)
        kernels["plain backward"] = backward(2, sums[:, :200])

    busy, noise = torch.cuda.Stream(), torch.randn(2**21, device="cuda")
    for name, kernel in kernels.items():
        with forced_tiling(tiling), runs(never=["elementwise", "elementwise_backward"]):
            expected, differences = kernel(), torch.zeros((), dtype=torch.bool, device="cuda")
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                for _ in range(20):
                    for actual, wanted in zip(kernel(), expected, strict=True):
                        differences |= (actual != wanted).any()
        for _ in range(500):
            graph.replay()
            with torch.cuda.stream(busy):
                for _ in range(10):
                    noise.sin_()
        assert not differences, name


def test_the_route_does_not_depend_on_grad_mode():
    inputs = (randn(4096, 512, device="cuda", dtype=torch.bfloat16), *layer(1024, 512, "cuda", torch.bfloat16))
    with runs("linear"):
        trained, _ = differentiate(lambda *args: epifuse.linear_glu(*args, activation="silu"), inputs)
    with runs("linear"), torch.inference_mode():
        assert_exact([epifuse.linear_glu(*inputs, activation="silu")], trained)


@every_half
@pytest.mark.parametrize(("rows", "launches"), [(1, 2), (300, 2), (2000, 2), (40000, 1)])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_plain_layer_takes_our_kernel_where_the_host_is_the_limit(dtype, rows, launches, autocast):
    given = torch.float32 if autocast else dtype
    x, first, last = randn(rows, 512, device="cuda", dtype=given), *(layer(n, 512, "cuda", given) for n in (1024, 520))
    layers = [Layer(*first, activation="atan", gated=True), Layer(*last)]
    with torch.autocast("cuda", dtype, enabled=autocast), runs(never=["elementwise"]) as ran:
        assert_exact(epifuse.mlp(x, layers), eager(epifuse.mlp, x, layers))
    assert ran["linear"] == launches


def test_half_accumulation_takes_portable(set_backend):
    inputs = (randn(4096, 512, device="cuda", dtype=torch.float16), *layer(1024, 512, "cuda", torch.float16))
    set_backend(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    with runs("elementwise", never=["linear"]):
        assert_exact(epifuse.linear(*inputs, activation="silu"), eager(epifuse.linear, *inputs, activation="silu"))


@pytest.mark.parametrize(
    ("k", "dtype", "reason"), [(12, torch.float16, "multiple of 8"), (16, torch.float32, "float16 or bfloat16")]
)
@every_loop
def test_forcing_what_it_cannot_run_raises(loop, k, dtype, reason):
    with epifuse.route(loop), pytest.raises(ValueError, match=reason):
        epifuse.linear(randn(64, k, device="cuda", dtype=dtype), *layer(16, k, "cuda", dtype), activation="silu")
