"""Where the GPU, PyTorch or cuBLAS is not a verified one. Eager is made to differ on purpose."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import epifuse
from epifuse import Layer, _native
from epifuse._activations import ACTIVATIONS
from epifuse._compare import every_value
from epifuse._ops import blas, definitions, proofs
from epifuse._program.rules import arithmetic
from models import fuse_and_compare, replacements
from programs import Generated
from support import assert_exact, differentiate, eager, every_half, layer, pretending, randn, runs

pytestmark = pytest.mark.hopper


@pytest.fixture
def products(monkeypatch):
    """The shapes of the trials of cuBLAS. With `differs` set, it sums K in two halves."""

    class Trials(list):
        differs = False

        def linear(self, x, weight, bias):
            self.append((*x.shape, len(weight)))
            if not self.differs:
                return F.linear(x, weight, bias)
            (a, b), (c, d) = x.chunk(2, 1), weight.chunk(2, 1)
            return F.linear(a, c, bias) + F.linear(b, d)

    trials = Trials()
    monkeypatch.setattr(proofs, "F", trials)
    return trials


def gated(m, dtype=torch.bfloat16):
    x, parameters = randn(m, 512, device="cuda", dtype=dtype), layer(1024, 512, "cuda", dtype)
    return functools.partial(epifuse.linear_glu, x, *parameters, activation="silu")


def put_choice(cache, text):
    """Makes every timing on disk say this, as if another process had found it."""
    for file in cache.iterdir():
        key = file.read_bytes().rpartition(b" is ")[0] + b" is "
        if key.startswith(b"the fastest"):
            _native.library.epifuse_write_cached(key, text.encode())
    blas.forget_conditions()


def timings(cache):
    return {file.name: file.stat().st_mtime_ns for file in cache.iterdir() if b"the fastest" in file.read_bytes()}


def test_verified_conditions_need_no_trial(cache, products):
    with runs("linear"):
        gated(5000)()
    assert not products
    assert not timings(cache)


@pytest.mark.parametrize("setting", ["library", "workspace", "reduction", "tunable", "release"])
@pytest.mark.parametrize("differs", [False, True])
def test_other_conditions_try_each_shape_once(cache, products, monkeypatch, set_backend, request, setting, differs):
    gated(5000)()
    if setting == "library":
        request.addfinalizer(lambda: torch.backends.cuda.preferred_blas_library("cublas"))
        torch.backends.cuda.preferred_blas_library("cublaslt")
    elif setting == "reduction":
        set_backend(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False)
    elif setting == "tunable":
        monkeypatch.setitem(blas.BLAS_SETTINGS, "_cuda_tunableop_is_enabled", lambda: True)
    else:  # these are fixed when a process starts
        monkeypatch.setenv("CUBLASLT_WORKSPACE_SIZE", "1") if setting == "workspace" else None
        monkeypatch.setattr(blas, "cublas_version", lambda: 1) if setting == "release" else None
        blas.forget_conditions()
    products.differs = differs
    for m in (5000, 5000, 5003, 5000):
        call = gated(m)
        with runs() as ran:
            assert_exact(call(), eager(call))
        assert ran == {"elementwise" if differs else "linear": 1}
    assert products == [(5000, 512, 1024), (5003, 512, 1024)]


def test_a_trial_that_runs_out_of_memory_is_not_made_again(cache, monkeypatch):
    monkeypatch.setattr(blas, "cublas_version", lambda: 1)
    monkeypatch.setattr(proofs, "_repeated", failing := mock.Mock(side_effect=torch.OutOfMemoryError))
    call = gated(5000)
    for _ in range(2):
        with runs("elementwise", never=["linear"]):
            assert_exact(call(), eager(call))
    assert failing.call_count == 1


def test_a_trial_sees_where_cublas_really_splits_k():
    def matches(m, k, n):
        return proofs._matches_cublas([0, 2, 1, m, k, n, k, k, 0, 0])

    assert [matches(512, 3072, 3072), matches(2048, 3072, 56), matches(96, 8192, 1024)] == [True, False, False]


@pytest.mark.parametrize("capability", [75, 80, 86, 89, 120])
def test_an_unknown_gpu_is_timed_once_for_a_class_of_m(cache, capability):
    calls = [gated(m, torch.float16) for m in (5000, 4100, 8000, 9000)]
    with pretending(capability):
        for call, classes in zip(calls, (1, 1, 1, 2), strict=True):
            with runs() as ran:
                assert_exact(call(), eager(call))
            assert ran in ({"elementwise": 1}, {"linear": 1, "ampere": 1})
            assert len(timings(cache)) == classes
        for tiling in _native.tilings("ampere", capability):
            put_choice(cache, str(tiling))
            before = timings(cache)
            with runs("linear", "ampere"):
                assert_exact(calls[0](), eager(calls[0]))
            assert timings(cache) == before


@every_half
@pytest.mark.parametrize("is_gated", [False, True])
def test_the_choice_changes_no_bit_of_any_gradient(cache, dtype, is_gated):
    first, last = layer(1024, 512, "cuda", dtype), layer(256, 512 if is_gated else 1024, "cuda", dtype)
    inputs = randn(5000, 512, device="cuda", dtype=dtype), *first, *last

    def function(x, *p):
        return epifuse.mlp(x, [Layer(*p[:2], activation="atan", gated=is_gated), Layer(*p[2:])])

    with pretending(86):
        expected = differentiate(function, inputs)
        for choice, kernels in ("-1", ["elementwise_backward"]), ("0", ["linear_backward"]), ("1", ["linear_backward"]):
            put_choice(cache, choice)
            with runs(*kernels):
                assert_exact(differentiate(function, inputs), expected)


def test_nothing_is_timed_or_tried_in_a_graph_capture(cache, products):
    call, graph, stream = gated(5000), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = eager(call)
    with pretending(86), torch.cuda.graph(graph, stream=stream), runs("elementwise", never=["linear"]):
        actual = call()
    graph.replay()
    assert_exact(actual, expected)
    assert not products
    assert not cache.exists()


@pytest.fixture
def other_gelu(cache, monkeypatch):
    """The prebuilt GELU is no longer eager's, as under another `erff`. The generated one still is."""
    compare = proofs._compare

    def with_another(name, *arguments):
        with monkeypatch.context() as patched:
            patched.setitem(ACTIVATIONS, "gelu", lambda x: F.gelu(x).where(x != 3, 0))
            return compare(name, *arguments)

    monkeypatch.setattr(proofs, "_compare", with_another)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("trains", [False, True])
def test_public_functions_take_a_generated_kernel(other_gelu, dtype, trains):
    x, (weight, bias) = randn(4, 600, 256, device="cuda", dtype=dtype), layer(256, 256, "cuda", dtype)
    x.requires_grad_(trains)
    for call in (
        lambda: epifuse.activate(x, "gelu", bias=bias),
        lambda: epifuse.glu(x, "gelu"),
        lambda: epifuse.linear_glu(x, weight, bias, activation="gelu"),
    ):
        with runs("generated", never=["elementwise", "linear"]):
            assert_exact(call(), eager(call))
    with runs("elementwise"):
        epifuse.activate(x, "silu")


def test_fuse_keeps_it_fused(other_gelu):
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 64)).cuda().bfloat16()
    x = randn(2, 50, 64, device="cuda", dtype=torch.bfloat16)
    with torch.no_grad():
        report, ran = fuse_and_compare(copy.deepcopy(model), x)
        assert set(ran) == {"generated"}
        assert "gelu(" in report.plan("")
        assert replacements(fuse_and_compare(model, x, exact=False)[0]) == ["linear(gelu)"]


def test_a_verdict_is_kept_on_disk(cache, monkeypatch):
    x = randn(8, device="cuda")
    epifuse.activate(x, "silu")
    proofs._verdicts.clear()
    monkeypatch.setattr(proofs, "_compare", lambda *_: 1 / 0)
    with runs("elementwise"):
        epifuse.activate(x, "silu")
    with pytest.raises(ZeroDivisionError):
        epifuse.activate(x.half(), "silu")


def test_a_relu_that_keeps_negative_zero(cache, monkeypatch):
    def keeping(x, inplace=False):
        return x.masked_fill(x < 0, 0)

    x = every_value(torch.float16, "cuda")
    with monkeypatch.context() as patched:
        patched.setattr(F, "relu", keeping)
        assert_exact(epifuse.activate(x, "relu"), keeping(x))
    monkeypatch.setattr(arithmetic, "_keeps_negative_zero", lambda _: True)
    generated = Generated(lambda x: F.relu(x) * 2)
    with monkeypatch.context() as patched:
        patched.setattr("epifuse._program.proof._difference", lambda *_: None)
        assert_exact(generated(x), keeping(x) * 2)
    generated = Generated(lambda x: F.relu(x) * 2)  # whose proof must see that this eager does not keep it
    generated.check(randn(4096, device="cuda"), limits=("it does not have eager's bits",))
    assert "does not have eager's bits" in generated.left[0]


def test_an_embedding_that_differs_takes_its_definition(cache, monkeypatch):
    original, t = definitions.timestep_embedding, torch.arange(9.0, device="cuda")
    monkeypatch.setattr(definitions, "timestep_embedding", lambda *arguments: original(*arguments) * 1.5)
    with runs(never=["timestep_embedding"]):
        assert_exact(epifuse.timestep_embedding(t, 64), eager(epifuse.timestep_embedding, t, 64))


@every_half
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((1, 2048), (1, 1)),
        ((1, 2048), (2051, 1)),
        ((1, 2048), (4096, 1)),
        ((1, 1, 2048), (1, 1, 1)),
        ((6, 1, 2048), (2048, 1, 1)),
        ((6, 1, 2048), (2048, 6 * 2048, 1)),
        ((1, 6, 2048), (2048, 2048, 1)),
        ((1, 300, 2048), (8, 2048, 1)),
    ],
    ids=str,
)
def test_the_strides_of_an_axis_of_size_one(dtype, has_bias, needs_gradient, shape, strides):
    x = torch.empty_strided(shape, strides, device="cuda", dtype=dtype).normal_()
    weight, bias = layer(1728, 2048, "cuda", dtype)
    operands = x, weight.requires_grad_(needs_gradient), bias if has_bias else None
    with runs() as ran:
        assert_exact(epifuse.linear(*operands, activation="tanh"), F.linear(*operands).tanh())
        assert_exact(epifuse.multi_linear(x, [weight] * 2, [operands[2]] * 2), [F.linear(*operands)] * 2)
    assert ran
