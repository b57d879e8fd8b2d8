"""Runs a function through the pipeline, and holds its generated kernels to eager."""

import math

import pytest
import torch

from epifuse._compare import layout_of
from epifuse._pipeline import optimise
from epifuse._program import evaluating_on_the_cpu
from epifuse._program.runner import left_to_pytorch
from support import assert_exact, differentiate, runs

CPU_LAYS_OUT_OTHERWISE = ("= rms_norm(", "= dropped(", "= batch_norm(")


def seeds(count):
    """The CPU's interpreter is slow."""
    on_gpu = [pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(count)]
    return pytest.mark.parametrize(("where", "seed"), [*(("cpu", seed) for seed in range(count // 5)), *on_gpu])


def with_extremes(x, choose):
    for value in math.inf, -math.inf, math.nan, -0.0:
        x[tuple(choose.randrange(size) for size in x.shape)] = value
    return x


class Generated:
    """Call it like the function. `launches` and `left` are of the last call, and `programs` of the last graph."""

    def __init__(self, function, dynamic=False):
        def backend(module, _):
            optimised = optimise(module, exact=True)
            self.programs = optimised.programs
            return optimised.function

        self.function, self.programs = function, []
        self.compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)

    def __call__(self, *inputs):
        with torch.no_grad(), evaluating_on_the_cpu():
            self.compiled(*inputs)  # which proves the kernels
            left_to_pytorch.reasons = ()
            with runs() as ran:
                results = self.compiled(*inputs)
        self.launches, self.left = ran["generated"], left_to_pytorch.reasons
        return results

    def assert_ours(self, launches, limits):
        """With `limits`, the caller sees to it that something ran."""
        assert [each for each in self.left if not each.startswith(limits or ())] == [], self.plan()
        assert launches > 0 or limits is not None, f"none of our kernels ran\n{self.plan()}"

    def plan(self):
        return "".join(program.describe() for program in self.programs)

    def check(self, *inputs, launches=None, coarsest=torch.float32, limits=None):
        """Our kernels, `launches` of them if that is given, must do all of the work that `limits` does not excuse."""
        actual = self(*inputs)
        with torch.no_grad():
            expected = self.function(*inputs)
        for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True):
            assert_like_eager(ours, theirs, [coarsest, *(x.dtype for x in (ours, *inputs))])
        if launches is None:
            self.assert_ours(self.launches, limits)
        else:
            assert (self.launches, self.left) == (launches, ()), self.plan()
            assert "python" not in self.plan()
        return actual


class Trained(Generated):
    """The same with gradients for every input. `backward_launches` and `saved_bytes` are of the last call too."""

    def __call__(self, *inputs):
        saved = {}

        def pack(x):
            saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x.detach()

        def noted(*leaves):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
                return self.compiled(*leaves)

        with evaluating_on_the_cpu():
            first = differentiate(noted, inputs)  # which proves the kernels
            left_to_pytorch.reasons = ()
            saved.clear()
            with runs() as ran:
                found = differentiate(noted, inputs)
        assert_exact(found, first)
        self.launches, self.backward_launches = ran["generated"], ran["generated_backward"]
        self.left = (*left_to_pytorch.reasons, *(why for each in self.programs for why in each.backward_reasons()))
        self.saved_bytes = sum(saved.values())
        return found

    def check(self, *inputs, launches=None, coarsest=torch.float32, limits=None):
        """`launches` is a pair: forward and backward. Gradients have eager's strides."""
        (results, grads), (expected, eager_grads) = self(*inputs), differentiate(self.function, inputs)
        dtypes = [coarsest, *(x.dtype for x in (*results, *inputs))]
        for ours, theirs in zip(results, expected, strict=True):
            assert_like_eager(ours.detach(), theirs.detach(), dtypes)
        rounding = max(torch.finfo(each).eps for each in dtypes)
        for place, (ours, theirs) in enumerate(zip(grads, eager_grads, strict=True)):
            assert (ours is None) == (theirs is None), f"input {place}"
            if ours is not None:
                if ours.is_cuda or not any(each in self.plan() for each in CPU_LAYS_OUT_OTHERWISE):
                    assert layout_of(ours) == layout_of(theirs), f"input {place}\n{self.plan()}"
                # The incoming gradient is of size 1, so that is what a sum that cancels is measured by.
                size = theirs.double().norm() + max(y.numel() for y in results) ** 0.5
                if (
                    not (ours - theirs).double().norm() <= max(4 * rounding, 1e-5) * size
                ):  # then eager must be the worse
                    truth = differentiate(self.function, inputs, torch.float64)[1][place]
                    assert (ours - truth).norm() <= (theirs - truth).norm(), f"input {place}"
        if launches is None:
            self.assert_ours(min(self.launches, self.backward_launches), limits)
        else:
            assert ((self.launches, self.backward_launches), self.left) == (launches, ()), self.plan()


def assert_like_eager(actual, expected, dtypes):
    """Eager's bits and strides on CUDA. The CPU's operators round some steps, and sum, in other ways."""
    if actual.is_cuda:
        assert actual.stride() == expected.stride()
        return assert_exact(actual, expected)
    assert layout_of(actual) == layout_of(expected)
    if not expected.is_floating_point():
        return assert_exact(actual, expected)
    ulps = max(1e-4, *(4 * torch.finfo(each).eps for each in dtypes if each.is_floating_point))
    size = max(1, expected.nan_to_num(0, 0, 0).abs().max().item()) if expected.numel() else 1
    torch.testing.assert_close(actual, expected, rtol=0, atol=ulps * size, equal_nan=True)
