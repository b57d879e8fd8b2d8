"""Gives a module its plan. The module gets a subclass of its class, of the same name, whose forward tries the plan.

A method set on the instance would break pickling and DataParallel, and a callable object torch.export.
"""

import copyreg
import functools
from typing import Any

import torch
from torch import Tensor, nn

from epifuse import _autocast
from epifuse._fuse.guards import ORIGINAL_CLASS, original_class
from epifuse._fuse.plan import Exactness, Plan, Planner, Variant
from epifuse._routing import FLOATS, is_native

_PLAN = "_epifuse_plan"
_INPUT_DTYPES = (*FLOATS, torch.int64, torch.int32)
_WIDE, _FEW_ROWS = 1024, 8
_fused_classes: dict[tuple[type, Any], type] = {}


def choose(plan: Plan, module: nn.Module, inputs: tuple[Tensor, ...]) -> Variant | None:
    """The variant for these inputs, if our operators take them."""
    if len(inputs) != plan.inputs or not is_native(*inputs, dtypes=_INPUT_DTYPES):
        return None
    for each in inputs[1:]:
        if each is None:
            return None
    half = plan.depends_on_half and (_autocast.dtype_for(inputs[0]) or inputs[0].dtype) == torch.float16
    if plan.depends_on_half and not half and any(each.dtype == torch.float16 for each in inputs):
        return None
    return plan.variants[2 * module.training + half]


def is_host_bound(x: Tensor) -> bool:
    """On a few wide rows cuBLAS is fastest, and reaching it through our operator costs more than fusing saves."""
    if torch.compiler.is_dynamo_compiling() or not x.is_cuda or x.ndim < 2:
        return False
    width = x.shape[1 if x.ndim == 4 else -1]  # an image has its channels second
    return width >= _WIDE and x.numel() <= _FEW_ROWS * width


def _fused_class(kind: type[nn.Module]) -> type:
    recorded = kind.forward
    if (kind, recorded) in _fused_classes:
        return _fused_classes[kind, recorded]

    @functools.wraps(kind.forward)
    def forward(self: nn.Module, *inputs: Any, **options: Any) -> Any:
        plan = getattr(self, _PLAN, None)
        variant = None if plan is None or options else choose(plan, self, inputs)
        arguments = None if variant is None else variant.bind(self)
        if variant is None or arguments is None or kind.forward is not recorded:
            return kind.forward(self, *inputs, **options)
        return (variant.unfused if is_host_bound(inputs[0]) else variant.function)(None, *inputs, *arguments)

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        state = dict(self.__getstate__())
        plan = state.pop(_PLAN, None)
        blank = copyreg._reconstructor  # type: ignore[attr-defined]
        if type(self) is not fused:  # another library has put its class on top
            return kind.__reduce_ex__(self, protocol)
        return (blank, (kind, object, None), state) if plan is None else (restore, (kind, *plan.exactness), state)

    def __setstate__(self: nn.Module, state: dict[str, Any]) -> None:
        kind.__setstate__(self, state)
        if _PLAN in vars(self):
            apply(self, Planner(vars(self)[_PLAN].exactness).plan(self))

    def __prepare_scriptable__(self: nn.Module) -> None:
        raise RuntimeError("torch.jit.script cannot read a fused module: call epifuse.unfuse(model) first, or trace it")

    # Dynamo keeps its cache, and its limit on recompiles, on the code object.
    forward.__code__ = forward.__code__.replace(co_name=f"fused_{kind.__name__}")  # type: ignore[attr-defined]
    members: dict[str, Any] = {each.__name__: each for each in (__reduce_ex__, __setstate__, __prepare_scriptable__)}
    members |= {
        "forward": forward,
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        ORIGINAL_CLASS: kind,
    }
    fused = _fused_classes[kind, recorded] = type(kind)(kind.__name__, (kind,), members)  # type: ignore[misc]
    return fused


def prepare(module: nn.Module) -> type:
    """The class that `apply` gives the module. Only this step can fail."""
    kind = original_class(module)
    return kind if hasattr(kind, ORIGINAL_CLASS) else _fused_class(kind)


def apply(module: nn.Module, plan: Plan) -> None:
    module.__class__ = prepare(module)
    vars(module)[_PLAN] = plan


def is_patched(module: nn.Module) -> bool:
    return _PLAN in vars(module)


def remove(module: nn.Module) -> None:
    """If another library has since put its class on top of ours, ours stays, and does nothing."""
    vars(module).pop(_PLAN, None)
    if original_class(module) is not type(module):
        module.__class__ = original_class(module)


def restore(kind: type[nn.Module], exact_in_eval: bool, exact_in_training: bool) -> nn.Module:
    """Pickles of fused models name this function: keep its name, place and arguments."""
    module: nn.Module = object.__new__(_fused_class(kind))
    vars(module)[_PLAN] = Plan(Exactness(exact_in_eval, exact_in_training))
    return module
