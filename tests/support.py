"""The harness that every operation is tested with."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import epifuse
from epifuse import _native
from epifuse._activations import ACTIVATIONS
from epifuse._compare import inexactness, layout_of, remoteness
from epifuse._ops import routing
from epifuse._ops.routing import FLOATS, HALVES

_CAPABILITY = _native.capability_of(0) if torch.cuda.is_available() else 90
LOOPS = _native.loops_on(0) if torch.cuda.is_available() else ["hopper", "ampere"]
TILINGS = [(loop, index) for loop in LOOPS for index in _native.tilings(loop, _CAPABILITY)]

every_activation = pytest.mark.parametrize("activation", list(ACTIVATIONS))
every_half = pytest.mark.parametrize("dtype", HALVES, ids=str)
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
every_tiling = pytest.mark.parametrize("tiling", TILINGS, ids="{0[0]}-{0[1]}".format)
every_loop = pytest.mark.parametrize("loop", LOOPS)


def forced_tiling(tiling):
    return routing.force(routing.tiling_code(*tiling))


@contextlib.contextmanager
def pretending(capability):
    """Routes are chosen as on a GPU of this capability, for which there is no model and no verdict."""
    _native.library.epifuse_pretend_capability(capability)
    try:
        yield
    finally:
        _native.library.epifuse_pretend_capability(0)


@contextlib.contextmanager
def runs(*kernels, never=()):
    with _native.launches() as ran:
        yield ran
    assert all(ran[kernel] for kernel in kernels), f"expected {kernels}, but ran {dict(ran)}"
    assert not any(ran[kernel] for kernel in never), f"expected none of {never}, but ran {dict(ran)}"


def assert_layers(ran, activated, plain):
    """For small chains, whose plain layers run our kernel only behind another layer that did."""
    assert (ran["linear"], ran["elementwise"]) in ((0, activated), (activated + plain, 0))


def eager(function, *arguments, **options):
    with epifuse.route("reference"):
        return function(*arguments, **options)


def assert_exact(actual, expected, inputs=None):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        problem = None if ours is theirs is None else inexactness(ours.detach(), theirs.detach(), inputs)
        assert problem is None, problem


def assert_close(actual, eager_result, truth):
    for index, triple in enumerate(zip(*map(tree_leaves, (actual, eager_result, truth)), strict=True)):
        assert (triple[0] is None) == (triple[1] is None), f"result {index}"
        problem = triple[0] is not None and remoteness(*(each.detach() for each in triple))
        assert not problem, f"result {index}: {problem}"


def randn(*shape, device, dtype=torch.float32, scale=1.0):
    return (scale * torch.randn(shape, device=device)).to(dtype)


def layer(width, depth, device, dtype):
    """A weight and a bias that keep the size of their input."""
    return randn(width, depth, device=device, dtype=dtype, scale=max(depth, 1) ** -0.5), randn(
        width, device=device, dtype=dtype
    )


def misaligned(tensor, offset):
    buffer = tensor.new_empty(tensor.numel() + offset)
    return buffer[offset:].view(tensor.shape).copy_(tensor)


def poison(device):
    """Leaves NaN in the memory that the allocator hands out next."""
    blocks = [torch.full((2**power,), float("nan"), device=device) for power in range(7, 23) for _ in range(2)]
    del blocks


def differentiate(function, inputs, dtype=None):
    """The results, and the inputs' gradients for a fixed incoming gradient that every dtype holds exactly."""
    leaves = tree_map(lambda x: x if x is None else x.detach().to(dtype or x.dtype).requires_grad_(), list(inputs))
    results = tree_leaves(function(*leaves))
    generator = torch.Generator(results[0].device).manual_seed(1)
    grads = [
        (torch.randn(y.shape, device=y.device, generator=generator) * 16).round().div(16).to(y.dtype) for y in results
    ]
    return results, torch.autograd.grad(
        results, [x for x in tree_leaves(leaves) if x is not None], grads, allow_unused=True
    )


def check(function, inputs, *kernels, exact=True, never=()):
    """Holds `function` to the promises: exact on CUDA if `exact` and else close, close gradients, repeatable."""
    with runs(*kernels, never=never):
        results, grads = differentiate(function, inputs)
    eager_results, eager_grads = eager(differentiate, function, inputs)
    true_results, true_grads = eager(differentiate, function, inputs, torch.float64)
    if exact and results[0].is_cuda:
        assert_exact(results, eager_results)
    else:
        assert_close(results, eager_results, true_results)
    assert [*map(layout_of, results)] == [*map(layout_of, eager_results)]
    assert_close(grads, eager_grads, true_grads)
    assert_exact(differentiate(function, inputs), (results, grads))
    with torch.no_grad():
        leaves = tree_map(lambda x: x if x is None else x.detach().requires_grad_(), list(inputs))
        assert_exact(function(*leaves), results)


def downloaded(kind, name):
    try:
        return kind.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


def run_python(*program, cwd=None, check=True, **environment):
    """Runs code, or with several arguments a command line, in a new process."""
    arguments = ["-c", *program] if len(program) == 1 else program
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=900
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
