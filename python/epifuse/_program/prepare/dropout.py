"""Parts a dropout from its mask, where it can then join the chain that follows."""

from typing import Any

import torch
from torch import fx

from epifuse._ops.dropout import draw_mask, draw_mask_for_new, dropped, has_eagers_masks, scale_of
from epifuse._ops.mlp import run_mlp
from epifuse._patterns.editing import insert, replace
from epifuse._patterns.spelling import has_inplace_flag, name_of, read
from epifuse._patterns.symbols import LARGE, Symbols, elements_of, value_of


def _is_packed(x: Any) -> bool:
    """Whether it is surely contiguous and aligned, so that its mask needs no more than its shape."""
    if name_of(x) in ("to", "type", "type_as", "view") and "memory_format" not in x.kwargs:
        return _is_packed(x.args[0])
    is_mlp = x.target is run_mlp and x.args[1][-1].is_identity
    return is_mlp or name_of(x) in ("linear", "addmm", "softmax")


def split_dropout_mask(symbols: Symbols, node: fx.Node) -> None:
    call = None if has_inplace_flag(node) else read(node, "dropout")  # in place, eager draws in another way
    if not (call and call["training"] is True and isinstance(call["p"], float) and 0 < call["p"] < 1):
        return
    x, p, example = call["input"], call["p"], value_of(node)
    is_packed = _is_packed(x)
    joins_chain = all(name_of(user) in ("add", "sub", "mul") for user in node.users)
    if not node.users or not (is_packed or (joins_chain and (example.is_cpu or elements_of(node) >= LARGE))):
        return
    if example.is_cuda and not has_eagers_masks(example.dtype, example.device):
        return
    as_mask = torch.empty_like(example, dtype=torch.bool)
    if is_packed:  # a span then need not end here
        with node.graph.inserting_before(node):
            shape = [symbols.call(node.graph, size, symbols.nodes) for size in example.shape]
        mask = insert(node, draw_mask_for_new, shape, example.dtype, example.device, p, example=as_mask)
    else:
        mask = insert(node, draw_mask, x, p, example=as_mask)
    replace(node, insert(node, dropped, x, mask, scale_of(p), example=example))
