"""Stand-ins for tensors and sizes. They hold no values, and each operator on them becomes a node of a graph."""

import operator
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from epifuse._patterns.activations import operators_of_patterns
from epifuse._patterns.epilogues import count_of_parts

# Operators that give one tensor whatever their input, beyond those in the activations' patterns.
_TENSOR_OPERATORS = {
    *("linear", "conv1d", "conv2d", "conv3d", "layer_norm", "rms_norm", "dropout", "glu"),
    *("clamp", "clip", "neg", "exp", "arctan", "square"),
    *("transpose", "permute", "unsqueeze", "squeeze", "flatten", "contiguous", "movedim", "cat"),
}
_PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    "__getitem__": operator.getitem,
    "__add__": operator.add,
    "__sub__": operator.sub,
    "__mul__": operator.mul,
    "__truediv__": operator.truediv,
    "__pow__": operator.pow,
}
_CHANGES_MODE = "it runs its own autograd.Function, or changes the grad mode or autocast"
_TELLTALES = {
    **dict.fromkeys(("item", "tolist", "__bool__", "__float__", "__int__"), "it reads a value on the host"),
    **dict.fromkeys(("view_as", "_set_grad_enabled"), _CHANGES_MODE),  # a Function makes a view of an input it returns
}
CONSTANTS = (type(None), bool, int, float, str, torch.dtype, type(Ellipsis))


class Untraceable(BaseException):
    """Not an Exception, so that a forward's own handlers let it through."""


class Symbol(Tensor):
    node: fx.Node
    kind: type

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def __getattr__(self, name: str) -> NoReturn:
        """A real tensor may have it."""
        raise Untraceable(f"its forward depends on a tensor's {name}")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise Untraceable(f"it sets a tensor's {name}")


class Size:
    """A shape, or one size. Arithmetic on it is recorded, and a decision on it is refused."""

    def __init__(self, recording: "Recording", node: fx.Node, kind: type) -> None:
        self.recording, self.node, self.kind = recording, node, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Satisfies isinstance."""
        return self.kind

    def __getitem__(self, index: int | slice) -> "Size":
        kind = torch.Size if isinstance(index, slice) else int
        return Size(self.recording, self.recording.add(operator.getitem, self, index), kind)

    def __floordiv__(self, other: int) -> "Size":
        return Size(self.recording, self.recording.add(operator.floordiv, self, other), int)

    def _decide(self, *_: object) -> NoReturn:
        raise Untraceable("its forward depends on a tensor's shape")

    __bool__ = __index__ = __len__ = __iter__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _decide  # type: ignore[assignment]
    __mod__ = __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __hash__ = _decide  # type: ignore[assignment]
    __getattr__ = __repr__ = _decide


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")


class Recording(TorchFunctionMode):
    """While it is active no operator runs. Asked for its dtype or device, a symbol answers with the given ones."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.scope: tuple[str, ...] = ()
        self.asked: set[fx.Node] = set()
        self.symbols: list[weakref.ref[Symbol]] = []
        self._answers = {"dtype": dtype, "device": device, "is_cuda": device.type == "cuda"}
        self._modes = (*_modes(), torch.get_autocast_dtype("cuda"))
        self._zero = torch.empty((), device="meta")

    def symbol(self, node: fx.Node, kind: type = Tensor) -> Symbol:
        with torch._C.DisableTorchFunction():
            symbol = Tensor._make_subclass(Symbol, self._zero, True)
        vars(symbol).update(node=node, kind=kind)
        self.symbols.append(weakref.ref(symbol))
        return symbol

    def add(self, target: Callable[..., Any] | str, *arguments: Any, **options: Any) -> fx.Node:
        if (*_modes(), torch.get_autocast_dtype("cuda")) != self._modes:
            raise Untraceable(_CHANGES_MODE)
        op = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(op, target, self.lower(arguments), self.lower(options))
        node.meta["scope"] = self.scope
        return node

    def lower(self, value: Any) -> Any:
        def lower_leaf(leaf: Any) -> Any:
            if isinstance(leaf, (Symbol, Size)):
                return leaf.node
            if isinstance(leaf, (*CONSTANTS, fx.Node)):
                return leaf
            if isinstance(leaf, Tensor):
                raise Untraceable("it runs its own autograd.Function, or uses a tensor that it does not own")
            raise Untraceable(f"it passes on a {type(leaf).__name__}")

        return fx.node.map_aggregate(value, lower_leaf)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self._property(function.__self__.__name__, args[0])
        if name in _TELLTALES:
            raise Untraceable(_TELLTALES[name])
        if name == "size":
            return Size(self, self.add("size", *args, **kwargs), int if args[1:] or kwargs else torch.Size)
        if name in ("tensor", "zeros", "new_zeros") and isinstance(args[-1], (float, tuple)) and not args[-1]:
            return self._zero
        if name == "logaddexp" and any(operand is self._zero for operand in args):
            other = args[args[0] is self._zero]
            args = (self.add(torch.zeros_like, other), other)
        if name in _PYTHON_OPERATORS:
            return self.symbol(self.add(_PYTHON_OPERATORS[name], *args))

        is_method = not any(getattr(library, name, None) is function for library in (torch, F))
        if (
            is_method
            and getattr(Tensor, name, None) is not function
            and getattr(torch._C.TensorBase, name, None) is not function
        ):
            raise Untraceable(f"it calls {name or function}, which fuse does not follow")
        target = name if is_method else function
        if name in ("chunk", "split"):
            return self._parts(name, self.add(target, *args, **kwargs))
        if name.removesuffix("_") in _TENSOR_OPERATORS | operators_of_patterns():
            return self.symbol(self.add(target, *args, **kwargs))
        raise Untraceable(f"it calls {name}, which fuse does not follow")

    def _property(self, name: str, symbol: Any) -> Any:
        if name == "shape":
            return Size(self, self.add("size", symbol), torch.Size)
        if name == "mT":
            return self.symbol(self.add("transpose", symbol, -2, -1))
        if name not in self._answers:
            raise Untraceable(f"its forward depends on a tensor's {name}")
        self.asked.add(self.lower(symbol))
        if len(self.asked) > 1:  # they might be compared, and all symbols answer alike
            raise Untraceable("its forward depends on tensors' dtypes or devices")
        return self._answers[name]

    def _parts(self, name: str, node: fx.Node) -> tuple[Symbol, ...]:
        count = count_of_parts(node)
        if count is None:
            raise Untraceable(f"the number of parts that {name} gives depends on a shape")
        return tuple(self.symbol(self.add(operator.getitem, node, index)) for index in range(count))
