"""Where Dynamo would miss a cast of autocast's, it is spelt out, or the block is refused."""

import contextlib
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from epifuse._capture.flag import Uncapturable
from epifuse._capture.variables import tensor_node_in
from epifuse._ops.autocast import dtype_on
from epifuse._ops.routing import HALVES
from epifuse._patterns.autocast import call_of_doubtful_dtype
from epifuse._patterns.spelling import example_of
from epifuse._torch import outside_fake_mode


def interpolate_widened(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return F.interpolate(input.float(), *args, **kwargs)


def widens_to_interpolate(args: Any, kwargs: Any) -> bool:
    """For the variables of a call of `interpolate`. It depends on the mode, the device and the release."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # which the call itself then meets
        given = inspect.signature(F.interpolate).bind(*args, **kwargs).arguments
        x = example_of(tensor_node_in(given["input"].realize()))
        if x is not None and x.dtype in HALVES and dtype_on(x.device.type):
            options = {name: given[name].as_python_constant() for name in ("mode", "antialias") if name in given}
            with outside_fake_mode():
                trial = torch.zeros([1] * x.dim(), dtype=x.dtype, device=x.device)
                return F.interpolate(trial, scale_factor=2.0, **options).dtype == torch.float32
    return False


def refuse_doubtful_dtypes(graph: fx.Graph) -> None:
    if name := call_of_doubtful_dtype(graph, seen_to=["interpolate"]):
        raise Uncapturable(f"it calls {name} under autocast, and only eager knows the dtype of its result")
