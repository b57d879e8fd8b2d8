"""Parts a dropout from its mask, where it can then join the chain that follows."""

import torch
from torch import fx

from epifuse._ops.dropout import draw_mask, dropped, has_eagers_masks, scale_of
from epifuse._patterns.spelling import has_inplace_flag, name_of, read
from epifuse._program.prepare.editing import insert, replace
from epifuse._program.symbols import LARGE, elements_of, value_of


def split_dropout_mask(node: fx.Node) -> None:
    call = None if has_inplace_flag(node) else read(node, "dropout")  # in place, eager draws in another way
    if not (call and call["training"] is True and isinstance(call["p"], float) and 0 < call["p"] < 1):
        return
    x, p, example = call["input"], call["p"], value_of(node)
    if not node.users or any(name_of(user) not in ("add", "sub", "mul") for user in node.users):
        return
    if example.is_cuda and not (elements_of(node) >= LARGE and has_eagers_masks(example.dtype, example.device)):
        return
    mask = insert(node, draw_mask, x, p, example=torch.empty_like(example, dtype=torch.bool))
    replace(node, insert(node, dropped, x, mask, scale_of(p), example=example))
