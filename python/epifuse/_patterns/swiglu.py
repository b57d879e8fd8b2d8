"""A SwiGLU that, in float16, reads its peak on the host and rescales. No graph holds that, so a function stands in."""

import functools
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from epifuse._compare import inexactness
from epifuse._ops.elementwise import glu
from epifuse._patterns.editing import insert, replace
from epifuse._patterns.matching import ROUNDS_OTHERWISE, Findings
from epifuse._patterns.spelling import example_of
from epifuse._torch import FakeTensor, buffers_in, children_in, parameters_in

_LIMIT = 1000
_DEEPEST_SILU = 0.28  # it goes no further below zero


def _rescaled(x: Tensor, dim: int) -> Tensor:
    value, gate = x.chunk(2, dim)
    opening = F.silu(gate)
    peak = value.detach().abs().max().float() * opening.detach().abs().max().float()
    if not peak > _LIMIT:
        return value * opening
    shrink = (_LIMIT / peak).half()
    return (value * (opening * shrink)).clamp(-_LIMIT * shrink, _LIMIT * shrink) / shrink


def rescaled_swiglu(x: Tensor, dim: int) -> Tensor:
    """Our kernel, unless the peak may pass the limit."""
    value, gate = x.chunk(2, dim)
    if isinstance(x, FakeTensor):
        return value * F.silu(gate)
    bound = torch.linalg.vector_norm(value.detach(), math.inf).float() * gate.detach().max().clamp(min=_DEEPEST_SILU)
    return glu(x, "silu", dim=dim) if bound <= _LIMIT else _rescaled(x, dim)


def rescales(module: nn.Module, forward: Any) -> bool:
    """Whether, in float16, this forward is `rescaled_swiglu`. Only code that names what that needs is tried."""
    names = set(getattr(getattr(forward, "__code__", None), "co_names", ()))
    if not {"silu", "float16", "clamp"} <= names or children_in(module) or parameters_in(module) or buffers_in(module):
        return False
    generator, dim = torch.Generator().manual_seed(0), getattr(module, "dim", -1)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            for size in (0.1, 3, 8, 10, 12, 60, 3000):
                x = (size * torch.randn(8, 8, 8, generator=generator, device="cpu")).half().requires_grad_()
                theirs, ours = forward(module, x), _rescaled(x, dim)
                grads = [torch.autograd.grad(y, x, torch.ones_like(y))[0] for y in (theirs, ours)]
                if inexactness(theirs.detach(), ours.detach()) or inexactness(*grads):
                    return False
    except Exception:  # it is something else
        return False
    return True


def rewrite_rescaled_swiglus(graph: fx.Graph, exact: bool, found: Findings) -> None:
    """Rescaling comes close to a clamp, which a linear layer's kernel can do."""
    for node in graph.find_nodes(op="call_function", target=rescaled_swiglu):
        if exact:
            found.note_rewrite("glu", "rescaled silu gate", node)
            found.note_miss("linear_glu", "SwiGLU in float16", node)
            continue
        (x, dim), add = node.args, functools.partial(insert, node, example=example_of(node))
        halves = insert(node, "chunk", x, 2, dim)
        value, gate = (add(operator.getitem, halves, place) for place in range(2))
        clamped = add("clamp", add("mul", value, add(F.silu, gate)), -_LIMIT, _LIMIT)
        clamped.meta[ROUNDS_OTHERWISE] = True
        replace(node, clamped)
