"""transformers starts each layer's cache with `torch.tensor([])`, which would be a call of Python."""

import torch
from torch import fx

from epifuse._patterns.editing import insert, replace
from epifuse._patterns.spelling import read
from epifuse._patterns.symbols import value_of


def copy_instead_of_appending_to_nothing(node: fx.Node) -> None:
    call = read(node, "cat")
    if call is None or not isinstance(call["tensors"], (tuple, list)) or len(call["tensors"]) != 2:
        return
    start, added = call["tensors"]
    is_nothing = start.target is torch.tensor and start.args == ([],)
    if is_nothing and value_of(added).dtype == value_of(node).dtype:
        replace(node, insert(node, "clone", added, memory_format=torch.contiguous_format, example=value_of(node)))
        if not start.users:
            start.graph.erase_node(start)
