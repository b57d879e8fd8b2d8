"""Which sizes a trace leaves free. Where that would be wrong or slow, the block is captured for each size."""

import random
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import DimDynamic

from epifuse import _torch
from epifuse._capture.flag import NeedsFixedSizes, is_capturing
from epifuse._patterns.symbols import function_for, is_symbolic, value_of

_SAMPLES, _LONGEST_SAMPLE = 300, 5000
_MOST_WORK = 20  # divisions in distinct sizes. Shifted windows have hundreds, and take ten times as long to trace
_dynamos_choice = _torch.choose_free_sizes


def choose_free_sizes(x: Any, *args: Any, **kwargs: Any) -> Any:
    """The rows of `mask[:, ::2]` lie twice its length apart only at even lengths, which Dynamo would guard on."""
    choice = _dynamos_choice(x, *args, **kwargs)
    if is_capturing() and type(x) is torch.Tensor and x.layout == torch.strided and not x.is_nested:
        strides = x.stride()
        step = min((stride for size, stride in zip(x.shape, strides, strict=True) if size > 1 and stride), default=1)
        if step > 1 and choice.dynamic_sizes[strides.index(step)] is DimDynamic.DYNAMIC:
            for axis in (axis for axis, stride in enumerate(strides) if stride > step):
                choice.dynamic_strides[axis] = DimDynamic.DYNAMIC
    return choice


def _as_python_has_it(argument: Any, symbols: list[Any]) -> Any:
    """A function of the symbols' values."""
    value = value_of(argument)
    if not isinstance(argument, fx.Node) or not is_symbolic(argument):
        return lambda sizes: value
    if isinstance(value, torch.SymFloat) and argument.op == "call_function":
        operands = [_as_python_has_it(each, symbols) for each in argument.args]
        function: Any = argument.target
        return lambda sizes: function(*[each(sizes) for each in operands])
    evaluate = function_for(symbols, [value.node.expr])
    return lambda sizes: evaluate(*sizes)[0]


def _symbols_behind(node: fx.Node) -> set[Any]:
    inputs = filter(is_symbolic, node.all_input_nodes if isinstance(value_of(node), torch.SymFloat) else ())
    return value_of(node).node.expr.free_symbols.union(*map(_symbols_behind, inputs))


def _is_regrouped(node: fx.Node) -> bool:
    """SymPy takes `n * 0.7 * 0.8` for `n * 0.56`, which rounds otherwise."""
    symbols, chance = sorted(_symbols_behind(node), key=str), random.Random(0)
    written, simplified = _as_python_has_it(node, symbols), function_for(symbols, [value_of(node).node.expr])
    for _ in range(_SAMPLES if symbols else 0):
        sizes = [chance.randrange(2, _LONGEST_SAMPLE) for _ in symbols]
        try:
            if [written(sizes)] != simplified(*sizes):
                return True
        except (ArithmeticError, ValueError):  # no such sizes can come
            continue
    return False


class Lengths:
    def __init__(self) -> None:
        self.work = 0
        self._seen: set[Any] = set()

    def note(self, node: fx.Node) -> None:
        value = value_of(node)
        if isinstance(value, torch.SymFloat) and _is_regrouped(node):
            raise NeedsFixedSizes("it does arithmetic in floats on a length")
        sizes: Any = value.shape if isinstance(value, torch.Tensor) else ()
        new = {each.node.expr for each in sizes if isinstance(each, torch.SymInt)} - self._seen
        self._seen |= new
        self.work += sum(map(_weight, new))
        if self.work > _MOST_WORK:
            raise NeedsFixedSizes("its arithmetic on lengths would take too long to follow")


def _weight(expression: Any) -> int:
    return (type(expression).__name__ in ("FloorDiv", "Mod", "PythonMod")) + sum(map(_weight, expression.args))
