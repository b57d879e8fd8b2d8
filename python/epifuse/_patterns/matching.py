"""What the matcher in src/passes/match asks of PyTorch, and the record of what it did and nearly did."""

import dataclasses
import enum
from typing import Any

import torch
from torch import Tensor, fx

from epifuse._ops.convolution import depthwise
from epifuse._ops.cross_entropy import cross_entropy, has_eagers_loss
from epifuse._ops.form import Form, form_of
from epifuse._ops.layout import with_planar_gradient
from epifuse._ops.mlp import run_mlp, run_mlp_between
from epifuse._ops.multi_linear import multi_linear
from epifuse._ops.proofs import has_eagers_bits
from epifuse._ops.routing import has_kernels
from epifuse._patterns import runtime
from epifuse._patterns.activations import patterns
from epifuse._patterns.passes import Answers, run_pass
from epifuse._patterns.spelling import example_of, read, surely
from epifuse._patterns.symbols import value_of

INEXACT = "it would round differently"
ROUNDS_OTHERWISE = "epifuse_rounds_otherwise"  # in the meta of one of PyTorch's operators, in place of others


class Backend(enum.IntEnum):
    """As in src/passes/match/editor.hpp."""

    NONE, INFERENCE, TRAINING, INDUCTOR = range(4)


@dataclasses.dataclass
class Finding:
    """A rewrite, or with a `reason` a near miss."""

    kind: str
    detail: str
    node: str
    exact: bool = True
    reason: str = ""


@dataclasses.dataclass
class Findings:
    rewrites: list[Finding] = dataclasses.field(default_factory=list)
    misses: list[Finding] = dataclasses.field(default_factory=list)
    epilogues: list[tuple[Form, Tensor]] = dataclasses.field(default_factory=list)  # each with its result

    def note_rewrite(self, kind: str, detail: str, node: fx.Node, exact: bool = True) -> None:
        self.rewrites.append(Finding(kind, detail, node.name, exact))

    def note_miss(self, kind: str, detail: str, node: fx.Node, reason: str | None = None, culprit: Any = None) -> None:
        self.misses.append(Finding(kind, detail, node.name, reason=(reason or INEXACT).format(culprit)))


def _has_eagers_bits(form: Form, node: fx.Node) -> bool:
    y = value_of(node)
    index = y.device.index if y.is_cuda else -1
    return all(has_eagers_bits(each, y.dtype, index) for each in (form.activation, form.value_activation))


def _has_eagers_loss(logits: fx.Node) -> bool:
    x = value_of(logits)
    return (x.is_cpu or has_kernels(x.device.index)) and has_eagers_loss(int(x.shape[-1]), x.dtype, x.device)


def _is_transposed_matrix(node: fx.Node) -> bool:
    """cuBLAS takes one as it lies, which our GEMM cannot."""
    x = example_of(node)
    return x is not None and x.dim() > 1 and surely(x.stride(-1) != 1) and all(surely(n == 1) for n in x.shape[:-2])


def _is_planar_depthwise(node: fx.Node) -> bool:
    """Eager's own kernel adds its bias, and a generated one may take it whole."""
    call = read(node, "conv2d")
    if call is None or call["groups"] == 1 or value_of(node).dtype == torch.float16:
        return False
    return surely(value_of(call["weight"]).shape[1] == 1) and surely(value_of(node).stride(-1) == 1)


_ANSWERS: Answers = {
    "is_planar_depthwise": _is_planar_depthwise,
    "form": form_of,
    "has_eagers_bits": _has_eagers_bits,
    "has_eagers_loss": _has_eagers_loss,
    "is_transposed_matrix": _is_transposed_matrix,
    "is_inexact": lambda node: ROUNDS_OTHERWISE in node.meta,
    "is_bias": lambda x, bias, *options: runtime.bias_axis(example_of(x), example_of(bias), *options) is not None,
    "are_alike": lambda *pair: runtime.are_alike(*map(example_of, pair)),
}


def match(graph: fx.Graph, exact: bool, backend: Backend, found: Findings) -> None:
    notes: Answers = {
        "note_rewrite": found.note_rewrite,
        "note_miss": found.note_miss,
        "note_epilogue": lambda form, node: found.epilogues.append((form, value_of(node))),
    }
    functions = (
        *(run_mlp, run_mlp_between, multi_linear, depthwise, with_planar_gradient, cross_entropy),
        *(runtime.biased, runtime.paired, runtime.convolved, runtime.embedded, runtime.pointwise),
        *(runtime.normed_convolution, runtime.mlp_after_convolution, runtime.normed_for_linear),
    )
    run_pass("match", graph, patterns(), exact, backend, answers={**_ANSWERS, **notes}, functions=functions)


def ends_in_epilogue(graph: fx.Graph) -> bool:
    return bool(run_pass("ends_in_epilogue", graph, patterns(), answers={}))
