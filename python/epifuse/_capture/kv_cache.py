"""Finds a transformers cache among a block's arguments, and narrows it to the block's own layer."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from torch import is_tensor, nn

from epifuse._capture.narrowing import Narrowed, OwnLayer, OwnPair, learn_methods


def is_narrowed(argument: Any) -> bool:
    return issubclass(type(argument), Narrowed)


def write_back(arguments: Iterable[Any]) -> None:
    for own in filter(is_narrowed, arguments):
        own.write_back()


def widened(result: Any) -> Any:
    """A block may hand its cache back, beside its other results."""
    if type(result) is not tuple:
        return result
    return tuple([each.whole_cache if is_narrowed(each) else each for each in result])


def cache_class() -> Any:
    return getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())


def places_of_caches(args: Sequence[Any], kwargs: dict[str, Any]) -> list[int | str]:
    kind = cache_class()
    places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return [place for place, each in places if isinstance(each, kind)]


def argument_at(place: int | str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return args[place] if isinstance(place, int) else kwargs[place]


def replaced(place: int | str, value: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if isinstance(place, int):
        return (*args[:place], value, *args[place + 1 :]), kwargs
    return args, {**kwargs, place: value}


def parts_of(cache: Any) -> list[Any]:
    """The one that grows comes first. It takes a narrowed cache too."""
    pair = getattr(sys.modules.get("transformers.cache_utils"), "EncoderDecoderCache", None)
    return [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) in (pair, OwnPair) else [cache]


def bytes_in(cache: Any) -> int:
    """In the part that grows, if its layers are as large as the first."""
    layers = getattr(parts_of(cache)[0], "layers", None) or [None]
    return len(layers) * sum(each.nbytes for each in getattr(layers[0], "__dict__", {}).values() if is_tensor(each))


def states_of(cache: Any) -> list[tuple[Any, dict[str, Any]]]:
    return [(layer, dict(vars(layer))) for part in parts_of(cache) for layer in getattr(part, "layers", ())]


def put_back(states: Iterable[tuple[Any, dict[str, Any]]]) -> None:
    for layer, state in states:
        vars(layer).update(state)


def indexed_child(block: nn.Module) -> str | None:
    """The name of a module that holds the block's place in the cache, if all that do agree."""
    places = {vars(each).get("layer_idx"): name for name, each in block.named_modules()}
    places.pop(None, None)
    return next(iter(places.values())) if len(places) == 1 else None


def own_layer(cache: Any, index: int) -> OwnLayer | None:
    """None, unless the cache's `update` does no more than pass the call on."""
    base, kind = cache_class(), type(cache)
    if kind.update is not base.update or kind.__len__ is not base.__len__:
        return None
    if "update" in vars(cache) or getattr(cache, "offloading", True):
        return None
    learn_methods(base)
    if index < len(cache.layers):
        return OwnLayer(cache.layers[index], cache, index)
    return cache.layer_class_to_replicate and OwnLayer(cache.layer_class_to_replicate(), cache, index)


def narrowed(cache: Any, index: int) -> OwnLayer | OwnPair | None:
    own, *cross = (own_layer(part, index) for part in parts_of(cache))
    if not cross:
        return own
    if own is None or cross[0] is None or own.whole_cache is cross[0].whole_cache:
        return None
    return OwnPair(own, cross[0], cache, index)
