"""Rules for arithmetic on integers, and for `arange`."""

from typing import Any

import torch
from torch import fx

from epifuse._patterns.spelling import surely
from epifuse._patterns.symbols import value_of
from epifuse._program.builder import COMPUTED, WHOLE, Builder, need
from epifuse._program.rules.table import Rule, move_for, whole_rule_for

_MOST_IN_A_FLOAT = 2**24


def _row(name: str) -> Rule:
    return lambda b, *operands: b.add(f"whole_{name}", [*map(b.operand, operands)])


for _name in ("add", "sub", "mul", "neg", "abs", "maximum", "minimum"):
    whole_rule_for(_name)(_row(_name))


def _division(name: str) -> Rule:
    def rule(b: Builder, input: fx.Node, other: Any) -> int:
        need(isinstance(value_of(other), (int, torch.SymInt)) and surely(value_of(other) > 0))
        return b.add(f"whole_{name}", [b.tensor(input), b.constant(other)])

    return rule


for _name in ("floordiv", "mod"):
    whole_rule_for(_name)(_division(_name))


@whole_rule_for("clamp", "clamp_min")
def _clamp(b: Builder, input: fx.Node, min: Any = None, max: Any = None) -> int:
    value = b.tensor(input)
    for name, bound in ("whole_clamp_min", min), ("whole_clamp_max", max):
        value = value if bound is None else b.add(name, [value, b.constant(bound)])
    return value


@whole_rule_for("clamp_max")
def _clamp_max(b: Builder, input: fx.Node, max: Any) -> int:
    return _clamp(b, input, None, max)


@whole_rule_for("where")
def _where(b: Builder, condition: fx.Node, input: Any, other: Any) -> int:
    return b.add("whole_where", [b.tensor(condition), b.operand(input), b.operand(other)])


@whole_rule_for("masked_fill")
def _masked_fill(b: Builder, input: fx.Node, mask: fx.Node, value: Any) -> int:
    return b.add("contiguous", [_where(b, mask, value, input)], [False, True])


@move_for("arange")
def _arange(
    b: Builder, *given: Any, start: Any = 0, end: Any = None, step: Any = 1, dtype: Any = None, device: Any = None
) -> int:
    """Eager works floats out in float32, which is exact for small whole numbers."""
    if len(given) == (2 if end is None else 1) or len(given) == 3:
        start = given[0]
    first, stride = value_of(start), value_of(given[2] if len(given) == 3 else step)
    need(all(isinstance(each, (int, torch.SymInt)) for each in (first, stride)))
    is_plain, (count,) = surely(first == 0) and surely(stride == 1), b.result.shape
    is_exact = is_plain or surely(abs(first) + abs(stride) * count <= _MOST_IN_A_FLOAT)
    need(b.result.dtype in WHOLE or (b.result.dtype in COMPUTED and is_exact))
    value = b.add("arange", sizes=[count], dtype=torch.int64)
    if not is_plain:
        value = b.add("whole_mul", [value, b.integer(stride)], dtype=torch.int64)
        value = b.add("whole_add", [value, b.integer(first)], dtype=torch.int64)
    return b.add("copy", [value] * 2)
