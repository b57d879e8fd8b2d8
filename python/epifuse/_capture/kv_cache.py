"""Hands a block its own layer of a transformers cache. With the whole, each layer's index would need its own graph."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from torch import is_tensor, nn

from epifuse import _torch
from epifuse._capture.flag import capture


def _require_own_index(context: Any) -> None:
    """Looks at the index without using it, since a use would put a guard on it."""
    index = _torch.translator_of(context).symbolic_locals["layer_idx"]
    if (index.as_python_constant() if index.is_realized() else index.peek_value()) != capture.layer_index:
        context.graph_break("it updates another layer's cache")


class OwnLayer:
    """It has only `update`, so a block that asks for more is not captured. A new layer joins the cache at `attach`."""

    def __init__(self, layer: Any, whole: Any, index: int) -> None:
        self.layer, self.whole_cache, self._index, self._is_updated = layer, whole, index, False

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        _torch.comptime(_require_own_index)
        self._is_updated = True
        return self.layer.update(key_states, value_states, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError(f"it needs {name} of the whole cache")

    def __bool__(self) -> bool:
        raise NotImplementedError("it needs the length of the whole cache")


def attach(arguments: Iterable[Any]) -> None:
    """After a run, adds the layers that the cache's own `update` would have."""
    for own in arguments:
        if type(own) is OwnLayer and own._is_updated and len(layers := own.whole_cache.layers) <= own._index:
            layers += [*(own.whole_cache.layer_class_to_replicate() for _ in range(len(layers), own._index)), own.layer]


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


def bytes_in(cache: Any) -> int:
    """If its layers are as large as the first."""
    layers = getattr(cache, "layers", None) or [None]
    return len(layers) * sum(each.nbytes for each in getattr(layers[0], "__dict__", {}).values() if is_tensor(each))


def states_of(cache: Any) -> list[tuple[Any, dict[str, Any]]]:
    return [(layer, dict(vars(layer))) for layer in getattr(cache, "layers", ())]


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
    if type(cache).update is not cache_class().update or "update" in vars(cache) or getattr(cache, "offloading", True):
        return None
    capture.layer_index = index
    if index < len(cache.layers):
        return OwnLayer(cache.layers[index], cache, index)
    return cache.layer_class_to_replicate and OwnLayer(cache.layer_class_to_replicate(), cache, index)
