"""Spells out the path that attention takes where it has no kernel, so that its passes can be fused."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.attention import SDPBackend

from epifuse import _torch
from epifuse._compare import inexactness
from epifuse._ops import overrides
from epifuse._ops.proofs import unobserved
from epifuse._ops.routing import FLOATS
from epifuse._patterns.editing import insert, replace
from epifuse._patterns.spelling import read
from epifuse._patterns.symbols import value_of
from epifuse._program.definition import ones_laid_out
from epifuse._program.rules.rows import safe_softmax


def _steps(apply: Callable[..., Any], query: Any, key: Any, value: Any, mask: Any, scale: float, dtype: Any) -> Any:
    """`apply` takes a function, or the name of a method, and its arguments."""
    if dtype != torch.float32 and not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed():
        query, key, value = (apply("float", each) for each in (query, key, value))
    factors = (apply(operator.mul, each, math.sqrt(scale)) for each in (query, apply("transpose", key, -2, -1)))
    scores = apply(operator.add, apply(torch.matmul, *factors), apply("contiguous", mask))
    return apply("to", apply(torch.matmul, apply(safe_softmax, scores), value), dtype)


@functools.cache
def _are_eagers_steps(dtype: torch.dtype, device: torch.device, *key: object) -> bool:
    def apply(function: Any, *arguments: Any) -> Tensor:
        return (getattr(Tensor, function) if isinstance(function, str) else function)(*arguments)

    generator = torch.Generator(device).manual_seed(0)
    query, keys, value, mask = torch.randn(4, 2, 8, 64, 64, generator=generator, dtype=dtype, device=device)
    mask[0, 0, :, 0] = -math.inf
    expected = F.scaled_dot_product_attention(query, keys, value, mask.mT, scale=0.3)
    return inexactness(_steps(apply, query, keys, value, mask.mT, 0.3, dtype), expected) is None


def _has_no_kernel(examples: list[Tensor], scale: float) -> bool:
    """At any setting, as for a mask whose last axis is not contiguous."""
    device = examples[0].device
    if not all(_torch.attention_backends()) or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return False
    with unobserved():
        query, key, value, mask = (ones_laid_out(x.shape, x.stride(), x.dtype, device) for x in examples)
        is_math = _torch.choose_attention(query, key, value, mask, scale=scale) == SDPBackend.MATH.value
        return is_math and _are_eagers_steps(query.dtype, device, _torch.spelt_out_settings(), overrides.generation())


def spell_out_attention(node: fx.Node) -> None:
    call = read(node, "scaled_dot_product_attention")
    if call is None or call["attn_mask"] is None or call["dropout_p"] != 0 or call["is_causal"] or call["enable_gqa"]:
        return
    if _torch.is_any_autocast_on() or node.graph.find_nodes(op="call_function", target=_torch.enter_autocast):
        return
    operands, y = [call[name] for name in ("query", "key", "value", "attn_mask")], value_of(node)
    examples = [value_of(each) for each in operands]
    if not all(x.dtype == y.dtype in FLOATS and all(type(n) is int and n > 0 for n in x.shape) for x in examples):
        return
    scale = 1 / math.sqrt(examples[0].shape[-1]) if call["scale"] is None else call["scale"]
    is_strided = all(type(n) is int for x in examples for n in x.stride()) and examples[3].stride(-1) != 1
    if isinstance(scale, (int, float)) and scale > 0 and is_strided and _has_no_kernel(examples, scale):
        query, key, value, mask = operands
        replace(node, _steps(functools.partial(insert, node), query, key, value, mask, scale, y.dtype))
