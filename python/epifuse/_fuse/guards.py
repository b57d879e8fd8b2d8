"""What a recorded forward relied on. It is checked at every call, so that later changes to a model are obeyed."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as _hooks

from epifuse._routing import PLAIN_TYPES

ORIGINAL_CLASS = "_epifuse_original"
MISSING = "<epifuse: no such attribute>"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# Gives a graph's further arguments, or None if the site is no longer as it was recorded.
Binder = Callable[[nn.Module], list[Any] | None]


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get(ORIGINAL_CLASS, type(module))


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, table) for table in _HOOKS)


def _has_global_hooks() -> bool:
    forward = _hooks._global_forward_hooks or _hooks._global_forward_pre_hooks
    return bool(forward or _hooks._global_backward_hooks or _hooks._global_backward_pre_hooks)


@dataclasses.dataclass
class Guards:
    """Modules are named by number: 0 is the site, and child i of `children` is i + 1.

    No module or tensor is held here, so the guards serve copies, replicas and other modules of the same make.
    """

    children: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    kinds: list[tuple[int, type]] = dataclasses.field(default_factory=list)
    # Children whose forward was followed, and not called.
    inlined: list[tuple[int]] = dataclasses.field(default_factory=list)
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

    def compile(self) -> Binder:
        """Straight-line code, since at one row a loop over these lists would cost what fusing saves."""
        names: dict[str, Any] = {"PLAIN": PLAIN_TYPES, "MISSING": MISSING, "has_global_hooks": _has_global_hooks}

        def constant(value: Any) -> str:
            names[f"c{len(names)}"] = value
            return f"c{len(names) - 1}"

        def refuse(*conditions: str) -> None:
            lines.append(f"if {' or '.join(conditions)}: return None")

        lines = ["d0 = m0.__dict__"]
        for index, (parent, name) in enumerate(self.children, 1):
            lines.append(f"m{index} = d{parent}['_modules'].get({name!r})")
            refuse(f"m{index} is None")
            lines.append(f"d{index} = m{index}.__dict__")
        if self.inlined:
            refuse("has_global_hooks()")
        for index, kind in self.kinds:
            known = constant(kind)
            refuse(
                f"type(m{index}) is not {known} and getattr(type(m{index}), {ORIGINAL_CLASS!r}, None) is not {known}"
            )
        for (index,) in self.inlined:
            refuse(*(f"d{index}[{table!r}]" for table in _HOOKS), f"d{index}.get('_compiled_call_impl') is not None")
        for index, kind, name, function in self.methods:
            refuse(f"getattr({constant(kind)}, {name!r}) is not {constant(function)}", f"{name!r} in d{index}")
        for index, name, value in self.attributes:
            lines.append(f"now = getattr(m{index}, {name!r}, MISSING)")
            refuse(f"type(now) is not {constant(type(value))}", f"now != {constant(value)}")
        for index, keys in self.containers:
            refuse(f"list(d{index}['_modules']) != {constant(keys)}")
        for index, name in self.absent:
            refuse(f"d{index}['_parameters'].get({name!r}, MISSING) is not None")
        for slot, (index, name) in enumerate(self.tensors):
            lines.append(f"t{slot} = d{index}['_parameters'].get({name!r})")
            lines.append(f"if t{slot} is None: t{slot} = getattr(m{index}, {name!r}, None)")
            refuse(f"type(t{slot}) not in PLAIN")
        arguments = [*(f"t{slot}" for slot in range(len(self.tensors))), *(f"m{index}" for index in self.called)]
        lines.append(f"return [{', '.join(arguments)}]")
        exec(compile("\n    ".join(["def bind(m0):", *lines]), "<epifuse guards>", "exec"), names)
        return names["bind"]
