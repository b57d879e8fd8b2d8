"""Collects a program's nodes, as src/ir/program.hpp has them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from epifuse._ops.routing import FLOATS
from epifuse._patterns.symbols import Symbols, expression_of, value_of

ABSENT = -1
FREE = ("input", "constant", "reshape", "permute", "slice", "select", "unsqueeze", "expand", "detach")  # of launches
COMPUTED = (*FLOATS, torch.float64)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
WHOLE = (torch.int32, torch.int64)
WRITABLE = (*COMPUTED, *WHOLE, torch.bool)
READABLE = (*WRITABLE, *FLOAT8, torch.uint8)


class Untranslatable(Exception):
    """This node stays a call of PyTorch."""


def need(holds: Any) -> None:
    if not holds:
        raise Untranslatable


class Step(NamedTuple):
    name: str
    dtype: torch.dtype | None
    inputs: Sequence[int]
    sizes: Sequence[tuple[int, bool]]
    scalars: Sequence[float]


class Builder:
    def __init__(self, symbols: Symbols, device: torch.device) -> None:
        self.symbols, self.device = symbols, device
        self.steps: list[Step] = []
        self.ids: dict[fx.Node, int] = {}
        self.origins: dict[int, fx.Node] = {}  # for each value and call, the first node that it stands for
        self.approvers: dict[int, Callable[..., bool]] = {}  # of calls that are native only on inputs that these pass
        self.orders: dict[int, Any] = {}  # of sums, for orders.py to prove
        self.inputs: list[fx.Node] = []
        # The expressions whose values come with each run, each with an example.
        self.sizes: dict[Any, Any] = dict(zip(symbols.symbols, map(value_of, symbols.nodes), strict=True))
        self.result: Any = None  # the example of the node in hand

    def add(
        self,
        name: str,
        inputs: Sequence[int] = (),
        sizes: Sequence[Any] = (),
        scalars: Sequence[float] = (),
        dtype: torch.dtype | None = None,
    ) -> int:
        dtype = dtype or getattr(self.result, "dtype", None)
        self.steps.append(Step(name, dtype, inputs, [self._size(each) for each in sizes], scalars))
        return len(self.steps) - 1

    def add_call(self, name: str, inputs: Sequence[int], sizes: Sequence[Any] = (), scalars: Sequence[Any] = ()) -> int:
        """A list among the sizes goes as its length and then its items."""
        need(all(isinstance(each, (int, float)) for each in scalars))
        flat = [size for each in sizes for size in ((len(each), *each) if isinstance(each, (tuple, list)) else [each])]
        return self.add(f"call {name}", inputs, flat, scalars)

    def name(self, node: fx.Node, id_: int) -> None:
        self.ids[node] = id_
        self.origins.setdefault(id_, node)

    def _size(self, size: Any) -> tuple[int, bool]:
        size = value_of(size)
        need(isinstance(size, (int, torch.SymInt)))
        expression = expression_of(size)
        if isinstance(expression, int):
            return expression, False
        self.sizes.setdefault(expression, size)
        return list(self.sizes).index(expression), True

    def any_tensor(self, node: Any) -> int:
        if node is None:
            return ABSENT
        need(isinstance(value_of(node), Tensor))
        if node not in self.ids:
            self.name(node, self.add("input", dtype=value_of(node).dtype))
            self.inputs.append(node)
        return self.ids[node]

    def tensor(self, node: Any) -> int:
        """One that a kernel can read."""
        need(node is None or self.suits(value_of(node)))
        return self.any_tensor(node)

    def suits(self, example: Any) -> bool:
        is_readable = isinstance(example, Tensor) and example.dtype in READABLE and example.device == self.device
        return is_readable and not any(isinstance(size, int) and size == 0 for size in example.shape)

    def constant(self, number: Any, dtype: torch.dtype | None = None) -> int:
        """By default in float32, as PyTorch's kernels take Python's numbers."""
        if (dtype or self.result.dtype) in WHOLE:
            return self.integer(number, dtype or self.result.dtype)
        need(isinstance(number, float) or (isinstance(number, int) and abs(number) <= 2**53))  # it goes as a double
        arithmetic = torch.float64 if self.result.dtype == torch.float64 else torch.float32
        return self.add("constant", scalars=[number], dtype=dtype or arithmetic)

    def integer(self, number: Any, dtype: torch.dtype = torch.int64) -> int:
        """What eager makes of a number that the dtype cannot hold is its own affair."""
        limits, number = torch.iinfo(dtype), value_of(number)
        need(isinstance(number, (int, torch.SymInt)))
        is_fixed = isinstance(expression_of(number), int)
        need(limits.min <= expression_of(number) <= limits.max if is_fixed else dtype == torch.int64)
        return self.add("constant", sizes=[number], scalars=[not is_fixed], dtype=torch.int64)

    def operand(self, given: Any, dtype: torch.dtype | None = None) -> int:
        return self.tensor(given) if isinstance(value_of(given), Tensor) else self.constant(given, dtype)
