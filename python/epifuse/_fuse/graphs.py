"""The graphs of all modules of one make, so that a deep model costs what one of its blocks does."""

import collections
import itertools
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from epifuse._capture.children import Children, with_foreign_linears
from epifuse._capture.flag import NeedsFixedSizes, Uncapturable
from epifuse._capture.scales import has_scales
from epifuse._capture.wrappers import original_class
from epifuse._fuse.checker import Checker
from epifuse._ops import overrides
from epifuse._ops.routing import is_pipelined
from epifuse._pipeline import Style
from epifuse._torch import attention_backends, is_any_autocast_on, spelt_out_settings

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture

_MOST_GRAPHS = 40  # for one make and one kind of call. Blocks may differ by a number, such as a rate of dropping
_STALE = 1000  # looks for a graph, after which one that none has found gives up its place
_with_fixed_sizes: set[frozenset[type[nn.Module]]] = set()  # the classes in such blocks, whatever their widths


# What lies at each of the first places of a kind of call.
_PARTS = (
    "`exact` or `replay`",
    "training mode",
    "grad mode",
    "pipelining",
    "autocast",
    "an override of an operator",
    "a setting of cuDNN or attention",
    "the choice of attention's kernels",
    "diffusers' attention backend",
)


def _brief(value: Any) -> Any:
    return (type(value), value.dtype, value.device, value.ndim) if isinstance(value, Tensor) else type(value)


def kind_of_call(module: nn.Module, style: Style, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Calls of one kind are captured, or not, alike. It also holds what no guard watches."""
    attention = getattr(sys.modules.get("diffusers.models.attention_dispatch"), "_AttentionBackendRegistry", None)
    return (
        style,
        module.training,
        torch.is_grad_enabled(),
        is_pipelined(),
        is_any_autocast_on(),
        overrides.generation(),
        spelt_out_settings(),
        attention_backends() if torch.is_grad_enabled() else None,  # only a span holds one's kernels
        # Before diffusers is imported, and with its default, a graph is the same.
        getattr(attention, "_active_backend", "native"),
        *map(_brief, args),
        *map(_brief, kwargs.values()),
    )


def _differences(call: tuple[Any, ...], other: tuple[Any, ...]) -> list[str]:
    names = (*_PARTS, "the number, types, dtypes or ranks of its arguments", "a hook, wrapper or weight of a child")
    a, b = ((*each[: len(_PARTS)], each[len(_PARTS) : -1], each[-1]) for each in (call, other))
    parts = zip(names, a, b, strict=True)
    return [name for name, ours, theirs in parts if ours is not None and theirs is not None and ours != theirs]


class Graphs:
    def __init__(self, name: str) -> None:
        self.name = name
        self.captures: dict[tuple[Any, ...], list[Capture]] = collections.defaultdict(list)
        self.refusals: dict[tuple[Any, ...], list[str]] = collections.defaultdict(list)
        self._looks = 0

    def renew(self) -> None:
        """For a module that has just been fused: nothing that happened to others is held against it."""
        self.refusals.clear()
        self._looks += _STALE

    def refusal(self, call: tuple[Any, ...]) -> str | None:
        """Once two modules have failed and none has been captured, the others need not spend a second on trying."""
        reasons = self.refusals.get(call, ())
        return reasons[-1] if len(reasons) >= 2 and not self.captures[call] else None

    def find(self, call: tuple[Any, ...], scope: dict[str, Any], checker: Checker) -> "Capture | None":
        self._looks += 1
        for capture in self.captures[call]:
            if checker.holds(capture, scope) and capture.is_alive():
                capture.last_found = self._looks
                return capture
        return None

    def why_another(self, call: tuple[Any, ...], scope: dict[str, Any]) -> str | None:
        """Why no graph suits this call, if there is any. The last part of `call` is the block's special children."""
        if captures := self.captures[call]:
            return captures[0].why_not(scope)
        others = (_differences(call, other) for other, captures in list(self.captures.items()) if captures)
        nearest = min(others, key=len, default=None)
        return f"{' and '.join(nearest)} changed" if nearest else None

    def make_room(self, call: tuple[Any, ...]) -> str | None:
        """Why there is none, if every graph is in use."""
        captures = self.captures[call] = [each for each in self.captures[call] if each.is_alive()]
        if len(captures) < _MOST_GRAPHS:
            return None
        oldest = min(captures, key=lambda each: each.last_found)
        if self._looks - oldest.last_found < _STALE:
            return f"modules like it are using {_MOST_GRAPHS} graphs"
        self.captures[call] = [each for each in captures if each is not oldest]
        return None

    def add(self, call: tuple[Any, ...], scope: dict[str, Any], children: Children) -> "Capture | str":
        """A new capture, or why there is none."""
        module, reasons = scope["module"], []
        may_loosen = any(map(has_scales, module.modules()))
        for tried, loosens in itertools.product(
            dict.fromkeys([children, with_foreign_linears(module, children)]), dict.fromkeys([may_loosen, False])
        ):
            try:
                capture = self._capture(call[0], scope, tried, loosens)
            except Uncapturable as error:
                reasons.append(str(error))
            else:
                capture.last_found = self._looks
                self.captures[call] = [capture, *self.captures[call]]  # a later one is more general
                return capture
        self.refusals[call].append(reasons[may_loosen])
        return reasons[may_loosen]

    def _capture(self, style: Style, scope: dict[str, Any], children: Children, loosens: bool) -> "Capture":
        """With `loosens`, adapters' scales are read at each call."""
        from epifuse._capture.calls import Calls  # Dynamo takes two seconds to import
        from epifuse._capture.dynamo import Capture

        kinds = frozenset(map(original_class, scope["module"].modules()))
        if kinds not in _with_fixed_sizes:
            try:
                return Capture(self.name, style, scope, Calls(scope["module"], children, loosens), fixes_sizes=False)
            except NeedsFixedSizes:
                _with_fixed_sizes.add(kinds)
        return Capture(self.name, style, scope, Calls(scope["module"], children, loosens), fixes_sizes=True)


_by_make: dict[tuple[Any, ...], Graphs] = {}


def graphs_of(module: nn.Module) -> Graphs:
    kinds = tuple(map(original_class, module.modules()))
    make = (kinds, tuple((name, _shape(each)) for name, each in module.named_parameters()))
    return _by_make.setdefault(make, Graphs(f"{kinds[0].__name__}_{len(_by_make)}"))


def renew_all() -> None:
    for graphs in list(_by_make.values()):
        graphs.renew()


def _shape(parameter: Tensor) -> Any:
    return None if nn.parameter.is_lazy(parameter) else (type(parameter), parameter.shape)
