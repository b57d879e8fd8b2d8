"""ComfyUI's layers, which bring in and patch their own weights at each call.

While a block's weights all lie ready, it is traced like any code. Otherwise ComfyUI's own code fetches them, unseen by
any guard, so that another LoRA or strength needs no other graph.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

_OPS = "comfy.ops"
_PLAIN_LINEAR = "disable_weight_init.Linear."


def is_layer(module: nn.Module | None) -> bool:
    return _OPS in sys.modules and hasattr(type(module), "comfy_cast_weights")


def fetches_weights(layer: Any, device: torch.device | None) -> bool:
    """As for a LoRA that is not merged, a weight that is offloaded, or one in dynamic VRAM."""
    if layer.weight_function or layer.bias_function or "_v" in vars(layer):
        return True
    weight = getattr(layer, "weight", None)
    return isinstance(weight, Tensor) and device not in (None, weight.device)


def multiplies_its_own_way(linear: nn.Module) -> bool:
    """As with float8 products, or weights that have scales."""
    methods = (getattr(type(linear), name, None) for name in ("forward", "forward_comfy_cast_weights"))
    return not all(getattr(each, "__qualname__", "").startswith(_PLAIN_LINEAR) for each in methods)


def is_cast(function: Any) -> bool:
    return function is getattr(sys.modules.get(_OPS), "cast_bias_weight", False)


def asks_before_looking_for_cancel(frame: Any) -> bool:
    """It takes a lock unless it is being compiled. The nodes look once for each block instead."""
    return frame.f_code.co_name == "run_every_op" and frame.f_globals.get("__name__") == _OPS


def call_keeping_cancel(layer: nn.Module, x: Tensor) -> Any:
    """A layer that sees Cancel forgets it. We may call that layer again, and it must then stop again."""
    try:
        return layer(x)
    except Exception as error:
        management = sys.modules.get("comfy.model_management")
        if management and isinstance(error, management.InterruptProcessingException):
            management.interrupt_current_processing(True)
        raise


def cast_weights(layer: nn.Module, dtype: torch.dtype, device: torch.device) -> list[Tensor | None]:
    """Its weight and bias, in memory that stays as it is for as long as they are kept."""
    ops: Any = sys.modules[_OPS]
    if not hasattr(ops, "uncast_bias_weight"):
        return list(ops.cast_bias_weight(layer, dtype=dtype, device=device, bias_dtype=dtype))
    *lent, loan = ops.cast_bias_weight(layer, dtype=dtype, device=device, bias_dtype=dtype, offloadable=True)
    try:
        return [each if each is None or loan is None else each.clone() for each in lent]
    finally:
        ops.uncast_bias_weight(layer, *lent, loan)
