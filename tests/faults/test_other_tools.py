"""Autocast's cache, the life of weights, and PyTorch's own tools, for `fuse`, the backend and the functions."""

import copy
import gc
import os
import sys
import weakref
from pathlib import Path

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import epifuse
from epifuse._program import evaluating_on_the_cpu
from models import ByFunctions, assert_near, assert_same, by_backend, by_fuse, results, sequential
from support import run_python, runs

every_way = pytest.mark.parametrize("way", [by_fuse, by_backend, ByFunctions])


def pair(device):
    model = sequential().to(device)
    return model, copy.deepcopy(model), torch.randn(40, 32, device=device, requires_grad=True)


@every_way
def test_a_wrapper_that_has_come_and_gone(device, way):
    model, original, x = pair(device)
    ours = way(model)
    remove_hook_from_module(cpu_offload(model, torch.device(device)), recurse=True).to(device)
    with runs("elementwise"):
        assert_same(results(ours, x), results(original, x))


@every_way
@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("trains", [False, True])
def test_weights_stored_narrower_than_they_are_used(device, way, stored, trains):
    model, original, x = pair(device)
    ours, original = way(model.requires_grad_(False).to(stored)), original.requires_grad_(False).to(stored)
    with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(trains), runs() as ran:
        both = [[y, *(torch.autograd.grad(y.square().sum(), x) if trains else ())] for y in (ours(x), original(x))]
        assert_same(*both)
    assert ran["elementwise"] or ran["linear"]


@every_way
def test_a_weight_is_cast_once_in_an_autocast_region(device, way):
    def saved_bytes(model):
        saved = {}

        def pack(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda each: each), torch.autocast(device, torch.bfloat16):
            for _ in range(32):
                model(x)
        own = {each.untyped_storage().data_ptr() for each in model.parameters()}
        return sum(storage.nbytes() for start, storage in saved.items() if start not in own)

    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).to(device)
    x = torch.randn(16, 256, device=device)
    expected, ours = saved_bytes(model), way(model)
    with runs() as ran:
        assert saved_bytes(ours) <= expected
    assert ran["elementwise"] + ran["linear"] >= 32


@pytest.mark.parametrize("way", [by_fuse, ByFunctions])
@pytest.mark.parametrize("generates", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_weights_go_with_the_model(device, way, generates, trains):
    model = nn.Sequential(nn.Linear(32, 48 + 8 * generates + 16 * trains), nn.GELU())
    model = model.append(nn.Linear(model[0].out_features, 32)).to(device)
    model = way(
        nn.Sequential(*model, nn.LayerNorm(32), nn.Tanh()).to(device) if generates and way is by_fuse else model
    )
    x = torch.randn(40, 32, device=device)
    alive = [weakref.ref(each) for each in (*model.parameters(), x)]
    gc.collect()
    gc.disable()
    try:
        with evaluating_on_the_cpu(), torch.set_grad_enabled(trains), runs() as ran:
            model(x).sum().backward() if trains else model(x)
        del model, x
        assert ran
        assert [each() for each in alive] == [None] * len(alive)
    finally:
        gc.enable()


def flops_of(step):
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


@every_way
def test_products_are_counted(device, way):
    model, original, x = pair(device)
    ours = way(model)
    ours(x)
    assert flops_of(lambda: ours(x).sum().backward()) == flops_of(lambda: original(x).sum().backward()) > 0


def test_each_function_shows_its_products(device):
    x, weight, taps = (torch.randn(shape, device=device) for shape in ((2, 20, 32), (48, 32), (32, 1, 5)))
    for call, kernels in (
        (lambda: epifuse.linear(x, weight, activation="silu"), ["elementwise"]),
        (lambda: epifuse.linear_glu(x, weight, activation="silu"), ["elementwise"]),
        (lambda: epifuse.multi_linear(x, [weight] * 3), []),
        (lambda: epifuse.norm_conv1d(x, taps, norm="rms"), []),
    ):
        with epifuse.route("reference"):
            expected = flops_of(call)
        with runs(*kernels):
            assert flops_of(call) == expected > 0


def products_in(step):
    """Those that a checkpoint answers from its store do not get this far."""
    names = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.append(str(function))
            return function(*args, **kwargs or {})

    with Listing():
        step()
    return sum(any(part in name for part in ("mm.", "mlp", "linear")) for name in names)


@pytest.mark.parametrize("way", [by_fuse, ByFunctions, "backend"])
def test_selective_checkpointing_recomputes_no_product(device, way):
    def keeping_products(model):
        def contexts():
            return create_selective_checkpoint_contexts([torch.ops.aten.mm.default, torch.ops.aten.addmm.default])

        return lambda x: checkpoint(model, x, use_reentrant=False, context_fn=contexts)

    model, original, x = pair(device)
    ours = by_backend(keeping_products(model)) if way == "backend" else keeping_products(way(model))
    grads = [torch.autograd.grad(each(x).square().sum(), x)[0] for each in (ours, keeping_products(original))]
    assert_near(*grads)
    with runs("elementwise"):
        y = ours(x).sum()
    assert products_in(y.backward) == products_in(original(x).sum().backward) == 4


class Doubling(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function is torch.ops.aten.gelu.default else result


def test_any_other_mode_sees_every_operator_of_a_fused_model():
    model, original, x = pair("cpu")
    by_fuse(model)(x)
    with Doubling():
        assert torch.equal(model(x), original(x))


@pytest.mark.slow
def test_a_split_backward(device, tmp_path):
    stages = str(Path(__file__).with_name("pipeline_stages.py"))
    output = run_python(stages, device, str(tmp_path / "store"), PYTHONPATH=os.pathsep.join(sys.path)).stdout
    # PyTorch 2.10's Gloo prints a banner.
    assert [line for line in output.splitlines() if not line.startswith("[Gloo]")] == ["passed"]


@pytest.mark.slow
def test_a_failure_inside_an_operator_is_pytorchs_own_and_is_told_once(device):
    program = f"""
import torch, epifuse, torch.nn.functional as F
x, weight = torch.ones(1, 8, device={device!r}).half(), torch.ones(2**13, 8, device={device!r}).half()
many, model = x.expand(2**25, 8), torch.nn.Sequential(torch.nn.Linear(8, 2**13), torch.nn.SiLU()).to(weight)
epifuse.fuse(model)
calls = [
    lambda: F.linear(many, weight),
    lambda: epifuse.linear(many, weight, activation="silu"),
    lambda: epifuse.multi_linear(many, [weight] * 2),
    lambda: epifuse.activate(x.expand(2**35, 8), "silu"),
    lambda: model(many),
]
if x.is_cuda:
    tall = x[:, :1].expand(2**31, 1)
    calls += [lambda: F.linear(tall, weight[:1, :1]), lambda: epifuse.linear(tall, weight[:1, :1], activation="silu")]
for call in calls:
    try:
        call()
    except RuntimeError as error:
        print(type(error).__name__, str(error)[:60].replace(chr(10), " "))
"""
    result = run_python(program)
    lines = result.stdout.splitlines()
    assert lines == [lines[0]] * 5 + [lines[-1]] * 2 * (device == "cuda")
    assert device == "cpu" or lines[-1] != lines[0]
    assert result.stderr == ""
