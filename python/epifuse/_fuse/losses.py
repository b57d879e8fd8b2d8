"""transformers' models call their `loss_function` outside every block, so it is fused as a function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from epifuse._fuse.site import SITE
from epifuse._ops.cross_entropy import LEAST_CLASSES
from epifuse._ops.proofs import Fallback
from epifuse._ops.routing import HALVES
from epifuse._program import generates_on

NAME = "loss_function"


def has_loss(kind: type) -> bool:
    return isinstance(getattr(kind, NAME, None), property)


def _loss(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """No other call would repay its capture."""
    x: Any = args[0] if args else kwargs.get("logits")
    width = x.shape[-1] if isinstance(x, Tensor) and x.dtype in HALVES and x.dim() > 1 else 0
    is_wide = type(width) is int and width >= LEAST_CLASSES  # under a trace or an export it may be no number
    return (Fallback.fused(function, width) if is_wide and generates_on(x.device) else function)(*args, **kwargs)


def fused_loss(kind: type) -> property:
    """For the subclass. Fusing a closure or a method would keep what it holds alive for good."""
    original = getattr(kind, NAME)

    def get(module: nn.Module) -> Any:
        function = original.fget(module)
        if (
            is_dynamo_compiling()
            or SITE not in vars(module)
            or not inspect.isfunction(function)
            or function.__closure__
        ):
            return function
        return functools.update_wrapper(functools.partial(_loss, function), function)

    return original.getter(get)
