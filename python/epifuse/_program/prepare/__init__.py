"""Spells out what eager does out of sight, so that a program can take it in: casts, edits, biases and masks."""

import functools
from collections.abc import Callable

from torch import fx

from epifuse._patterns.symbols import Symbols
from epifuse._program.prepare import attention, caches, casts, dropout, edits, products, statistics
from epifuse._torch import is_erased, set_grad_enabled


def prepare(graph: fx.Graph, symbols: Symbols, trains: bool) -> None:
    def for_each_node(*steps: Callable[[fx.Node], None]) -> None:
        for step in steps:
            for node in list(graph.nodes):
                if not is_erased(node):
                    step(node)

    casts.remove_idle_casts(graph)
    # An edit under no_grad leaves a tensor its history, and a copy would have none.
    if not (trains and graph.find_nodes(op="call_function", target=set_grad_enabled)):
        if trains:
            statistics.split_batch_norms(graph)
        for_each_node(edits.copy_instead_of_editing)
    for_each_node(products.as_real_product)
    casts.spell_out_casts(graph, trains)
    if trains:
        for_each_node(*(functools.partial(step, symbols) for step in (products.as_batches, dropout.split_dropout_mask)))
    else:
        for_each_node(attention.spell_out_attention, caches.copy_instead_of_appending_to_nothing)
        parts = (products.split_linear_bias, products.split_convolution_bias, products.as_batches)
        for_each_node(products.pack_sequence, *(functools.partial(step, symbols) for step in parts))
