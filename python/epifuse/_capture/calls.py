"""What Dynamo traces in place of a call of one of the block's children: see children.py and scales.py."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from epifuse._capture import comfy
from epifuse._capture.children import Children, Fetching, Opaque, call_child, fetch, fetch_from_comfy
from epifuse._capture.flag import Uncapturable, capture
from epifuse._capture.scales import has_scales, scale_of, take_scales_in
from epifuse._capture.variables import value_in
from epifuse._capture.wrappers import Offloaded
from epifuse._ops import autocast
from epifuse._patterns.history import SHARES_TENSORS
from epifuse._torch import (
    ConstantVariable,
    ObjectVariable,
    SourcelessBuilder,
    TensorVariable,
    buffers_in,
    parameters_in,
)

NODES: list[Callable[..., Any]] = [call_child, fetch, fetch_from_comfy, scale_of]


def _call_traced(module: Any, path: str, offloaded: Any, loosens: bool, /, *args: Any, **kwargs: Any) -> Any:
    """The module is given other tensors and scales for the length of its call."""
    tensors, has_hooks, stops_casting = offloaded or ((), False, False)
    own = [getattr(module, table)[name] for table, name, *_ in tensors]
    for (table, name, *_), tensor in zip(tensors, fetch(path, tensors) if has_hooks else (), strict=True):
        getattr(module, table)[name] = tensor
    scales, casts = module.scaling if loosens else None, module.cast_input_dtype_enabled if stops_casting else None
    if loosens:
        object.__setattr__(module, "scaling", {adapter: scale_of(path, adapter) for adapter in scales})  # type: ignore[union-attr]
    if stops_casting:
        object.__setattr__(module, "cast_input_dtype_enabled", False)
    result = type(module).forward(module, *args, **kwargs) if offloaded else module(*args, **kwargs)
    if stops_casting:
        object.__setattr__(module, "cast_input_dtype_enabled", casts)
    if loosens:
        object.__setattr__(module, "scaling", scales)
    for (table, name, *_), tensor in zip(tensors, own, strict=True):
        getattr(module, table)[name] = tensor
    return result


def _cast_by_comfy(path: str, layouts: Any, /, _: Any, x: Tensor, offloadable: bool = False) -> Any:
    """In place of `cast_bias_weight`. Given no stream, `uncast_bias_weight` has nothing to do."""
    weight, bias = [*fetch_from_comfy(path, layouts, x.dtype, x.device), None][:2]
    return (weight, bias, None) if offloadable else (weight, bias)


def _tensors_in(variable: Any) -> list[Tensor]:
    variable = variable.realize()
    if isinstance(variable, TensorVariable):
        return [variable.proxy.node.meta["example_value"]]
    parts = getattr(variable, "items", None)
    parts = parts.values() if isinstance(parts, dict) else parts if isinstance(parts, list) else ()
    return [each for part in parts for each in _tensors_in(part)]


def _is_in_reach(variable: Any) -> bool:
    """Of a hook. A library's own objects, such as a cache or a context, are taken not to be."""
    is_object = isinstance(variable, ObjectVariable) and not isinstance(variable.value, nn.Module)
    return variable.source is not None and (not is_object or "'module'" in repr(variable.source))


def _probe(module: Any, x: Tensor) -> Tensor:
    capture.is_open = False
    try:
        return comfy.call_keeping_cancel(module, torch.zeros(2, module.in_features, dtype=x.dtype, device=x.device))
    finally:
        capture.is_open = True


class Calls:
    links = False  # whether the graph is of a module round blocks

    def __init__(self, block: nn.Module, children: Children, loosens: bool) -> None:
        treatments = dict(children)
        self._special = {
            id(module): (path, treatments.get(path), loosens and has_scales(module))
            for path, module in block.named_modules()
            if path and (path in treatments or (loosens and has_scales(module)))
        }
        self._edited_by_us: set[int] = set()
        self.is_used = False
        self.impure = ""  # one of the children that were called and may change things, and what it has

    def divert(self, translator: Any, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """The call to trace instead, which may be the same."""
        if not self._special or translator.f_code is _call_traced.__code__:
            return function, args, kwargs
        if comfy.is_cast(value_in(function)) and args:
            return self._divert_cast(translator, function, args, kwargs)
        module = getattr(function.realize(), "value", None)
        path, treatment, loosens = self._special.get(id(module), ("", None, False))
        if not path or isinstance(treatment, Fetching):
            return function, args, kwargs
        self.is_used = True
        if isinstance(treatment, Opaque):
            constants = self._describe_opaque(translator, module, path, treatment, [*args, *kwargs.values()])
            return (
                SourcelessBuilder.create(translator, call_child),
                [args[0], *map(ConstantVariable.create, constants)],
                {},
            )
        offloaded = treatment and self._describe_offloaded(path, treatment, [*args, *kwargs.values()])
        self._edited_by_us.update(map(id, (module, vars(module), parameters_in(module), buffers_in(module))))
        constants = [SourcelessBuilder.create(translator, each) for each in (path, offloaded, loosens)]
        return SourcelessBuilder.create(translator, _call_traced), [function, *constants, *args], kwargs

    def _divert_cast(self, translator: Any, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        layer = value_in(args[0])
        if id(layer) not in self._special:
            return function, args, kwargs
        if len(args) != 2 or not kwargs.keys() <= {"offloadable"}:
            raise Uncapturable(f"{self._special[id(layer)][0]} has a wrapper that fetches its weights in its own way")
        self.is_used = True
        tensors = [each for each in (layer.weight, getattr(layer, "bias", None)) if each is not None]
        constants = self._special[id(layer)][0], tuple((tuple(each.shape), each.stride()) for each in tensors)
        made = [SourcelessBuilder.create(translator, each) for each in (_cast_by_comfy, *constants)]
        return made[0], [*made[1:], *args], kwargs

    def finish(self, output: Any, graph: fx.Graph) -> None:
        if not take_scales_in(graph):
            raise Uncapturable("it does more with an adapter's scale than multiply by it")
        for node in graph.nodes:
            node.meta["epifuse_pure"] = node.meta.get("epifuse_pure") or node.target in NODES
            node.meta[SHARES_TENSORS] = node.target in (call_child, fetch, fetch_from_comfy)

    def _describe_offloaded(self, path: str, offloaded: Offloaded, arguments: list[Any]) -> tuple[Any, ...]:
        if offloaded.device and any(x.device != offloaded.device for each in arguments for x in _tensors_in(each)):
            raise Uncapturable(f"{path} has a wrapper that moves its input")
        return offloaded.tensors, offloaded.has_hooks, offloaded.stops_casting

    def _describe_opaque(self, translator: Any, module: Any, path: str, opaque: Opaque, arguments: list[Any]) -> Any:
        cause = f"{path} has {opaque.what}"
        if len(arguments) != 1 or not isinstance(arguments[0].realize(), TensorVariable):
            raise Uncapturable(f"{cause}, and takes more than a tensor")
        (x,), effects = _tensors_in(arguments[0]), translator.output.side_effects
        if not opaque.is_pure:
            self.impure = cause
            others = (each for key, each in effects.id_to_variable.items() if key not in self._edited_by_us)
            if any(
                effects.is_modified(each) for each in others if _is_in_reach(each)
            ):  # which Dynamo puts off until the end
                raise Uncapturable(f"{cause}, and may read what the block has just set")
        dtype = _probe(module, x).dtype if opaque.is_pure else autocast.dtype_for(x) or x.dtype
        # A hook may bring in a tensor that trains, as a pruned or normalised weight's does.
        needs_grad = torch.is_grad_enabled() and (
            x.requires_grad or not opaque.is_pure or any(each.requires_grad for each in module.parameters())
        )
        return path, module.out_features, dtype, needs_grad, opaque.is_pure
