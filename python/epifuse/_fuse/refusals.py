"""Why a call runs a module's own forward, as far as that can be told with no capture."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from epifuse import _torch
from epifuse._ops import routing
from epifuse._program import generates_on
from epifuse._torch import count_dispatch_modes

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture

NO_GAIN = "it has nothing that we run faster"
_WIDE, _FEW_ROWS = 1024, 8


class Refusal(NamedTuple):
    reason: str
    tries_children: bool = True
    call: tuple[Any, ...] | None = None  # if it has just been noted for this kind of call
    capture: "Capture | None" = None
    is_lasting: bool = False


@functools.cache
def lack_of_support() -> str | None:
    """Warns once, if this PyTorch cannot be captured with."""
    names = _torch.lacking_for_capture()
    if names:
        routing.warn(
            f"epifuse runs plain PyTorch, because PyTorch {torch.__version__} has no {names}. Upgrade epifuse."
        )
    return names and f"this PyTorch has no {names}"


def watcher() -> str | None:
    """What would miss the operators that we fuse."""
    if routing.wants_definitions() or _torch.is_fx_tracing():
        return "the reference route was asked for, or it is being traced or transformed"
    if _torch.has_global_hooks():
        return "there are global hooks"
    # Those of selective checkpointing get to see our products.
    is_watched = count_dispatch_modes() and not all(
        type(each) in _torch.CHECKPOINT_MODES for each in _torch.dispatch_modes()
    )
    modes = _torch.count_function_modes() and _torch.function_modes()
    if is_watched or (modes and not all(type(mode) is _torch.DeviceContext for mode in modes)):
        return "a mode is watching PyTorch's operators"
    return None


def input_problem(x: Any) -> str | None:
    if not isinstance(x, Tensor):
        return None
    if not (routing.has_kernels(x.get_device()) if x.is_cuda else x.is_cpu and routing.has_kernels(-1)):
        return f"we have no kernels for {x.device}"
    # On a few wide rows cuBLAS is fastest, and reaching it through our Python costs more than fusing saves.
    width = x.shape[1 if x.ndim == 4 else -1] if x.is_cuda and x.ndim > 1 else 0  # an image has its channels second
    if width >= _WIDE and x.numel() <= _FEW_ROWS * width and (torch.is_grad_enabled() or not generates_on(x.device)):
        return "on so few rows the host is the limit"
    return None
