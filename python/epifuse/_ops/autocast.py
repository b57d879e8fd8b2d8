"""Autocast, which our operators know nothing of: operands are cast before they get there."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from epifuse._ops import operators
from epifuse._ops.autograd import saving_plainly
from epifuse._torch import count_dispatch_modes, is_any_autocast_on, is_view, version_of

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)
_CACHES_WITH_GRADIENT = torch.__version__ >= "2.11"


def dtype_on(device: str) -> torch.dtype | None:
    is_on = (device in ("cuda", "cpu") or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def dtype_for(x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would cast x for a linear layer, if it is on."""
    if not isinstance(x, Tensor) or (x.is_cuda and not is_any_autocast_on()) or x.dtype == torch.float64:
        return None
    return dtype_on("cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type)


def cast(tensor: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    if isinstance(tensor, Tensor) and tensor.dtype not in (dtype, torch.float64) and tensor.is_floating_point():
        return tensor.to(dtype)
    return tensor


def _caches() -> bool:
    return torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    """No cast is kept, or taken from those that are. Ours still need a gradient wherever a kept one would."""
    before, _region.would_cache = torch.is_autocast_cache_enabled(), _caches()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)
        _region.would_cache = False


def _is_cached(weight: Tensor) -> bool:
    """Whether autocast, if it `_caches`, keeps this one's cast until the region ends."""
    return weight.requires_grad and weight.dtype == torch.float32 and weight.is_leaf and not is_view(weight)


def _needs_gradient(weight: Tensor) -> bool:
    """A cast that autocast keeps needs a gradient even under no_grad, and that decides how eager multiplies."""
    if torch.is_grad_enabled():
        return weight.requires_grad
    return _CACHES_WITH_GRADIENT and (_caches() or vars(_region).get("would_cache", False)) and _is_cached(weight)


def cast_weight(weight: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    if torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling() or not isinstance(weight, Tensor):
        return cast(weight, dtype)
    with torch.set_grad_enabled(_needs_gradient(weight)):
        return cast(weight, dtype)


class _Casts(dict[tuple[Any, ...], tuple[Tensor, int, Tensor]]):
    """By a tensor's id and the kind of cast: the tensor, its version then, and the cast."""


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


def _region_for(tensors: Sequence[Tensor]) -> _Casts | None:
    """If autocast would keep any of their casts. A dispatch mode may count on the same operators each time."""
    first = next(filter(_is_cached, tensors), None) if _caches() and not count_dispatch_modes() else None
    return None if first is None or first.is_inference() else _casts_of_region(first.device)


def _kept(known: _Casts | None, tensor: Tensor, kind: Any) -> Tensor | None:
    entry = known.get((id(tensor), kind)) if known else None
    return entry[2] if entry and entry[1] == version_of(tensor) and tensor.requires_grad else None


def has_kept_any(weights: Sequence[Tensor]) -> bool:
    known, dtype = _region_for(weights), dtype_for(weights[0])
    return bool(known) and any([_kept(known, weight, dtype) is not None for weight in weights])  # noqa: C419


def keep(casts: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Each is a weight, and its cast. They are kept for this region, if autocast would keep them."""
    known = _region_for([weight for weight, _ in casts])
    for weight, result in casts:
        if known is not None and _is_cached(weight):
            known[id(weight), result.dtype] = weight, version_of(weight), result.requires_grad_()


def cast_weights(dtype: torch.dtype, weights: Sequence[Any]) -> list[Any]:
    """Their values as autocast would give them, with no history: in one launch, and once in a region where it would."""
    results = list(weights)
    wide = {place: each for place, each in enumerate(weights) if each is not None and each.dtype != dtype}
    known = _region_for([*wide.values()])
    for place, weight in list(wide.items()) if known else ():
        if (kept := _kept(known, weight, dtype)) is not None:
            results[place] = kept
            del wide[place]
    simple = {
        place: each
        for place, each in wide.items()
        if each.dtype == torch.float32 and each.is_cuda and 0 < each.ndim <= 8
    }
    made = dict(zip(simple, operators.call(operators.cast, [*simple.values()], dtype), strict=True)) if simple else {}
    for place, weight in wide.items():
        result = made[place] if place in made else cast(weight.detach(), dtype)
        is_kept = known is not None and _is_cached(weight)
        results[place] = result.requires_grad_((is_kept and _CACHES_WITH_GRADIENT) or _needs_gradient(weight))
        if known is not None and is_kept:
            known[id(weight), dtype] = weight, version_of(weight), result
    return results


def _cast_input(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast keeps the cast of any leaf that trains, and not only a weight's."""
    known = _region_for([x]) if x.dtype != dtype and torch.is_grad_enabled() else None
    if known is None:
        return cast(x, dtype)
    if (result := _kept(known, x, (dtype, "with history"))) is None:
        result = x.to(dtype)
        known[id(x), (dtype, "with history")] = x, version_of(x), result
    return result


def operands_of(
    x: Tensor, dtype: torch.dtype, weights: Sequence[Any], is_native: bool
) -> tuple[Tensor, Sequence[Any], Sequence[Any]]:
    """x, the weights that gradients must reach, and the values to multiply by. A compiler gets casts it can fuse."""
    if is_native and not torch.compiler.is_dynamo_compiling() and type(x) in (Tensor, torch.nn.Parameter):
        return _cast_input(x, dtype), weights, cast_weights(dtype, weights)
    weights = [cast_weight(weight, dtype) for weight in weights]
    return cast(x, dtype), weights, weights


def disabled(x: Tensor) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if dtype_for(x) is None else torch.autocast(x.device.type, enabled=False)
