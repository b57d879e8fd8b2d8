"""Finds a cross-entropy of logits that were widened for it alone."""

from typing import Any

import torch

from epifuse._ops.cross_entropy import LEAST_CLASSES, cross_entropy, has_eagers_loss
from epifuse._ops.routing import HALVES, has_kernels
from epifuse._patterns.editor import Editor
from epifuse._patterns.spelling import example_of, name_of, read, surely_equal

_PLAIN = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0}


def rewrite_cross_entropies(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        call = read(node, "cross_entropy")
        if call is None or any(call[name] != value for name, value in _PLAIN.items()):
            continue
        nodes: list[Any] = [node, call["input"]]
        while name_of(nodes[-1]) in ("view", "reshape", "flatten", "contiguous") and nodes[-1].args:
            nodes.append(nodes[-1].args[0])
        logits = nodes[-1].args[0] if name_of(nodes[-1]) in ("float", "to") else None
        x, rows, targets = example_of(logits), example_of(call["input"]), example_of(call["target"])
        if x is None or rows is None or targets is None or x.dtype not in HALVES or rows.dtype != torch.float32:
            continue
        width, options = rows.shape[-1], (call["ignore_index"], call["reduction"])
        fits = rows.dim() == 2 and surely_equal(x.shape[-1:], rows.shape[1:]) and targets.dtype == torch.int64
        if not (
            fits and x.device == rows.device == targets.device and isinstance(width, int) and width >= LEAST_CLASSES
        ):
            continue
        is_exact = (x.is_cpu or has_kernels(x.device.index)) and has_eagers_loss(width, x.dtype, x.device)
        if editor.allows("cross_entropy", f"{width} classes", nodes, is_exact):
            arguments = logits, call["target"], *options
            editor.replace("cross_entropy", f"{width} classes", nodes, is_exact, cross_entropy, arguments)
