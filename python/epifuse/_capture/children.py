"""The modules inside a block that a graph cannot simply take in, and how a graph calls them.

One whose wrappers only bring it its weights is offloaded: the graph runs those wrappers, and then the module's own
forward. A linear layer with any other wrapper, a hook or a weight that we cannot read is called as it is.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from epifuse._capture.flag import is_capturing
from epifuse._capture.wrappers import Offloaded, as_offloaded, bring_tensors, is_wrapped
from epifuse._ops.routing import PLAIN_TYPES
from epifuse._torch import COMPILED_CALL, HOOK_TABLES, PLAIN_CALL, buffers_in, children_in, parameters_in, version_of


class Opaque(NamedTuple):
    what: str  # that it has
    is_pure: bool  # so that it changes nothing, and may be called again
    is_linear: bool  # else no graph can call it, since the shape of its result is unknown


Children = tuple[tuple[str, Offloaded | Opaque], ...]


class Surprise(Exception):
    """A child has not done what the graph counted on."""


def child_at(module: nn.Module, path: str) -> Any:
    """`get_submodule`, quickly, and None for one that has gone."""
    child: Any = module
    for part in path.split(".") if path else ():
        child = None if child is None else children_in(child).get(part)
    return child


def _is_linear(module: nn.Module) -> bool:
    return all(type(getattr(module, name, None)) is int for name in ("in_features", "out_features"))


def treatment_of(module: nn.Module | None) -> Offloaded | Opaque | None:
    """None for one that is traced like any code."""
    if module is None:
        return None
    state = vars(module)
    if any(state.get(table) for table in HOOK_TABLES):
        return Opaque("hooks", False, _is_linear(module))
    has_own_call = state.get(COMPILED_CALL) or state.get(PLAIN_CALL)
    if has_own_call or is_wrapped(module):
        offloaded = None if has_own_call else as_offloaded(module)
        return offloaded or Opaque("a wrapper round its forward", False, _is_linear(module))
    for weight in (*parameters_in(module).values(), *buffers_in(module).values()):
        if (
            weight is not None
            and type(weight) not in PLAIN_TYPES
            and _is_linear(module)
            and not nn.parameter.is_lazy(weight)
        ):
            return Opaque(f"a {type(weight).__name__} for a weight", True, True)
    return None


def _outermost(block: nn.Module, treat: Callable[[nn.Module], Offloaded | Opaque | None]) -> Children:
    found: list[tuple[str, Offloaded | Opaque]] = []
    closed: tuple[str, ...] = ()
    for path, module in block.named_modules():
        if path and not path.startswith(closed) and (treatment := treat(module)):
            found.append((path, treatment))
            closed += (f"{path}.",) * isinstance(treatment, Opaque)
    return tuple(found)


def children_of(block: nn.Module) -> Children:
    return _outermost(block, treatment_of)


def with_foreign_linears(block: nn.Module) -> Children:
    """For a block that could not be captured. Quantised layers often call kernels of their own."""

    def treat(module: nn.Module) -> Offloaded | Opaque | None:
        is_foreign = type(module).forward is not nn.Linear.forward and [*filter(_is_linear, module.modules())] == [
            module
        ]
        return Opaque("a forward of its own", False, True) if is_foreign else treatment_of(module)

    return _outermost(block, treat)


class Run:
    """One call of a graph. It keeps the results of children that must not be called twice, in case it is given up."""

    def __init__(self, block: nn.Module, state: Callable[[], Any]) -> None:
        self.block, self._state = block, state
        self._before: Any = None
        self._results: dict[nn.Module, list[Any]] = {}

    def call(self, child: nn.Module, x: Tensor) -> tuple[Any, bool]:
        """Its result, and whether all that the graph has read is as it was."""
        self._before, version = self._before or self._state(), version_of(x)
        try:
            y = child(x)
        except Exception as error:
            self._results.setdefault(child, []).append((error, None))
            raise
        self._results.setdefault(child, []).append((y, x if version_of(x) != version else None))
        return y, bool(self._before) and self._before == self._state() and version_of(x) == version

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """The block's own forward gets those results, and goes on from there."""
        thread, before = threading.get_ident(), {child: getattr(child, COMPILED_CALL) for child in self._results}

        def stand_in(child: nn.Module) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() != thread or not self._results[child]:
                    return (before[child] or getattr(child, PLAIN_CALL))(*args, **kwargs)
                if isinstance(self._results[child][0][0], Exception):
                    raise self._results[child].pop(0)[0]
                y, edited = self._results[child].pop(0)
                if edited is not None and edited is not args[0]:
                    args[0].copy_(edited)
                return y

            return call

        try:
            for child in before:
                vars(child)[COMPILED_CALL] = stand_in(child)
            yield
        finally:
            for child, call in before.items():
                del vars(child)[COMPILED_CALL]
                if call is not None:
                    vars(child)[COMPILED_CALL] = call


class _Running(threading.local):
    run: Run


running = _Running()


def fetch(path: str, tensors: Any) -> list[Tensor]:
    """A node of the graph, which gives an offloaded module's tensors."""
    if is_capturing():
        return [
            torch.empty(shape, dtype=dtype, device=device, requires_grad=needs_grad)
            for *_, shape, dtype, device, needs_grad in tensors
        ]
    brought = bring_tensors(child_at(running.run.block, path))[: len(tensors)]
    if [(x.shape, x.dtype, x.device) for x in brought] != [tuple(each[2:5]) for each in tensors]:
        raise Surprise(f"{path}'s wrappers brought other tensors than they say")
    return brought


def call_child(x: Tensor, path: str, width: int, dtype: torch.dtype, needs_grad: bool, is_pure: bool) -> Tensor:
    """A node of the graph, which calls a linear layer as it is."""
    shape = (*x.shape[:-1], width)
    if is_capturing():
        return x.new_empty(shape, dtype=dtype, requires_grad=needs_grad).clone()
    child = child_at(running.run.block, path)
    y, is_as_it_was = (child(x), True) if is_pure else running.run.call(child, x)
    if not is_as_it_was:
        raise Surprise(f"{path} changes what the block reads")
    is_alike = type(y) is Tensor and (y.shape, y.dtype, y.device) == (shape, dtype, x.device) and y.is_contiguous()
    if not is_alike or (y.requires_grad and not needs_grad):
        raise Surprise(f"{path} gives another kind of result than a linear layer")
    return y
