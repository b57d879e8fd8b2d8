"""What a block is handed in place of a transformers cache. With the whole, each layer's index would need its own graph.

Dynamo traces these classes. They answer as the cache would about the block's own layer, and refuse anything else.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from epifuse import _torch
from epifuse._capture.flag import Uncapturable, capture

# The methods of a Cache that see only the layer whose index they are given.
_BY_LAYER = """
    get_seq_length get_query_offset has_previous_state increase_count is_recording_past get_conv_state update_conv_state
    get_recurrent_state update_recurrent_state get_recurrent_states_to_keep get_compression_tail
    update_compressed_states update_indexer get_mask_sizes
"""
_OF_A_LENGTH = ("get_seq_length", "get_query_offset")  # which is 0 for a layer that is not there, as for a new one
_OF_THE_WHOLE = ("get_seq_length", "has_previous_state")  # which, with no index, only read a layer of their choice


def _check_while_tracing(context: Any) -> None:
    translator = _torch.translator_of(context)
    own, index = (translator.symbolic_locals[name] for name in ("own", "layer_idx"))
    try:
        capture.observers[id(translator.output)].cache_indices.require_own(own, index)
    except Uncapturable as error:
        capture.refusal = capture.refusal or (Uncapturable, str(error))
        raise


def _check(own: "Narrowed", layer_idx: Any) -> None:
    _torch.comptime(_check_while_tracing)


class Unanswerable(Exception):
    """The observer ends the trace where one is made, so that no `except` of the model's sees it."""


class Narrowed:
    """None of these may outlive the call."""

    whole_cache: Any
    index: int

    def __getattr__(self, name: str) -> Any:
        raise Unanswerable(f"it needs {name} of the whole cache")

    def __len__(self) -> int:
        raise Unanswerable("it needs the length of the whole cache")

    def __iter__(self) -> Any:
        raise Unanswerable("it needs every layer of the whole cache")


class OwnItem(Narrowed):
    """A list or dict with an entry for each layer, of which only the block's own can be reached."""

    def __init__(self, whole: Any, index: int, value: Any, has_value: bool) -> None:
        self.whole_cache, self.index, self.value, self.has_value = whole, index, value, has_value

    def __getitem__(self, layer_idx: int) -> Any:
        _check(self, layer_idx)
        if not self.has_value:
            raise Unanswerable("it needs an entry that its cache lacks")
        return self.value


class OwnLayer(Narrowed):
    """A new layer joins the cache only once the run is over."""

    def __init__(self, layer: Any, whole: Any, index: int) -> None:
        self.whole_cache, self.index, self.layer, self._is_updated = whole, index, layer, False
        self.layers = OwnItem(whole.layers, index, layer, index < len(whole.layers))
        self._has_layers, self.is_first = bool(whole.layers), index == 0
        self._static: tuple[Tensor, ...] = ()

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        _check(self, layer_idx)
        self._is_updated = True
        return self.layer.update(key_states, value_states, *args, **kwargs)

    def work_on_a_copy(self) -> Any:
        """Which it returns."""
        self.layer = self.layers.value = copy.copy(self.layer)
        return self.layer

    def for_reading(self) -> Any:
        """The whole cache. The observer notes the call, since a link would show the block stale layers."""
        return self.whole_cache

    def has_layer(self) -> bool:
        return self._is_updated or self.layers.has_value

    def __bool__(self) -> bool:
        return self._is_updated or self._has_layers

    def mark_static_address(self, x: Tensor) -> None:
        """Traced in place of Dynamo's own, which no graph may call."""
        self._static = (*self._static, x)

    def write_back(self) -> None:
        """After a run, does to the whole cache what the block would have done."""
        if self._is_updated and len(layers := self.whole_cache.layers) <= self.index:
            new = self.whole_cache.layer_class_to_replicate
            layers += [*(new() for _ in range(len(layers), self.index)), self.layer]
        for each in self._static:
            _torch.mark_static_address(each)


def _by_layer(base: Any, name: str) -> Callable[..., Any]:
    method = getattr(base, name)
    parameters = list(inspect.signature(method).parameters.values())[1:]
    place = [each.name for each in parameters].index("layer_idx")
    default = None if parameters[place].default is inspect.Parameter.empty else parameters[place].default

    def call(own: OwnLayer, *args: Any, **kwargs: Any) -> Any:
        if getattr(own.whole_cache, name).__func__ is not method or not (own.has_layer() or name in _OF_A_LENGTH):
            raise Unanswerable(f"it needs {name} of the whole cache")
        if name in _OF_THE_WHOLE and len(args) + len(kwargs) == 0 and (default is None or not own.is_first):
            if default is None and not own.layers.has_value:
                raise Unanswerable(f"it needs {name} of the whole cache")
            return method(own.for_reading())
        if place < len(args):
            _check(own, args[place])
            return method(base(layers=[own.layer]), *args[:place], 0, *args[place + 1 :], **kwargs)
        _check(own, kwargs.get("layer_idx", default))
        return method(base(layers=[own.layer]), *args, **{**kwargs, "layer_idx": 0})

    return call


@functools.cache
def learn_methods(base: type) -> None:
    """Those that this release's Cache has."""
    for name in _BY_LAYER.split():
        if hasattr(base, name) and "layer_idx" in inspect.signature(getattr(base, name)).parameters:
            setattr(OwnLayer, name, _by_layer(base, name))


class OwnFlag(OwnItem):
    """In `is_updated`, which says whether the keys of a layer's cross-attention are there yet."""

    is_set = False

    def get(self, layer_idx: int, default: Any = None) -> Any:
        _check(self, layer_idx)
        return self.value if self.has_value else default

    def __setitem__(self, layer_idx: int, value: Any) -> None:
        _check(self, layer_idx)
        self.value, self.has_value, self.is_set = value, True, True


class OwnPair(Narrowed):
    """Of an encoder-decoder model's cache."""

    def __init__(self, own: OwnLayer, cross: OwnLayer, whole: Any, index: int) -> None:
        self.whole_cache, self.index, self.self_attention_cache, self.cross_attention_cache = whole, index, own, cross
        self.is_updated = OwnFlag(whole.is_updated, index, whole.is_updated.get(index), index in whole.is_updated)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.self_attention_cache.get_seq_length(layer_idx)

    def __bool__(self) -> bool:
        return bool(self.self_attention_cache)

    def write_back(self) -> None:
        self.self_attention_cache.write_back()
        self.cross_attention_cache.write_back()
        if self.is_updated.is_set:
            self.whole_cache.is_updated[self.index] = self.is_updated.value
