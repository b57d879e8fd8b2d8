"""A mean over an image's pixels is one along a row, to eager too."""

from typing import Any

from torch import fx

from epifuse._patterns.editing import insert, replace
from epifuse._patterns.spelling import argument_of, example_of, name_of
from epifuse._patterns.symbols import value_of
from epifuse._program.rules.rows import is_dense


def _is_over_pixels(node: fx.Node) -> bool:
    if name_of(node) == "adaptive_avg_pool2d":
        return argument_of(node, 1, "output_size") in (1, (1, 1), [1, 1])
    dims = argument_of(node, 1, "dim") if name_of(node) == "mean" and "dtype" not in node.kwargs else None
    return isinstance(dims, (tuple, list)) and sorted(each % 4 if type(each) is int else 0 for each in dims) == [2, 3]


def as_mean_of_rows(node: fx.Node) -> None:
    source: Any = node.args[0] if node.args and _is_over_pixels(node) else None
    x, y = example_of(source), value_of(node)
    if x is None or x.dim() != 4 or x.dtype != y.dtype or not is_dense(x, range(4)):
        return
    if all(type(size) is int and size > 1 for size in x.shape[1:]):
        rows = insert(node, "mean", insert(node, "flatten", source, 2), -1, y.dim() == 4)
        replace(node, insert(node, "unsqueeze", rows, -1) if y.dim() == 4 else rows)
