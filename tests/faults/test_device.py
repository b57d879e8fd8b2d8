"""Streams, graphs, threads and sizes past 32 bits."""

import textwrap

import pytest
import torch

import epifuse
from operations import every_operation
from support import assert_exact, eager, every_loop, layer, randn, run_python, runs

pytestmark = pytest.mark.gpu


def both_ways(operation, inputs):
    y = operation(*inputs)
    return y.detach(), *torch.autograd.grad(y, inputs, torch.ones_like(y))


@every_operation
def test_a_side_stream_with_no_sync(operation):
    inputs = operation.inputs("cuda", torch.bfloat16, length=3000)
    expected = both_ways(operation, inputs)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)  # a kernel on another stream would read the copies too early
            actual = both_ways(operation, [x.detach().clone().requires_grad_() for x in inputs])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_exact(actual, expected)


@every_operation
def test_graph_capture_of_a_new_shape(operation):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        both_ways(operation, operation.inputs("cuda", torch.float16))  # cuBLAS cannot start up inside a capture
        inputs = operation.inputs("cuda", torch.float16, length=4321)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream), runs() as ran:
        captured = both_ways(operation, inputs)
    with torch.no_grad():
        inputs[0].normal_()
    graph.replay()
    assert ran
    assert_exact(captured, both_ways(operation, [x.detach().requires_grad_() for x in inputs]))


@pytest.mark.slow
def test_threads_from_a_cold_start():
    program = """
        import concurrent.futures, torch, epifuse
        x, w = (torch.randn(n, 256, device="cuda").bfloat16().requires_grad_() for n in (4096, 512))
        torch.empty(2**26, device="cuda")  # later allocations come from the cache, and make no CUDA call

        def step(_):
            y = epifuse.linear_glu(x, w, activation="silu")
            return y, torch.autograd.grad(y, x, y.detach())[0]

        first, *others = concurrent.futures.ThreadPoolExecutor(4).map(step, range(4))
        value, gate = torch.nn.functional.linear(x, w).chunk(2, -1)
        assert torch.equal(first[0], value * torch.nn.functional.silu(gate))
        print(all(torch.equal(a, b) for other in others for a, b in zip(first, other)))
    """
    assert run_python(textwrap.dedent(program)).stdout.strip() == "True"


def test_two_hundred_lengths():
    x, (weight, bias) = randn(20000, 256, device="cuda", dtype=torch.float16), layer(512, 256, "cuda", torch.float16)
    for m in range(7, 20000, 100):
        operands = (x[:m], weight, bias)
        assert_exact(
            epifuse.linear_glu(*operands, activation="atan"), eager(epifuse.linear_glu, *operands, activation="atan")
        )


@pytest.fixture
def huge():
    """[65537, 32768]: more than 2^31 elements."""
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of free GPU memory")
    yield torch.empty(65537, 32768, device="cuda", dtype=torch.bfloat16).normal_()
    torch.cuda.empty_cache()


def test_elementwise_past_32_bits(huge):
    def last_rows(x):
        y = epifuse.glu(x.requires_grad_(), "silu", bias=huge[0].detach())
        return y[-3:].clone(), torch.autograd.grad(y, x, y.detach())[0][-3:].clone()

    assert_exact(last_rows(huge.detach()), last_rows(huge[-3:].clone()))
    assert_exact(epifuse.activate(huge.t(), "silu")[:, -3:], torch.nn.functional.silu(huge[-3:].t()))


@pytest.mark.hopper
@every_loop
def test_products_past_32_bits(huge, loop):
    x, (weight, _) = huge[:, :64], layer(32768, 64, "cuda", huge.dtype)

    def last_rows(x):
        x = x.detach().requires_grad_()
        y = epifuse.mlp(x, [epifuse.Layer(weight, activation="silu"), epifuse.Layer(weight.view(64, -1))])
        return y[-3:], torch.autograd.grad(y, x, y.detach())[0][-3:]

    with epifuse.route(loop), runs("linear", "linear_backward"):
        (y, grad), (y_alone, grad_alone) = last_rows(x), last_rows(x[-3:])
    assert_exact(y, y_alone)
    assert (grad - grad_alone).norm() < 0.01 * grad_alone.norm()  # its last product is cuBLAS's


def test_norm_conv1d_past_32_bits(huge):
    weight = randn(1024, 1, 31, device="cuda", dtype=huge.dtype)

    def last_sequence(x):
        y = epifuse.norm_conv1d(x.requires_grad_(), weight, norm="layer")
        return y[-1].clone(), torch.autograd.grad(y, x, y.detach())[0][-1].clone()

    x = huge.view(-1, 32, 1024)
    assert_exact(last_sequence(x), last_sequence(x[-1:].clone()))
