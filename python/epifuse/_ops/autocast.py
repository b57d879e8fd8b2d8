"""Autocast, which our operators know nothing of: operands are cast before they get there."""

import contextlib
import threading
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from epifuse._ops import operators
from epifuse._ops.autograd import saving_plainly

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)
_CACHES_WITH_GRADIENT = torch.__version__ >= "2.11"


def dtype_on(device: str) -> torch.dtype | None:
    is_on = (device in ("cuda", "cpu") or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def dtype_for(x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would cast x for a linear layer, if it is on."""
    if not isinstance(x, Tensor) or x.dtype == torch.float64:
        return None
    return dtype_on("cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type)


def cast(tensor: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    if isinstance(tensor, Tensor) and tensor.dtype not in (dtype, torch.float64) and tensor.is_floating_point():
        return tensor.to(dtype)
    return tensor


def _caches() -> bool:
    return torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()


def _is_cached(weight: Tensor) -> bool:
    """Whether autocast, if it `_caches`, keeps this one's cast until the region ends."""
    return weight.requires_grad and weight.dtype == torch.float32 and weight.is_leaf and not weight._is_view()


def _needs_gradient(weight: Tensor) -> bool:
    """A cast that autocast keeps needs a gradient even under no_grad, and that decides how eager multiplies."""
    return (
        weight.requires_grad if torch.is_grad_enabled() else _CACHES_WITH_GRADIENT and _caches() and _is_cached(weight)
    )


def cast_weight(weight: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    if torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling() or not isinstance(weight, Tensor):
        return cast(weight, dtype)
    with torch.set_grad_enabled(_needs_gradient(weight)):
        return cast(weight, dtype)


class _Casts(dict[tuple[Any, ...], tuple[Sequence[Tensor], list[Any], list[Any]]]):
    """By the dtype and a list's ids: the list, its state then, and the results."""


_region = threading.local()


def _casts_of_region(device: torch.device) -> _Casts:
    """Python cannot reach autocast's cache. Ours hangs from an entry of it, and so goes when the region ends."""
    casts = getattr(_region, "casts", lambda: None)()
    if casts is None:
        casts = _Casts()
        _region.casts = weakref.ref(casts)
        with torch.enable_grad(), saving_plainly():
            leaf = torch.empty(0, 0, dtype=torch.float32, device=device, requires_grad=True)
            product: Any = torch.mm(leaf, leaf).grad_fn
        product.next_functions[0][0].metadata["epifuse"] = casts
    return casts


def _state_of(weights: Sequence[Tensor]) -> list[Any]:
    return [each._version if each.requires_grad else None for each in weights]


def cast_weights(dtype: torch.dtype, weights: Sequence[Any]) -> list[Any]:
    """Their values as autocast would give them, with no history: in one launch, and once in a region where it would."""
    wide = {place: each for place, each in enumerate(weights) if each is not None and each.dtype != dtype}
    originals, results, key = [*wide.values()], list(weights), (dtype, *map(id, weights))
    # A dispatch mode may count on the same operators each time.
    keeps = originals and _caches() and not torch._C._len_torch_dispatch_stack() and not originals[0].is_inference()
    known = _casts_of_region(originals[0].device) if keeps and _is_cached(originals[0]) else None
    if known is not None and key in known and known[key][1] == _state_of(originals):
        return known[key][2]
    simple = {
        place: each
        for place, each in wide.items()
        if each.dtype == torch.float32 and each.is_cuda and 0 < each.ndim <= 8
    }
    made = dict(zip(simple, operators.call(operators.cast, [*simple.values()], dtype), strict=True)) if simple else {}
    are_cached = known is not None and all(map(_is_cached, originals))
    for place, weight in wide.items():
        result = made[place] if place in made else cast(weight.detach(), dtype)
        results[place] = result.requires_grad_((are_cached and _CACHES_WITH_GRADIENT) or _needs_gradient(weight))
    if known is not None and are_cached:
        known[key] = weights, _state_of(originals), results
    return results


def operands_of(
    x: Tensor, dtype: torch.dtype, weights: Sequence[Any], is_native: bool
) -> tuple[Tensor, Sequence[Any], Sequence[Any]]:
    """x, the weights that gradients must reach, and the values to multiply by. A compiler gets casts it can fuse."""
    if is_native and not torch.compiler.is_dynamo_compiling() and type(x) in (Tensor, torch.nn.Parameter):
        return cast(x, dtype), weights, cast_weights(dtype, weights)
    weights = [cast_weight(weight, dtype) for weight in weights]
    return cast(x, dtype), weights, weights


def disabled(x: Tensor) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if dtype_for(x) is None else torch.autocast(x.device.type, enabled=False)
