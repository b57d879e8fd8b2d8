"""Small models, and the comparison of a fused one with its original."""

import copy
import itertools
import os
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend

import epifuse
from epifuse import Layer
from epifuse._compare import distance
from epifuse._ops.routing import HALVES
from support import assert_exact, runs


class GatedMLP(nn.Module):
    def __init__(self, width=32, hidden=48):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Attending(nn.Module):
    """For inputs of 21 x 128. One row of a boolean mask is wholly false."""

    def __init__(self, mask=None, dropout=0.1):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(128) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(128, 128, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(128, 256), nn.Linear(256, 128)
        self.options, seen = {"dropout_p": dropout, "is_causal": mask == "causal"}, torch.ones(1, 1, 21, 21).tril(-1)
        self.register_buffer("mask", {"boolean": seen > 0, "added": seen.bfloat16()}.get(mask))

    def forward(self, x):
        h, dropout = self.norms[0](x), self.options["dropout_p"]
        heads = [layer(h).unflatten(-1, (-1, 32)).transpose(1, 2) for layer in (self.q, self.k, self.v)]
        attended = F.scaled_dot_product_attention(*heads, self.mask, **self.options).transpose(1, 2).flatten(2)
        x = x + F.dropout(self.out(attended), dropout)
        return self.norms[1](x + F.dropout(self.down(F.gelu(self.up(x))), dropout))


FUSED_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
ATTENTION_CASES = list(itertools.product(FUSED_BACKENDS, [None, "causal", "boolean", "added"], [0.0, 0.1]))


class Quantised(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.nn.functional.linear:
                return function(args[0], args[1].mul(8).round().div(8), *args[2:])
        return super().__torch_function__(function, types, args, kwargs)


def sequential():
    return nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))


def module_of(forward, **attributes):
    """A user's own module, with `a` and `b` of 32 -> 64 and `out` of 32 -> 32."""
    module = type("Custom", (nn.Module,), {"forward": forward})()
    for name, value in {"a": nn.Linear(32, 64), "b": nn.Linear(32, 64), "out": nn.Linear(32, 32), **attributes}.items():
        setattr(module, name, value)
    return module


def swoosh(x):
    zero = torch.tensor(0.0, dtype=x.dtype, device=x.device)
    return torch.logaddexp(zero, x - 4.0) - 0.08 * x - 0.035


def swiglu(z):
    value, gate = z.chunk(2, -1)
    return value * F.silu(gate)


class ByFunctions(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        first, _, last = self.model
        return epifuse.mlp(x, [Layer(first.weight, first.bias, activation="gelu"), Layer(last.weight, last.bias)])


def by_fuse(model):
    epifuse.fuse(model)
    return model


def by_backend(model):
    torch.compiler.reset()
    return torch.compile(model, backend="epifuse", options={"inductor": False})


def results(model, *inputs, **options):
    """The output, then the gradients of the parameters, from a fixed seed."""
    torch.manual_seed(1)
    output = model(*inputs, **options)
    output = output[0] if isinstance(output, tuple) else output
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not (parameters and output.requires_grad):
        return [output]
    weights = torch.randn(output.shape, device=output.device).to(output.dtype)
    return [output, *torch.autograd.grad(output, parameters, weights, allow_unused=True)]


def assert_same(actual, expected, exact=True):
    """For lists from `results`: the output has eager's bits on CUDA and its strides, and the gradients are near."""
    if exact and expected[0].is_cuda:
        assert_exact(actual[0], expected[0])
    assert actual[0].stride() == expected[0].stride()
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_near(ours, theirs, 2 if exact and place == 0 else 6)


def assert_near(actual, expected, roundings=2):
    """Within so many roundings of the dtype that it was worked out in, over the whole tensor, and never past 2.5%."""
    device = actual.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else actual.dtype
    if dtype in HALVES:
        problem = distance(actual, expected, min(roundings * torch.finfo(dtype).eps, 0.025))
        assert problem is None, problem
    else:
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * max(1, expected.abs().max().item()))


def fuse_and_compare(model, *inputs, exact=True, **options):
    """Fuses `model`, and returns the report and the kernels that then ran."""
    original = copy.deepcopy(model)
    report = epifuse.fuse(model, exact=exact)
    with runs() as ran:
        actual = results(model, *inputs, **options)
    assert_same(actual, results(original, *inputs, **options), exact)
    assert bool(ran) == bool(report.fused), report
    return report, ran


def replacements(report):
    """What the prebuilt kernels took over, in all modules."""
    counted = [part for site in report.fused for part in re.findall(r"(?:(\d+) x )?(\w+\(.*?\))", site.replacement)]
    return [text for count, text in counted for _ in range(int(count or 1))]


def reasons(report):
    return " ".join(site.reason for site in report.skipped)


def checkout(name):
    """Of another project, which the environment variable of that name points to."""
    if name not in os.environ:
        pytest.skip(f"needs {name} to name a checkout")
    return Path(os.environ[name])


def compile_and_compare(model, *inputs, inductor=False, **options):
    """Returns the pass's log, and the kernels that ran."""
    from epifuse.compiler import record

    compiled = torch.compile(model, backend="epifuse", fullgraph=True, options={"inductor": inductor})
    with record() as log, runs() as ran:
        actual = results(compiled, *inputs, **options)
    assert_same(actual, results(model, *inputs, **options), exact=not inductor)
    return log, ran
