"""A plain function, fused as a block would be."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from epifuse._fuse.patch import take_over
from epifuse._fuse.site import Options


@functools.cache
def fused_function(function: Callable[..., Any], *width: int) -> Callable[..., Any]:
    """Each width has its own graphs. Otherwise a second one would leave that axis free, as it does a length."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    module = type(function.__name__, (nn.Module,), {"forward": forward})()
    take_over(module, Options(True, True))
    return module.forward
