"""Hands a block its own layer of a transformers cache. With the whole, each layer's index would need its own graph."""

import sys
from typing import Any

from torch import nn

from epifuse._capture.flag import capture


def _require_own_index(context: Any) -> None:
    """Looks at the index without using it, since a use would put a guard on it."""
    index = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals["layer_idx"]
    if (index.as_python_constant() if index.is_realized() else index.peek_value()) != capture.layer_index:
        context.graph_break("it updates another layer's cache")


class OwnLayer:
    """It has only `update`, so a block that asks for more is not captured."""

    def __init__(self, layer: Any, whole: Any) -> None:
        self.layer, self._whole = layer, whole

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        from torch._dynamo.comptime import comptime

        comptime(_require_own_index)
        return self.layer.update(key_states, value_states, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError(f"it needs {name} of the whole cache")


def widened(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments as they came."""

    def whole(value: Any) -> Any:
        return value._whole if type(value) is OwnLayer else value

    return tuple(map(whole, args)), {name: whole(value) for name, value in kwargs.items()}


def cache_class() -> Any:
    return getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())


def indexed_child(block: nn.Module) -> str | None:
    """The name of a module that holds the block's place in the cache, if all that do agree."""
    places = {vars(each).get("layer_idx"): name for name, each in block.named_modules()}
    places.pop(None, None)
    return next(iter(places.values())) if len(places) == 1 else None


def own_layer(cache: Any, index: int) -> OwnLayer | None:
    """None, unless the cache's `update` does no more than pass the call on."""
    if type(cache).update is not cache_class().update or getattr(cache, "offloading", True):
        return None
    while len(cache.layers) <= index and cache.layer_class_to_replicate is not None:
        cache.layers.append(cache.layer_class_to_replicate())
    capture.layer_index = index
    return OwnLayer(cache.layers[index], cache) if index < len(cache.layers) else None
