"""What a recorded forward relied on. It is checked at every call, so that later changes to a model are obeyed."""

import dataclasses
from typing import Any

from torch import nn
from torch.nn.modules import module as _hooks

from epifuse._routing import PLAIN_TYPES

ORIGINAL_CLASS = "_epifuse_original"
MISSING = "<epifuse: no such attribute>"


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get(ORIGINAL_CLASS, type(module))


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks)


def _has_global_hooks() -> bool:
    forward = _hooks._global_forward_hooks or _hooks._global_forward_pre_hooks
    return bool(forward or _hooks._global_backward_hooks or _hooks._global_backward_pre_hooks)


@dataclasses.dataclass
class Guards:
    """Modules are named by number: 0 is the site, and child i of `children` is i + 1.

    No module or tensor is held here, so the guards serve copies, replicas and other modules of the same make.
    """

    children: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    # Children whose forward was followed, and not called.
    inlined: list[tuple[int, type]] = dataclasses.field(default_factory=list)
    methods: list[tuple[int, type, str, Any]] = dataclasses.field(default_factory=list)
    attributes: list[tuple[int, str, Any]] = dataclasses.field(default_factory=list)
    containers: list[tuple[int, list[str]]] = dataclasses.field(default_factory=list)
    absent: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    # What the graph takes after its inputs: tensors, then the children that it calls.
    tensors: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    called: list[int] = dataclasses.field(default_factory=list)

    def lists(self) -> list[list[Any]]:
        return [getattr(self, field.name) for field in dataclasses.fields(self)]

    def modules(self, site: nn.Module) -> list[Any] | None:
        modules: list[Any] = [site]
        for parent, name in self.children:
            child = modules[parent]._modules.get(name)
            if child is None:
                return None
            modules.append(child)
        return modules

    def bind(self, site: nn.Module) -> list[Any] | None:
        """The graph's further arguments, or None if the site is no longer as it was recorded."""
        modules = self.modules(site)
        if modules is None or (self.inlined and _has_global_hooks()):
            return None
        for index, kind in self.inlined:
            child = modules[index]
            if type(child) is not kind and getattr(type(child), ORIGINAL_CLASS, None) is not kind:
                return None
            if has_hooks(child) or child._compiled_call_impl is not None:
                return None
        for index, kind, name, function in self.methods:
            if getattr(kind, name) is not function or name in modules[index].__dict__:
                return None
        for index, name, value in self.attributes:
            now = getattr(modules[index], name, MISSING)
            if type(now) is not type(value) or now != value:
                return None
        for index, names in self.containers:
            if list(modules[index]._modules) != names:
                return None
        for index, name in self.absent:
            if modules[index]._parameters.get(name, MISSING) is not None:
                return None
        arguments = []
        for index, name in self.tensors:
            tensor = modules[index]._parameters.get(name)
            if tensor is None:
                tensor = getattr(modules[index], name, None)
            if type(tensor) not in PLAIN_TYPES:
                return None
            arguments.append(tensor)
        for index in self.called:
            arguments.append(modules[index])
        return arguments
