"""How each of PyTorch's operators is written in a program's few."""

from epifuse._program.rules import batch_norms, gathers, integers, resizing, rows, sums, views, windows  # noqa: F401 (they fill the table)
from epifuse._program.rules.arithmetic import complex_product, times
from epifuse._program.rules.copies import assigned, folded, restrided, snapshot, with_kept_value
from epifuse._program.rules.table import FRESH, RULES, SPLITS, VIEWS, has_tensor_for_size, is_indexing, translate

__all__ = [
    "FRESH",
    "RULES",
    "SPLITS",
    "VIEWS",
    "assigned",
    "complex_product",
    "folded",
    "has_tensor_for_size",
    "is_indexing",
    "restrided",
    "snapshot",
    "times",
    "translate",
    "with_kept_value",
]
