"""Records a module's forward as a graph, by running it on symbols. It touches no weight, hook or random state."""

import contextlib
import dataclasses
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from epifuse._fuse import known
from epifuse._fuse.bytecode import blind_spot
from epifuse._fuse.guards import Guards, has_hooks
from epifuse._fuse.shadow import Place
from epifuse._fuse.symbols import Recording, Symbol, Untraceable
from epifuse._routing import PLAIN_TYPES

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def call_child(child: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return child(*arguments, **options)


@dataclasses.dataclass(frozen=True)
class Probe:
    """The circumstances under which a forward is recorded."""

    training: bool
    exact: bool
    half: bool = False  # whether float16 may be in use
    grad: bool = True
    autocast: bool = False
    dtype: torch.dtype = torch.float32
    device: str = "cuda"

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        before = {device: torch.is_autocast_enabled(device) for device in ("cuda", "cpu")}
        try:
            for device in before:
                torch.set_autocast_enabled(device, self.autocast)
            with torch.inference_mode(False), torch.set_grad_enabled(self.grad):
                yield
        finally:
            for device, enabled in before.items():
                torch.set_autocast_enabled(device, enabled)


def _is_adapter(module: nn.Module) -> bool:
    return isinstance(module._modules.get("base_layer"), nn.Module)


def why_called_as_is(module: nn.Module) -> str | None:
    """Why a child's forward must not be followed, whatever it does."""
    if has_hooks(module):
        return "it has hooks"
    if (
        "forward" in vars(module)
        or module._compiled_call_impl is not None
        or type(module).__call__ is not nn.Module.__call__
    ):
        return "it has a wrapper round its forward"
    if parametrize.is_parametrized(module):
        return "it is parametrised"
    if _is_adapter(module):
        return "it has an adapter"
    if any(isinstance(module, layer) and type(module).forward is not layer.forward for layer in _LAYERS):
        return "it is a subclass with its own forward"
    # FSDP2 keeps DTensors between calls and plain tensors during them, so those are left to the guards.
    if any(
        type(each) not in PLAIN_TYPES and type(each).__name__ != "DTensor" for each in module.parameters(recurse=False)
    ):
        return "it has a weight of a tensor subclass"
    return None


def is_product(module: nn.Module) -> bool:
    """Whether it is a linear layer or a convolution, or stands in for one."""
    return isinstance(module, _LAYERS) or _is_adapter(module) or "in_features" in vars(module)


def _gives_a_tensor(module: nn.Module) -> bool:
    is_activation = type(module).__module__ == nn.modules.activation.__name__ and not module._modules
    return (
        is_activation
        or is_product(module)
        or isinstance(module, (nn.LayerNorm, nn.Dropout))
        or known.has_known_name(module)
    )


@contextlib.contextmanager
def _refusing_chance() -> Iterator[None]:
    """PyTorch's generators need no watching, since no operator runs."""
    numpy: Any = sys.modules.get("numpy.random")
    before, numpy_before = random.getstate(), numpy and numpy.get_state()
    try:
        yield
    finally:
        after = numpy and numpy.get_state()
        if random.getstate() != before or (
            numpy and (after[2:] != numpy_before[2:] or after[1][0] != numpy_before[1][0])
        ):
            random.setstate(before)
            if numpy:
                numpy.set_state(numpy_before)
            raise Untraceable("it draws random numbers")


class Tracer:
    def __init__(self, site: nn.Module, inputs: int, probe: Probe, verdicts: dict[Any, Any]) -> None:
        """Raises Untraceable, with the reason, if the forward cannot be followed. `verdicts` caches slow checks."""
        self.training, self.half, self.exact, self.verdicts = probe.training, probe.half, probe.exact, verdicts
        self.asked_half = False
        self.inexact_scopes: list[tuple[str, ...]] = []  # known modules whose stand-in rounds differently
        self.guards = Guards()
        self.called_as_is: list[tuple[Place, str]] = []
        self._places: list[Place] = []
        self._slots: dict[str, list[fx.Node]] = {"tensors": [], "called": []}
        with probe.modes():
            self.recording = Recording(probe.dtype, torch.device(probe.device))
            self.graph = self.recording.graph
            self._record(Place(self, site, 0, ""), inputs)
        if any(symbol() is not None for symbol in self.recording.symbols):
            raise Untraceable("it keeps a tensor after it returns")

    def _record(self, root: Place, inputs: int) -> None:
        placeholders = [self.graph.placeholder(f"input{index}") for index in range(inputs)]
        with self.recording:
            result = self._follow(root, tuple(map(self.recording.symbol, placeholders)), {})
        if not isinstance(result, Symbol):
            self.recording.lower(result)
            raise Untraceable(f"it returns a {type(result).__name__}")
        self.graph.output(result.node)
        last = placeholders[-1]
        for slot in self._slots["tensors"] + self._slots["called"]:
            last.append(slot)
            last = slot

    def guard(self, kind: str, *entry: Any) -> None:
        entries = getattr(self.guards, kind)
        if entry not in entries:
            entries.append(entry)

    def _guard_inlined(self, place: Place) -> None:
        self.guard("kinds", place.index, place.kind)
        self.guard("inlined", place.index)

    def child(self, parent: Place, name: str) -> Place:
        if (parent.index, name) not in self.guards.children:
            self.guards.children.append((parent.index, name))
            module: Any = parent.module._modules[name]
            self._places.append(Place(self, module, len(self.guards.children), f"{parent.name}.{name}".lstrip(".")))
        return self._places[self.guards.children.index((parent.index, name))]

    def _slot(self, kind: str, entry: Any) -> fx.Node:
        entries, slots = getattr(self.guards, kind), self._slots[kind]
        if entry not in entries:
            entries.append(entry)
            slots.append(self.graph.placeholder(f"{kind}{len(slots)}"))
        return slots[entries.index(entry)]

    def tensor(self, place: Place, name: str, value: Tensor) -> Symbol:
        node = self._slot("tensors", (place.index, name))
        with torch._C.DisableTorchFunction():
            node.meta["example_value"] = torch.empty(value.shape, device="meta")
        return self.recording.symbol(node, type(value))

    def call(self, place: Place, arguments: tuple[Any, ...], options: dict[str, Any], piped: bool = False) -> Any:
        """With `piped`, the caller hands the result on without looking at it, so it may be anything."""
        reason = why_called_as_is(place.module)
        if reason is None:
            try:
                with self._undone_on_failure():
                    result = self._follow(place, arguments, options)
            except Untraceable as error:
                reason = str(error)
            else:
                self._guard_inlined(place)
                return result
        if not (piped or _gives_a_tensor(place.module)):
            raise Untraceable(f"it calls {place.name}, a {place.kind.__name__} that fuse does not know")
        return self._call_as_is(place, arguments, options, reason)

    def _call_as_is(self, place: Place, arguments: tuple[Any, ...], options: dict[str, Any], reason: str) -> Symbol:
        self.called_as_is.append((place, reason))
        node = self.recording.add(call_child, self._slot("called", place.index), *arguments, **options)
        node.meta.update(scope=self._scope_inside(place), is_product=is_product(place.module))
        if why_called_as_is(place.module) is None and known.is_layer_norm(place.module) and len(arguments) == 1:
            self._guard_inlined(place)
            place.read("forward")
            weight, bias, eps = (self.recording.lower(place.read(name)) for name in ("weight", "bias", "eps"))
            node.meta["as_norm"] = (node.args[1], weight, bias, "layer", eps)
        return self.recording.symbol(node)

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        # Places that were handed out meanwhile stay valid, so `children` is kept.
        lists = [*self.guards.lists()[1:], *self._slots.values(), self.called_as_is]
        lengths, nodes, asked = [len(each) for each in lists], len(self.graph.nodes), set(self.recording.asked)
        try:
            yield
        except Untraceable:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
            for node in reversed(list(self.graph.nodes)[nodes:]):
                self.graph.erase_node(node)
            self.recording.asked = asked
            raise

    def _scope_inside(self, place: Place) -> tuple[str, ...]:
        return (*self.recording.scope, place.name) if place.name else ()

    def _follow(self, place: Place, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        outer, self.recording.scope = self.recording.scope, self._scope_inside(place)
        try:
            # The site's own forward is the patch, so only its class's is guarded.
            forward = place.read("forward").__func__ if place.name else place.kind.forward
            if forward is nn.Sequential.forward and len(arguments) == 1:
                return self._pipe(place, arguments[0])
            with self._undone_on_failure(), _refusing_chance():
                asked = len(self.recording.asked)
                result = self._run(forward, place, arguments, options)
                if len(self.recording.asked) > asked and known.has_known_name(place.module):
                    raise Untraceable("its forward depends on the dtype or the device")
                return result
        except Untraceable:
            result = None if options or len(arguments) != 1 else known.record(place, arguments[0])
            if result is None:
                raise
            return result
        finally:
            self.recording.scope = outer

    def vet(self, function: Callable[..., Any], kind: type) -> None:
        if (function, kind) not in self.verdicts:
            self.verdicts[function, kind] = blind_spot(function, kind)
        if self.verdicts[function, kind]:
            raise Untraceable(self.verdicts[function, kind])

    def _run(
        self, forward: Callable[..., Any], place: Place, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        self.vet(forward, place.kind)
        try:
            return forward(place.shadow, *arguments, **options)
        except Exception as error:
            reason = f"its forward does not run on symbols ({type(error).__name__})"
        raise Untraceable(reason)

    def _pipe(self, place: Place, x: Any) -> Any:
        """A Sequential. After a child that is not known, x may be anything until a layer of PyTorch's has had it."""
        children = [self.child(place, name) for name in place.read("_modules")]
        is_tensor = True
        for child in children:
            if is_tensor or child.kind.forward.__module__.startswith("torch.nn."):
                x = self.call(child, (x,), {}, piped=True)
            else:
                x = self._call_as_is(child, (x,), {}, "its input may not be a tensor")
            is_tensor = not (isinstance(x, Symbol) and x.node.target is call_child) or _gives_a_tensor(child.module)
        if place.name and not is_tensor:
            raise Untraceable("its last child is not known")
        return x
