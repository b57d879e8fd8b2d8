"""The modules inside a block that a graph cannot simply take in, and how a graph calls them.

One whose wrappers only bring it its weights is offloaded: the graph runs those wrappers, and then the module's own
forward. A linear layer with any other wrapper, a hook or a weight that we cannot read is called as it is. So is one
of ComfyUI's that fetches its weights, and its other layers then get theirs from a node.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from epifuse._capture import comfy
from epifuse._capture.flag import is_capturing
from epifuse._capture.wrappers import Offloaded, as_offloaded, bring_tensors, is_idle_hook, is_wrapped
from epifuse._ops.routing import PLAIN_TYPES
from epifuse._torch import COMPILED_CALL, HOOK_TABLES, PLAIN_CALL, buffers_in, children_in, parameters_in, version_of


class Opaque(NamedTuple):
    what: str  # that it has
    is_pure: bool  # so that it changes nothing, and may be called again
    is_linear: bool  # else no graph can call it, since the shape of its result is unknown


class Fetching(NamedTuple):
    """One of ComfyUI's layers that is not linear."""

    has_bias: bool


Treatment = Offloaded | Opaque | Fetching
Children = tuple[tuple[str, Treatment], ...]
Treat = Callable[[Any], Treatment | None]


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


def _treatment_of(module: nn.Module | None) -> Offloaded | Opaque | None:
    """None for one that is traced like any code."""
    if module is None:
        return None
    state = vars(module)
    has_own_call = state.get(COMPILED_CALL) or state.get(PLAIN_CALL)
    if hooks := [hook for table in HOOK_TABLES for hook in state.get(table, {}).values()]:
        can_skip = all(map(is_idle_hook, hooks)) and not (has_own_call or is_wrapped(module))
        return Offloaded(None, (), False, False) if can_skip else Opaque("hooks", False, _is_linear(module))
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
    if comfy.is_layer(module) and _is_linear(module) and comfy.multiplies_its_own_way(module):
        return Opaque("a forward of its own", True, True)
    return None


def _treatment_while_fetching(module: Any) -> Treatment | None:
    if (usual := _treatment_of(module)) or not comfy.is_layer(module):
        return usual
    if _is_linear(module):
        return Opaque("weights that ComfyUI fetches", True, True)
    return None if getattr(module, "weight", None) is None else Fetching(getattr(module, "bias", None) is not None)


def _way_to_treat(modules: Iterable[nn.Module | None], device: torch.device | None) -> Treat:
    """If one of ComfyUI's layers fetches its weights, all are taken to. Else each mixture would need its own graph."""
    fetches = any(comfy.is_layer(each) and comfy.fetches_weights(each, device) for each in modules)
    return _treatment_while_fetching if fetches else _treatment_of


def _outermost(block: nn.Module, treat: Treat) -> Children:
    found: list[tuple[str, Treatment]] = []
    closed: tuple[str, ...] = ()
    for path, module in block.named_modules():
        if path and not path.startswith(closed) and (treatment := treat(module)):
            found.append((path, treatment))
            closed += (f"{path}.",) * isinstance(treatment, Opaque)
    return tuple(found)


def children_of(block: nn.Module, device: torch.device | None = None) -> Children:
    """`device` is that of the block's input."""
    return _outermost(block, _way_to_treat(block.modules(), device))


def children_at(block: nn.Module, paths: Sequence[str], device: torch.device | None) -> Children:
    """`children_of`, quickly, if only these need a treatment. Guards notice another that comes to need one."""
    modules = [child_at(block, path) for path in paths]
    found = zip(paths, map(_way_to_treat(modules, device), modules), strict=True)
    return tuple([(path, treatment) for path, treatment in found if treatment])


def with_foreign_linears(block: nn.Module, children: Children) -> Children:
    """For a block that could not be captured. Quantised layers often call kernels of their own."""
    usual = {child_at(block, path): treatment for path, treatment in children}

    def treat(module: nn.Module) -> Treatment | None:
        has_own_forward = type(module).forward is not nn.Linear.forward and not comfy.is_layer(module)
        is_foreign = has_own_forward and [*filter(_is_linear, module.modules())] == [module]
        return Opaque("a forward of its own", False, True) if is_foreign else usual.get(module)

    return _outermost(block, treat)


class Run:
    """One call of a graph. It keeps the results of children that must not be called twice, in case it is given up."""

    def __init__(self, block: nn.Module, state: Callable[[], Any]) -> None:
        self.block, self._state = block, state
        self._before: Any = None
        self._results: dict[nn.Module, list[Any]] = {}
        self.kept: list[tuple[Tensor, Tensor]] = []  # see undo.py

    def undo_edits(self) -> None:
        while self.kept:
            Tensor.copy_(*self.kept.pop())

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


def fetch_from_comfy(path: str, layouts: Any, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """A node of the graph, which gives a layer's weight, and its bias if it has one."""
    if is_capturing():
        return [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides in layouts]
    brought = [
        each for each in comfy.cast_weights(child_at(running.run.block, path), dtype, device) if each is not None
    ]
    are_plain = all(type(x) in PLAIN_TYPES and (x.dtype, x.device) == (dtype, device) for x in brought)
    if not are_plain or [(x.shape, x.stride()) for x in brought] != [tuple(each) for each in layouts]:
        raise Surprise(f"{path}'s wrappers brought other tensors than they say")
    return brought


def call_child(x: Tensor, path: str, width: int, dtype: torch.dtype, needs_grad: bool, is_pure: bool) -> Tensor:
    """A node of the graph, which calls a linear layer as it is."""
    shape = (*x.shape[:-1], width)
    if is_capturing():
        return x.new_empty(shape, dtype=dtype, requires_grad=needs_grad).clone()
    child = child_at(running.run.block, path)
    y, is_as_it_was = (comfy.call_keeping_cancel(child, x), True) if is_pure else running.run.call(child, x)
    if not is_as_it_was:
        raise Surprise(f"{path} changes what the block reads")
    is_alike = type(y) is Tensor and (y.shape, y.dtype, y.device) == (shape, dtype, x.device) and y.is_contiguous()
    if not is_alike or (y.requires_grad and not needs_grad):
        raise Surprise(f"{path} gives another kind of result than a linear layer")
    return y
