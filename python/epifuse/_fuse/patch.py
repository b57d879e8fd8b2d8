"""Gives a module its site. The module gets a subclass of its class, of the same name, whose forward goes through that.

A method set on the instance would break pickling and DataParallel, and a callable object torch.export.
"""

import copyreg
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized

from epifuse._capture.flag import is_capturing
from epifuse._capture.wrappers import ORIGINAL_CLASS, is_wrapped, original_class, redirect
from epifuse._fuse import losses
from epifuse._fuse.blocks import blocks_in, path_to
from epifuse._fuse.introspection import classes_told_apart
from epifuse._fuse.outer import Outer
from epifuse._fuse.site import SITE, Options, Site
from epifuse._ops.routing import wants_definitions
from epifuse._patterns.swiglu import rescaled_swiglu, rescales
from epifuse._torch import ProfilerRange, frame_hook, is_profiling

_TAKES_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_KEEPS_CLASS = "it is parametrised, or the model's code asks for its very class, and `fuse` would give it a subclass"
_fused_classes: dict[type, type] = {}


class _Unwrapped:
    """What lies at the end of our forward's `__wrapped__`.

    `torch.fx` reads the original's parameters from it, and accelerate's `unwrap_model` puts it in the place of ours.
    """

    def __init__(self, forward: Callable[..., Any], original: Any) -> None:
        self._forward, self.__name__, self.__signature__ = forward, original.__name__, inspect.signature(original)
        self.__annotations__ = getattr(original, "__annotations__", {})
        code = inspect.unwrap(original).__code__  # for any but plain parameters, `torch.fx` would rewrite our code
        self.__code__ = code.replace(co_kwonlyargcount=0, co_flags=code.co_flags & ~_TAKES_ANY_ARGUMENTS)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._forward

    def __hash__(self) -> int:
        return hash(self._forward)


def _fused_class(kind: type[nn.Module]) -> type:
    if kind in _fused_classes:
        return _fused_classes[kind]

    @functools.wraps(kind.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        site = getattr(self, SITE, None)
        if site is None:
            pass
        elif not is_dynamo_compiling():
            if not frame_hook():  # else this is a part that the user's torch.compile has skipped
                if not is_profiling():
                    return site.run(kind.forward, self, args, kwargs)
                with ProfilerRange(f"epifuse {kind.__name__} {site.name}".strip()):
                    return site.run(kind.forward, self, args, kwargs)
        elif is_capturing():
            if site.rescales and len(args) == 1 and args[0].dtype == torch.float16:
                return rescaled_swiglu(args[0], getattr(self, "dim", -1))
        elif not wants_definitions():
            from epifuse._capture.on_top import ask_for_pass

            ask_for_pass(site.options.exact_in_training if self.training else site.options.exact_in_eval)
        return heir.forward(self, *args, **kwargs)

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        state = dict(self.__getstate__())
        site = state.pop(SITE, None)
        blank = copyreg._reconstructor  # type: ignore[attr-defined]
        if type(self) is not fused:  # another library has put its class on top
            return kind.__reduce_ex__(self, protocol)
        if site is None:
            return blank, (kind, object, None), state
        return restore, (kind, *site.options, *[True] * isinstance(site, Outer)), state

    def __setstate__(self: nn.Module, state: dict[str, Any]) -> None:
        kind.__setstate__(self, state)
        if isinstance(vars(self).get(SITE), Site):
            take_over(self, vars(self)[SITE].options)

    def __prepare_scriptable__(self: nn.Module) -> None:
        raise RuntimeError("torch.jit.script cannot read a fused module: call epifuse.unfuse(model) first, or trace it")

    vars(forward).update(__wrapped__=_Unwrapped(forward, kind.forward), __signature__=inspect.signature(kind.forward))
    # The user's torch.compile keeps its cache, and its limit on recompiles, on the code object.
    forward.__code__ = forward.__code__.replace(co_name=f"fused_{kind.__name__}")  # type: ignore[attr-defined]
    members: dict[str, Any] = {each.__name__: each for each in (__reduce_ex__, __setstate__, __prepare_scriptable__)}
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    members |= {**names, "forward": forward, ORIGINAL_CLASS: kind}
    members |= {losses.NAME: losses.fused_loss(kind)} if losses.has_loss(kind) else {}
    # Dynamo cannot look into a class that has been allowed in its graphs, as diffusers' blocks are.
    heir = type(kind)(kind.__name__, (kind,), names)  # type: ignore[misc]
    fused = _fused_classes[kind] = type(kind)(kind.__name__, (kind,), members)  # type: ignore[misc]
    return fused


def _new_site(options: Options) -> Site:
    return Site(options, _open_children)


def _change_class(module: nn.Module, kind: Any) -> None:
    """A wrapper holds on to the forward that it found."""
    old, module.__class__ = type(module).forward, kind
    redirect(module, old, kind.forward)
    if not is_wrapped(module):
        vars(module).pop("forward", None)


def give(module: nn.Module, site: Site | Outer) -> None:
    kind = original_class(module)
    _change_class(module, kind if hasattr(kind, ORIGINAL_CLASS) else _fused_class(kind))
    vars(module)[SITE] = site


def _patch(module: nn.Module, options: Options) -> Site:
    site = _new_site(options)
    try:
        give(module, site)
    except Exception as error:  # the class's own rules
        site.refuse_always(f"its class cannot be subclassed: {error}")
    return site


def refused(options: Options, reason: str, children: dict[str, Site] | None = None) -> Site:
    """For the report alone."""
    site = _new_site(options)
    site.refuse_always(reason, children)
    return site


def _must_keep_class(module: nn.Module, told_apart: Collection[type]) -> bool:
    """Removing a parametrisation edits the module's class, and then takes that one's base."""
    return original_class(module) in told_apart or is_parametrized(module)


def take_over_outer(module: nn.Module, outer: Outer, told_apart: Collection[type]) -> Outer:
    try:
        if _must_keep_class(module, told_apart):
            outer.problem = _KEEPS_CLASS
        else:
            give(module, outer)
    except Exception as error:  # the class's own rules
        outer.problem = f"its class cannot be subclassed: {error}"
    return outer


def take_over(block: nn.Module, options: Options, told_apart: Collection[type] = (), name: str = "") -> Site:
    if _must_keep_class(block, told_apart):
        return refused(options, _KEEPS_CLASS, _open_children(block, options, name, told_apart))
    site = _patch(block, options)
    site.name = name
    for module in block.modules():
        if rescales(module, original_class(module).forward):
            (site_of(module) or _patch(module, options)).rescales = True
    return site


def _open_children(
    module: nn.Module, options: Options, name: str, told_apart: Collection[type] = ()
) -> dict[str, Site]:
    told_apart, children = {*told_apart, *classes_told_apart(module)}, blocks_in(module, inside=True)
    return {
        part: site_of(child) or take_over(child, options, told_apart, path_to(name, part)) for part, child in children
    }


def site_of(module: nn.Module) -> Site | None:
    site = vars(module).get(SITE)
    return site if isinstance(site, Site) else None


def remove(module: nn.Module) -> None:
    """If another library has since put its class on top of ours, ours stays, and does nothing."""
    vars(module).pop(SITE, None)
    if original_class(module) is not type(module):
        _change_class(module, original_class(module))


def restore(
    kind: type[nn.Module], exact_in_eval: bool, exact_in_training: bool, replays: bool = True, is_outer: bool = False
) -> nn.Module:
    """Pickles of fused models name this function: keep its name, place and arguments."""
    module: nn.Module = object.__new__(_fused_class(kind))
    vars(module)[SITE] = (Outer if is_outer else _new_site)(Options(exact_in_eval, exact_in_training, replays))
    return module
