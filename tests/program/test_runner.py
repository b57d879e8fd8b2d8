"""Compiling, caching and proving, and what happens when any of them fails."""

import copy
import os
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import epifuse
from epifuse import _native
from epifuse._program import evaluating_on_the_cpu, nvrtc, rules
from programs import Generated
from support import assert_exact, randn, run_python, runs


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(64), nn.Linear(64, 64)

    def forward(self, x):
        y = self.norm(torch.cat([x[:, :2], x * 2], 1)) * 0.5
        return F.softmax(self.out(y), -1) * x.float().pow(2).mean(-1, keepdim=True)[:, :1] * y


@pytest.fixture
def program():
    assert nvrtc.load() is None
    generated = Generated(lambda x: x.tanh() * 0.123 + 1)
    generated(torch.ones(8))
    return generated.programs[0]


def compilations_of(program, capability=90):
    before = _native.compilations()
    assert program.compile(capability) == 1
    return _native.compilations() - before


def test_the_cache_is_kept_by_architecture_and_survives_damage(cache, program):
    assert [compilations_of(program, each) for each in (90, 90, 75, 75)] == [1, 0, 1, 0]
    for damage in (lambda data: data[: len(data) // 2], lambda data: data[:-50] + b"x" + data[-49:], lambda _: b""):
        for file in cache.iterdir():
            file.write_bytes(damage(file.read_bytes()))
        assert [compilations_of(program) for _ in range(2)] == [1, 0]
    assert len(list(cache.iterdir())) == 2


def test_a_cache_that_cannot_be_written(cache, program):
    cache.write_text("a file is in the folder's place")
    assert [compilations_of(program) for _ in range(2)] == [1, 1]


def test_a_gpu_newer_than_nvrtc_gets_ptx(cache, program):
    assert compilations_of(program, 990) == 1
    name = "epifuse_flat_tanh_mul_add"
    assert f".entry {name}(".encode() in next(cache.iterdir()).read_bytes()
    assert f"// stage 0: {name}\n" in program.describe(source=True)  # which is the name that it is loaded by


@pytest.mark.slow
def test_processes_share_the_cache(cache):
    code = """
import torch
from epifuse._program import nvrtc
from programs import Generated
generated = Generated(lambda x: x.tanh() * 0.123 + 1)
generated(torch.ones(8))
assert nvrtc.is_loaded() and all(generated.programs[0].compile(each) for each in (75, 80, 86, 89, 90))
"""
    results, path = [], os.pathsep.join([os.path.dirname(os.path.dirname(__file__)), os.environ.get("PYTHONPATH", "")])
    threads = [threading.Thread(target=lambda: results.append(run_python(code, PYTHONPATH=path))) for _ in range(2)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert (len(results), len(list(cache.iterdir()))) == (2, 5)


def test_a_new_length_needs_no_new_source(device):
    model, sources = Block().to(device), set()
    report = epifuse.fuse(model)
    with torch.no_grad(), evaluating_on_the_cpu():
        for length in (20, 21, 16, 64, 127, 128, 300):
            with runs("generated"):
                model(randn(2, length, 64, device=device))
            plan = report.plan("", source=True)
            sources.add(
                tuple(
                    part.partition("const Numbers n)")[2].partition("\n  }")[0] for part in plan.split("// stage")[1:]
                )
            )
    assert len(sources) == 1
    assert "__global__" in plan
    assert "layer_norm(" in report.plan("")
    assert "__global__" not in report.plan("")


def test_a_new_length_plans_nothing(device):
    model = Block().to(device)
    original, _ = copy.deepcopy(model), epifuse.fuse(model)
    with torch.no_grad(), evaluating_on_the_cpu():
        for length in range(70, 90):  # one of each class
            model(randn(2, length, 64, device=device))
        before = _native.plannings()
        for length in range(90, 120):
            x = randn(2, length, 64, device=device)
            with runs("generated"):
                (assert_exact if x.is_cuda else torch.testing.assert_close)(model(x), original(x))
    assert _native.plannings() == before > 0


def test_a_chain_that_fails_its_proof_stays_with_pytorch(device, monkeypatch):
    monkeypatch.setitem(rules.RULES, "pow", lambda b, x, _: b.add("abs", [b.tensor(x)]))
    model, x = Block().to(device), randn(2, 30, 64, device=device)
    with torch.no_grad(), evaluating_on_the_cpu():
        expected = model(x)
        report = epifuse.fuse(model)
        for _ in range(2):
            with runs() as ran:
                torch.testing.assert_close(model(x), expected)
    assert ran["generated"] == 1  # the chain before the linear layer
    assert "does not have eager's bits" in report.skipped[0].reason
    assert "left to PyTorch" in report.plan("")


@pytest.mark.gpu
def test_the_proof_sees_a_wrong_order_in_one_row(monkeypatch):
    def by_mean(b, x, shape, weight=None, eps=None):
        squares = b.add("mean", [b.add("square", [b.tensor(x)], dtype=torch.float32)], dtype=torch.float32)
        scale = b.add("rsqrt", [b.add("add", [squares, b.constant(eps)], dtype=torch.float32)], dtype=torch.float32)
        return b.add("copy", [b.add("mul", [scale, b.tensor(x)], dtype=torch.float32)] * 2)

    monkeypatch.setitem(rules.RULES, "rms_norm", by_mean)
    generated = Generated(lambda x: F.rms_norm(x, (4000,), None, 1e-6) * 2)
    generated.check(torch.ones(1, 4000, device="cuda", dtype=torch.float16), limits=("it does not have eager's bits",))
    assert "does not have eager's bits" in generated.left[0]


def test_the_models_own_error_comes_out_as_eagers():
    generated = Generated(lambda x, at: (x * 2 + 1).take(at).tanh() * 2)
    with pytest.raises(IndexError, match="out of range"):
        generated(torch.ones(4, 8), torch.tensor([99]))
    generated.check(torch.ones(4, 8), torch.tensor([3]))


def test_with_no_nvrtc_there_is_one_warning(device, monkeypatch, tmp_path):
    monkeypatch.setattr(nvrtc, "library", lambda: tmp_path / "libnvrtc.so")
    nvrtc.is_loaded.cache_clear()
    model, x = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64)).to(device), randn(50, 32, device=device)
    try:
        with warnings.catch_warnings(record=True) as caught, torch.no_grad():
            warnings.simplefilter("always")
            epifuse.fuse(model)
            with runs("elementwise", never=["generated"]):
                model(x), model(x[:20])
            assert not nvrtc.is_loaded()
    finally:
        nvrtc.is_loaded.cache_clear()
    assert ["libnvrtc.so does not load" in str(each.message) for each in caught] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("is_warm", [True, False])
def test_a_cuda_graph(is_warm):
    model, x = Block().cuda().bfloat16(), randn(2, 50, 64, device="cuda", dtype=torch.bfloat16)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad(), torch.cuda.stream(stream):
        expected = model(2 * x)
        epifuse.fuse(model)
        model(x if is_warm else x[:1, :1])
        with runs() as ran, torch.cuda.graph(graph, stream=stream):
            y = model(x)
        x *= 2
        graph.replay()
        assert_exact(y, expected)
    assert not is_warm or ran["generated"] >= 2


@pytest.mark.gpu
def test_a_warm_model_does_not_synchronise_on_any_thread():
    model, x, results = Block().cuda().bfloat16(), randn(2, 50, 64, device="cuda", dtype=torch.bfloat16), []
    with torch.no_grad():
        expected = model(x)
        epifuse.fuse(model)
        model(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with runs("generated"):
            thread = threading.Thread(target=torch.no_grad()(lambda: results.append(model(x))))
            thread.start(), thread.join()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_exact(results, [expected])
