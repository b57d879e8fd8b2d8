"""Checks, as a block is traced, that each index which it gives its narrowed cache is its own."""

from typing import Any

from epifuse._capture.flag import Uncapturable
from epifuse._capture.narrowing import OwnItem, OwnLayer
from epifuse._capture.reads import Reads
from epifuse._capture.variables import expression_for, value_in
from epifuse._torch import ConstantVariable

_CHECKED = ...  # in place of an index


class CacheIndices:
    """Its methods take Dynamo's variables."""

    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self.own_layer: Any = None  # that was last used

    def require_own(self, own: Any, index: Any) -> None:
        """Looks at the index without using it, since a use would put a guard on it."""
        number = index.as_python_constant() if index.is_realized() else index.peek_value()
        if number is _CHECKED:
            return
        if type(number) is not int or number != value_in(own).index:
            raise Uncapturable("it uses another layer's cache")
        if type(value_in(own)) is OwnLayer:
            self.own_layer = own
        text = expression_for(index.source) if index.source else str(number)
        if not (text.startswith("L['module']") and text.endswith(".layer_idx")):  # as by default, which is 0
            self._reads.require(f"{text} == {expression_for(own.source)}.index")

    def before_subscript(self, stack: list[Any]) -> None:
        """Dynamo would use the index before it calls `__getitem__`."""
        if issubclass(type(value_in(stack[-2])), OwnItem):
            self.require_own(*stack[-2:])
            stack[-1] = ConstantVariable.create(_CHECKED)
