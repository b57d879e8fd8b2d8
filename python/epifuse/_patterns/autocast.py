"""Dynamo's examples miss what CUDA's autocast does to upsampling and RNNs, and so go on in the wrong dtype."""

from collections.abc import Container

import torch
from torch import fx

from epifuse._ops.autocast import dtype_on
from epifuse._patterns.spelling import name_of
from epifuse._patterns.symbols import value_of
from epifuse._torch import enter_autocast, tree_leaves

_RNNS = ("gru", "lstm", "rnn_tanh", "rnn_relu")


def call_of_doubtful_dtype(graph: fx.Graph, seen_to: Container[str] = ()) -> str | None:
    entries = graph.find_nodes(op="call_function", target=enter_autocast)
    if not dtype_on("cuda") and all(each.args[2:3] == (False,) for each in entries):
        return None
    for node in graph.nodes:
        name = name_of(node) or ""
        if (name in (*_RNNS, "interpolate") or "upsample" in name) and name not in seen_to:
            result = tree_leaves(value_of(node))[0]
            if result.is_cuda and result.dtype != (torch.float16 if name in _RNNS else torch.float32):
                return name
    return None
