"""Runs a function through the pipeline, and holds its generated kernels to eager."""

import torch

from epifuse._pipeline import optimise
from epifuse._program import evaluating_on_the_cpu
from epifuse._program.runner import left_to_pytorch
from support import assert_exact, layout, runs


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

    def plan(self):
        return "".join(program.describe() for program in self.programs)

    def check(self, *inputs, launches=None, coarsest=torch.float32):
        """With `launches`, exactly that many kernels must do all of the work."""
        actual = self(*inputs)
        with torch.no_grad():
            expected = self.function(*inputs)
        for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True):
            assert_like_eager(ours, theirs, [coarsest, *(x.dtype for x in (ours, *inputs))])
        if launches is not None:
            assert (self.launches, self.left) == (launches, ()), self.plan()
            assert "python" not in self.plan()
        return actual


def assert_like_eager(actual, expected, dtypes):
    """Eager's bits and strides on CUDA. The CPU's operators round some steps, and sum, in other ways."""
    if actual.is_cuda:
        assert actual.stride() == expected.stride()
        return assert_exact(actual, expected)
    assert layout(actual) == layout(expected)
    ulps = max(1e-4, *(4 * torch.finfo(each).eps for each in dtypes if each.is_floating_point))
    size = max(1, expected.nan_to_num(0, 0, 0).abs().max().item()) if expected.numel() else 1
    torch.testing.assert_close(actual, expected, rtol=0, atol=ulps * size, equal_nan=True)
