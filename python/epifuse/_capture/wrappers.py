"""Other libraries' wrappers round a `forward`: which ones only bring a module its weights, and how to get under any."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from epifuse._ops.routing import PLAIN_TYPES, needs_grad
from epifuse._torch import TENSOR_TABLES, children_in

ORIGINAL_CLASS = "_epifuse_original"  # of the subclass that `fuse` gives a module
_MOVES, _CASTS = ("AlignDevicesHook", "GroupOffloadingHook"), "LayerwiseCastingHook"
_STOPS_CASTING, _TRACKS = "PeftInputAutocastDisableHook", "LayerExecutionTrackerHook"
_MOST_DEPTH = 12


class Offloaded(NamedTuple):
    """What a module's own forward sees under its wrappers."""

    device: torch.device | None  # to which its arguments are sent
    tensors: tuple[
        tuple[str, str, tuple[int, ...], torch.dtype, torch.device, bool], ...
    ]  # table, name, ..., needs grad
    has_hooks: bool  # to run
    stops_casting: bool  # peft's, of a layer's input


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get(ORIGINAL_CLASS, type(module))


def _is_own(forward: Any, module: nn.Module) -> bool:
    own = (type(module).forward, original_class(module).forward)
    return inspect.ismethod(forward) and forward.__self__ is module and forward.__func__ in own


def is_wrapped(module: nn.Module) -> bool:
    """A wrapper that has gone may leave the module's own bound method behind."""
    forward = vars(module).get("forward")
    return forward is not None and not _is_own(forward, module)


def _home_of(function: Any) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_idle_hook(hook: Any) -> bool:
    """Once asked for hidden states, transformers leaves a hook on every layer. It does nothing unless asked again."""
    if _home_of(hook) != "transformers.utils.output_capturing" or "key" not in hook.__code__.co_freevars:
        return False
    collector = hook.__globals__.get("_active_collector")
    key = hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents
    return collector is not None and key not in (collector.get() or ())


def _hooks_of(module: nn.Module) -> list[Any] | None:
    """Outermost first, if every wrapper is accelerate's or diffusers'."""
    hooks: list[Any] = []
    forward = vars(module).get("forward")
    while not _is_own(forward, module):
        wrapper: Any = getattr(forward, "func", None)
        if _home_of(wrapper) == "accelerate.hooks" and not module._hf_hook.no_grad:  # type: ignore[union-attr]
            hooks += getattr(module._hf_hook, "hooks", [module._hf_hook])
            forward = module._old_forward
        elif _home_of(wrapper) == "diffusers.hooks.hooks":
            link = wrapper.__closure__[0].cell_contents
            hooks.append(link.pre_forward.__self__)
            forward = link.original_forward or link.forward
        else:
            return None
    return hooks


def _kind_of(hook: Any) -> str:
    return type(hook).__name__ if type(hook).__module__.startswith(("accelerate.", "diffusers.")) else ""


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    for table in TENSOR_TABLES:
        yield from ((table, name, each) for name, each in vars(module)[table].items() if each is not None)


def _moves_only_its_own(hook: Any, module: nn.Module) -> bool:
    if _kind_of(hook) == "AlignDevicesHook":
        return not (hook.offload and hook.place_submodules and children_in(module))
    modules = hook.group.modules
    return not modules or (modules == [module] and not children_in(module))


def _device_of(given: Any) -> torch.device:
    device = torch.device(given)
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def as_offloaded(module: nn.Module) -> Offloaded | None:
    """If its wrappers do no more than move or cast its own tensors for the length of a call."""
    hooks, device, dtype, has_hooks = _hooks_of(module), None, None, False
    for hook in hooks or ():
        kind = _kind_of(hook)
        if kind in _MOVES and _moves_only_its_own(hook, module):
            given = hook.execution_device if kind == "AlignDevicesHook" else hook.group.onload_device
            device = device if given is None else _device_of(given)
            has_hooks |= getattr(hook, "offload", True) and (kind != "AlignDevicesHook" or any(_own_tensors(module)))
        elif kind == _CASTS and not children_in(module):
            dtype, has_hooks = hook.compute_dtype, True
        elif kind == _TRACKS:
            has_hooks = True
        elif kind != _STOPS_CASTING:
            return None
    if hooks is None or not all(type(each) in PLAIN_TYPES for *_, each in _own_tensors(module)):
        return None
    tensors = tuple(
        (
            table,
            name,
            tuple(x.shape),
            dtype if dtype and x.is_floating_point() else x.dtype,
            device or x.device,
            x.requires_grad,
        )
        for table, name, x in (_own_tensors(module) if has_hooks else ())
    )
    return Offloaded(device, tensors, has_hooks, any(_kind_of(hook) == _STOPS_CASTING for hook in hooks))


def _held(x: Tensor) -> Tensor:
    """Its memory now, whatever the wrappers then put in its place. They may have allocated it on another stream."""
    if x.is_cuda:
        x.record_stream(torch.cuda.current_stream(x.device))
    return x.view_as(x) if needs_grad(x) else x.detach().requires_grad_(x.requires_grad)


def bring_tensors(module: nn.Module) -> list[Tensor]:
    """Those that its wrappers bring. They take memory only until their last use, as in eager."""
    hooks, tensors = _hooks_of(module) or [], [each for *_, each in _own_tensors(module)]
    only_casts = [*map(_kind_of, hooks)] == [_CASTS] and not needs_grad(*tensors)
    if only_casts and all(each.dtype == hooks[0].storage_dtype for each in tensors):  # so that none need be cast back
        return [each.to(hooks[0].compute_dtype).requires_grad_(each.requires_grad) for each in tensors]
    for hook in hooks:
        hook.pre_forward(module)
    tensors = [_held(each) for *_, each in _own_tensors(module)]
    for hook in reversed(hooks):
        hook.post_forward(module, None)
    return tensors


def redirect(module: nn.Module, old: Callable[..., Any], new: Callable[..., Any]) -> bool:
    """Makes the module's wrappers call `new` where they hold on to `old`. Returns whether any did."""
    seen, places = {id(old), id(new)}, []

    def replacement(value: Any, depth: int) -> Any:
        if value is old or (inspect.ismethod(value) and value.__self__ is module and value.__func__ is old):
            places.append(value)
            return new if value is old else types.MethodType(new, module)
        if (
            depth < _MOST_DEPTH
            and id(value) not in seen
            and not isinstance(value, (type, types.ModuleType, nn.Module, Tensor))
        ):
            seen.add(id(value))
            look_into(value, depth + 1)
        return value

    def look_into(holder: Any, depth: int) -> None:
        parts = (holder.func, *holder.args) if isinstance(holder, functools.partial) else ()
        for part in (holder.__func__,) if inspect.ismethod(holder) else parts:
            if part is not old:  # which these cannot be made to give up
                replacement(part, depth)
        for cell in (holder.__closure__ or ()) if inspect.isfunction(holder) else ():
            with contextlib.suppress(ValueError):  # an empty cell
                cell.cell_contents = replacement(cell.cell_contents, depth)
        state: Any = getattr(holder, "__dict__", None)
        for name in list(state) if type(state) is dict else ():
            if holder is not module or name.endswith("forward"):
                state[name] = replacement(state[name], depth)

    look_into(module, 0)
    return bool(places)
