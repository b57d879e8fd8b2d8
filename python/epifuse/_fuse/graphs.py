"""The graphs of all modules of one make, so that a deep model costs what one of its blocks does."""

import collections
import itertools
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from epifuse._capture.children import Children, with_foreign_linears
from epifuse._capture.flag import Uncapturable
from epifuse._capture.scales import has_scales
from epifuse._capture.wrappers import original_class
from epifuse._ops.routing import is_pipelined

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture

_MOST_GRAPHS = 40  # for one make and one kind of call. Blocks may differ by a number, such as a rate of dropping


def _brief(value: Any) -> Any:
    return (type(value), value.dtype, value.device, value.ndim) if isinstance(value, Tensor) else type(value)


def kind_of_call(module: nn.Module, exact: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Calls of one kind are captured, or not, alike. It also holds what Dynamo's guards do not watch."""
    attention = getattr(sys.modules.get("diffusers.models.attention_dispatch"), "_AttentionBackendRegistry", None)
    return (
        exact,
        module.training,
        len(vars(type(module))),  # an attribute set on our subclass hides the one that is guarded
        torch.is_grad_enabled(),
        is_pipelined(),
        torch._C._is_any_autocast_enabled(),
        # Before diffusers is imported, and with its default, a graph is the same.
        getattr(attention, "_active_backend", "native"),
        *map(_brief, args),
        *map(_brief, kwargs.values()),
    )


class Graphs:
    def __init__(self, name: str, kinds: Iterable[type[nn.Module]]) -> None:
        self.name, self.kinds = name, tuple(dict.fromkeys(kinds))
        self.forwards: list[Any] = []
        self.captures: dict[tuple[Any, ...], list[Capture]] = collections.defaultdict(list)
        self.refusals: dict[tuple[Any, ...], list[str]] = collections.defaultdict(list)

    def refusal(self, call: tuple[Any, ...]) -> str | None:
        """Once two modules have failed and none has been captured, the others need not spend a second on trying."""
        return self.refusals[call][-1] if len(self.refusals[call]) >= 2 and not self.captures[call] else None

    def find(self, call: tuple[Any, ...], scope: dict[str, Any]) -> "Capture | None":
        forwards = [kind.forward for kind in self.kinds]  # Dynamo takes PyTorch's own to be constant
        if forwards != self.forwards:
            self.forwards = forwards
            self.captures.clear()
        for capture in self.captures[call]:
            if capture.holds(scope) and capture.is_alive():
                return capture
        return None

    def add(self, call: tuple[Any, ...], scope: dict[str, Any], children: Children) -> "Capture | str":
        """A new capture, or why there is none."""
        from epifuse._capture.dynamo import Capture  # Dynamo takes two seconds to import

        captures = [each for each in self.captures[call] if each.is_alive()]
        if len(captures) >= _MOST_GRAPHS:
            return f"modules like it have needed {_MOST_GRAPHS} graphs"
        module, reasons = scope["module"], []
        may_loosen = any(map(has_scales, module.modules()))
        for tried, loosens in itertools.product(
            dict.fromkeys([children, with_foreign_linears(module)]), dict.fromkeys([may_loosen, False])
        ):
            try:
                capture = Capture(self.name, call[0], scope, tried, loosens)
            except Uncapturable as error:
                reasons.append(str(error))
            else:
                self.captures[call] = [capture, *captures]  # a later one is more general
                return capture
        self.refusals[call].append(reasons[may_loosen])
        return reasons[may_loosen]


_by_make: dict[tuple[Any, ...], Graphs] = {}


def graphs_of(module: nn.Module) -> Graphs:
    kinds = tuple(map(original_class, module.modules()))
    make = (kinds, tuple((name, _shape(each)) for name, each in module.named_parameters()))
    return _by_make.setdefault(make, Graphs(f"{kinds[0].__name__}_{len(_by_make)}", kinds))


def _shape(parameter: Tensor) -> Any:
    return None if nn.parameter.is_lazy(parameter) else (type(parameter), parameter.shape)
