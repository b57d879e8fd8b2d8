"""Decoding blocks that follow one another in a link, and run as one function."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from epifuse import _torch
from epifuse._capture import kv_cache
from epifuse._capture.children import Surprise
from epifuse._capture.flag import Uncapturable
from epifuse._capture.linked import BlockCall
from epifuse._capture.narrowing import OwnPair
from epifuse._fuse.choice import Chooser
from epifuse._replay.stack import stacked

Stores = dict[int, tuple[Any, dict[str, Any]]]  # by its id, each layer of the cache with its new attributes


def _are_alike(layers: Sequence[Any]) -> bool:
    """So that what the guards find of the first layer holds for all."""
    first, *_ = states = [vars(each) for each in layers]
    names = [name for name, value in first.items() if isinstance(value, Tensor)]
    blanks = dict.fromkeys(names)
    rest, tensors = first | blanks, [state[name] for state in states for name in names]
    alike = _torch.TensorGuards(
        *tensors[: len(names)] * len(states), dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return len({*map(type, layers)}) == 1 and alike.check(*tensors) and all(state | blanks == rest for state in states)


class Stack:
    """They share one capture, and each is given what the one before it made."""

    def __init__(self, call: BlockCall, choosers: Sequence[Chooser], carried: int) -> None:
        """`carried` is the place of that tensor among those that they are given."""
        self._call, self._choosers, self._carried = call, choosers, carried
        self._function: Callable[..., Any] | None = None
        inputs = call.capture.inputs
        self._names = [each.in_layer for each in inputs if each.in_layer]
        self._own = [place for place, each in enumerate(inputs) if each.is_weight]
        self._own += [place for place, each in enumerate(inputs) if each.in_layer]
        self._shared = [place for place in range(len(inputs)) if place not in self._own]

    def __len__(self) -> int:
        return len(self._choosers)

    def run(self, modules: Sequence[nn.Module], cache: Any, stores: Stores, given: Sequence[Tensor]) -> Any:
        """The last block's result. The cache is left as it was, so that the caller can still give up."""
        capture, places = self._call.capture, [*map(Chooser.place_in_cache, self._choosers, modules)]
        own = kv_cache.narrowed(cache, places[0])
        parts = [[part.layers[place] for place in places] for part in kv_cache.parts_of(cache)]
        is_apart = len({id(layer) for part in parts for layer in part}.difference(stores)) == len(parts) * len(places)
        flags = {cache.is_updated.get(place) for place in places} if len(parts) > 1 else {None}
        if own is None or not is_apart or len(flags) > 1 or not all(map(_are_alike, parts)):
            raise ValueError("the layers of its cache differ")
        copies = [each.work_on_a_copy() for each in kv_cache.parts_of(own)]
        scope, passed, inputs = self._call.scope_for(modules[0], given, own), set[Hashable](), list[Tensor]()
        for chooser, module, *layers in zip(self._choosers, modules, *parts, strict=True):
            its_scope = {**scope, "module": module}
            if not chooser.checker.holds(capture, its_scope, passed):
                raise ValueError("a block has changed")
            inputs += *capture.weights_in(its_scope), *[vars(layers[part])[name] for part, name in self._names]
        outputs: list[list[Any]] = []
        result = capture.run_round(functools.partial(self._run_all, given[self._carried], inputs, outputs), scope)
        made = {id(each): place for place, each in enumerate(outputs[0])}
        if isinstance(own, OwnPair) and own.is_updated.is_set and flags != {own.is_updated.value}:
            raise Surprise("a block fills its cache of the encoder's keys")
        for layers, changed in zip(parts, copies, strict=True):
            changes = {name: value for name, value in vars(changed).items() if value is not vars(layers[0]).get(name)}
            sources = {name: made[id(value)] for name, value in changes.items() if isinstance(value, Tensor)}
            if self._call.output in sources.values() or vars(changed).keys() != vars(layers[0]).keys():
                raise Surprise("a block does more to its layer of the cache than replace what it holds")
            for layer, its_outputs in zip(layers, outputs, strict=True):
                stores[id(layer)] = layer, changes | {name: its_outputs[place] for name, place in sources.items()}
        return result

    def _run_all(self, carried: Tensor, own: list[Tensor], outputs: list[list[Any]], *first: Any) -> list[Any]:
        """In place of the first block's graph."""
        if self._function is None:
            taken = [place for place, each in enumerate(first) if each is carried]
            if len(taken) != 1 and len(self) > 1:
                raise Uncapturable("a block does not read what the one before it made")
            block = self._call.capture.optimised.outline
            self._function = stacked(block, len(self), self._own, sum(taken), self._call.output)
        outputs += self._function(*[first[place] for place in self._shared], *own)
        return outputs[0]
