"""A module as its forward sees it while being recorded. Every read becomes a guard, and nothing can be written."""

import functools
import inspect
import types
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor, nn

from epifuse._fuse.guards import MISSING, original_class
from epifuse._fuse.symbols import CONSTANTS, Untraceable

if TYPE_CHECKING:
    from epifuse._fuse.tracer import Tracer

_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools.partial)


def is_constant(value: object) -> bool:
    return all(map(is_constant, value)) if type(value) in (tuple, list) else isinstance(value, CONSTANTS)  # type: ignore[call-overload]


class Place:
    """A module within the site that is being recorded."""

    def __init__(self, tracer: "Tracer", module: nn.Module, index: int, name: str) -> None:
        self.tracer, self.module, self.index, self.name = tracer, module, index, name
        self.kind = original_class(module)
        self.shadow: Any = _Shadow(self)

    def read(self, name: str) -> Any:
        module, tracer = self.module, self.tracer
        if name == "__class__":  # satisfies isinstance and super()
            if self.index > 0:
                tracer.guard("kinds", self.index, self.kind)
            return self.kind
        if name == "training":
            tracer.guard("attributes", self.index, name, tracer.training)
            return tracer.training
        if name == "_modules":
            tracer.guard("containers", self.index, list(module._modules))
            return {key: self.read(key) for key in module._modules}
        if module._modules.get(name) is not None:
            return tracer.child(self, name).shadow
        if name in module._parameters and module._parameters[name] is None:
            tracer.guard("absent", self.index, name)
            return None

        static = inspect.getattr_static(self.kind, name, None)
        if isinstance(static, property):
            return static.__get__(self.shadow)
        if inspect.isfunction(static) and name not in vars(module):
            tracer.vet(static, self.kind)
            tracer.guard("methods", self.index, self.kind, name, static)
            return types.MethodType(static, self.shadow)
        value = getattr(module, name, MISSING)
        if isinstance(value, Tensor):
            return tracer.tensor(self, name, value)
        if not (is_constant(value) or isinstance(value, _FUNCTIONS)) or name == "forward":
            raise Untraceable(f"it reads self.{name}, a {type(value).__name__} that may change unseen")
        if isinstance(value, _FUNCTIONS):
            tracer.vet(value, self.kind)
        tracer.guard("attributes", self.index, name, list(value) if type(value) is list else value)
        if value is MISSING:
            raise AttributeError(name)
        return tuple(value) if type(value) is list else value

    def items(self, key: Any) -> Any:
        if not isinstance(self.module, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
            raise Untraceable(f"it indexes a {self.kind.__name__}")
        children = self.read("_modules")
        if isinstance(self.module, nn.ModuleDict):
            return list(children) if key == slice(None) else children[key]
        return list(children.values())[key]


class _Shadow:
    def __init__(self, place: Place) -> None:
        object.__setattr__(self, "place", place)

    def __getattribute__(self, name: str) -> Any:
        return _place(self).read(name)

    def __setattr__(self, name: str, value: object) -> None:
        raise Untraceable(f"it sets self.{name}")

    def _tell_apart(self, *_: object) -> NoReturn:
        raise Untraceable("it compares, hashes or prints a module")

    __eq__ = __ne__ = __hash__ = __repr__ = _tell_apart

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return _place(self).tracer.call(_place(self), arguments, options)

    def __getitem__(self, key: Any) -> Any:
        return _place(self).items(key)

    def __iter__(self) -> Any:
        return iter(self[:])

    def __len__(self) -> int:
        return len(self[:])

    def __bool__(self) -> bool:
        return not hasattr(self.__class__, "__len__") or len(self) > 0


def _place(shadow: _Shadow) -> Place:
    return object.__getattribute__(shadow, "place")
