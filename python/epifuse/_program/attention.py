"""Whether a span can hold a call of attention: src/torch/attention.cpp must do just what PyTorch is seen to do."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from epifuse import _torch
from epifuse._ops import overrides
from epifuse._ops.autograd import saving_plainly
from epifuse._ops.proofs import unobserved
from epifuse._patterns.history import needs_gradient
from epifuse._patterns.spelling import read
from epifuse._patterns.symbols import hint_of, value_of
from epifuse._program.builder import Builder
from epifuse._program.definition import ones_laid_out

_PREFIX, _SEEN = "_scaled_dot_product_", "epifuse_attention"
# Each kernel's backend, and the initials of the types that it and then its backward take and give.
_KERNELS = {
    "flash_attention": (SDPBackend.FLASH_ATTENTION, "TTTfbbO TTTTiiTTT TTTTTTTTiifbTTO TTT"),
    "flash_attention_for_cpu": (SDPBackend.FLASH_ATTENTION, "TTTfbOO TT TTTTTTfbOO TTT"),
    "efficient_attention": (SDPBackend.EFFICIENT_ATTENTION, "TTTObfbO TTTT TTTTTTTTTfLbO TTTT"),
    "cudnn_attention": (SDPBackend.CUDNN_ATTENTION, "TTTObfbbO TTTTiiTTT TTTTTTTTTTTiifbO TTT"),
}


class Attention(NamedTuple):
    inputs: Sequence[Any]  # the query, key, value and mask
    options: dict[str, Any]
    backend: SDPBackend
    left_out: float  # what is added where a boolean mask is false

    @property
    def has_boolean_mask(self) -> bool:
        return self.inputs[3] is not None and value_of(self.inputs[3]).dtype == torch.bool


class _Called(Exception):
    """Its arguments are a kernel's name, and what that was given."""


class _StoppingAtKernel(_torch.DispatchMode):
    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.name().partition(_PREFIX)[2]
        if not name:
            return operator(*args, **kwargs or {})
        given = dict(zip((each.name for each in _torch.schema_of(operator).arguments), args, strict=False))
        raise _Called(name, given | (kwargs or {}))


def _initials(name: str) -> str:
    schemas = (_torch.schema_of(getattr(torch.ops.aten, _PREFIX + name + end).default) for end in ("", "_backward"))
    return " ".join("".join(str(x.type)[0] for x in xs) for each in schemas for xs in (each.arguments, each.returns))


def _zeros_for(node: fx.Node) -> Tensor:
    x = value_of(node)
    zeros = ones_laid_out([*map(hint_of, x.shape)], [*map(hint_of, x.stride())], x.dtype, x.device).zero_()
    return zeros.requires_grad_(x.requires_grad)


def _watched(inputs: Sequence[Any], options: dict[str, Any]) -> Attention | None:
    query, key, value, mask = given = [each and _zeros_for(each) for each in inputs]
    if _torch.choose_attention(*given, **options) not in [backend.value for backend, _ in _KERNELS.values()]:
        return None
    try:
        with _StoppingAtKernel():
            F.scaled_dot_product_attention(query, key, value, mask, **options)
    except _Called as called:
        name, seen = called.args
    else:
        return None
    added, scale = seen.get("attn_bias", seen.get("attn_mask")), options["scale"]
    is_as_given = (
        all(seen[part] is x for part, x in (("query", query), ("key", key), ("value", value)))
        and all(seen.get(part, 0) == options[part] for part in ("dropout_p", "is_causal"))
        and seen.get("scale") in (scale, 1 / math.sqrt(query.shape[-1]) if scale is None else scale)
        and (added is None) == (mask is None)
    )
    if not (is_as_given and name in _KERNELS and _initials(name) == _KERNELS[name][1]):
        return None
    return Attention(inputs, options, _KERNELS[name][0], 0 if added is None else added[(0,) * added.dim()].item())


def attention_of(node: fx.Node, builder: Builder) -> Attention | None:
    options = read(node, "scaled_dot_product_attention")
    if options is None or not needs_gradient(node) or any("attention" in each for each in overrides.overridden()):
        return None
    inputs, dtype = [options.pop(name) for name in ("query", "key", "value", "attn_mask")], value_of(node).dtype
    if _SEEN not in node.meta:
        examples = [value_of(each) for each in inputs if each is not None]
        is_plain = all(builder.suits(x) and (x.dtype == dtype or x.dtype == torch.bool) for x in examples)
        is_fixed = not any(isinstance(each, fx.Node) for each in options.values()) and not needs_gradient(inputs[3])
        can_watch = builder.device.type != "cuda" or not torch.cuda.is_current_stream_capturing()
        with unobserved(), saving_plainly(), torch.enable_grad():
            node.meta[_SEEN] = _watched(inputs, options) if is_plain and is_fixed and can_watch else None
    return node.meta[_SEEN] and node.meta[_SEEN]._replace(inputs=inputs)


def define(attention: Attention, _: Any, inputs: Sequence[Any], saved: Sequence[Any]) -> list[Tensor]:
    """Each backend has its own way of dropping."""
    mask = saved[-1] if attention.has_boolean_mask else inputs[3]
    with sdpa_kernel(attention.backend) if attention.options["dropout_p"] else contextlib.nullcontext():
        return [F.scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], mask, **attention.options)]
