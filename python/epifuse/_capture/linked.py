"""A block that has its own capture, as one node in the graph of the module round it."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from epifuse._capture import kv_cache
from epifuse._capture.children import Surprise
from epifuse._capture.flag import Uncapturable, is_capturing
from epifuse._capture.skeletons import Skeleton, filled, is_whole, skeleton_of
from epifuse._torch import base_of

if TYPE_CHECKING:
    from epifuse._capture.dynamo import Capture

_MOST_BASE_BYTES = 2**24  # which a hollow tensor takes for a moment


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def _layouts_of(tensors: Sequence[Tensor]) -> list[Layout]:
    return [Layout(each.shape, each.stride(), each.dtype, each.device) for each in tensors]


class BlockCall(NamedTuple):
    """As it was seen once. It holds no tensor and no module."""

    capture: "Capture"
    forward: Callable[..., Any]
    arguments: Skeleton  # of the pair of args and kwargs
    given: list[Layout]
    aligned: list[int]  # the places of those whose alignment may choose a kernel
    result: Skeleton  # whose tensors are those given, and then those made
    made: list[Layout]
    cache: int | str | None  # its place among the arguments, where the skeleton has None
    output: int  # with a cache, the place of the one tensor that it makes among its graph's outputs

    def scope_for(self, module: Any, tensors: Sequence[Tensor], layer: Any = None) -> dict[str, Any]:
        args, kwargs = filled(self.arguments, tensors)
        if self.cache is not None:
            args, kwargs = kv_cache.replaced(self.cache, layer, args, kwargs)
        return {"forward": self.forward, "module": module, "args": args, "kwargs": kwargs}


def _hollow(x: Tensor) -> Tensor:
    """With free lengths, Dynamo also guards on the sizes of what an argument is a view of."""
    base = base_of(x)
    is_view = base is not None and base.dtype == x.dtype and base.nbytes <= max(4 * x.nbytes, _MOST_BASE_BYTES)
    with torch.inference_mode(x.is_inference()):
        hollow = _layouts_of([base if is_view else x])[0].empty()
        if is_view:
            hollow = hollow.as_strided(x.shape, x.stride(), x.storage_offset() - base.storage_offset())
    hollow.untyped_storage().resize_(0)
    return hollow


def hollow_scope(scope: dict[str, Any]) -> dict[str, Any]:
    """For a block's guards alone: it has no module, and its tensors have no memory."""
    tensors: list[Tensor] = []
    skeleton = skeleton_of((scope["args"], scope["kwargs"]), tensors)
    args, kwargs = filled(skeleton, [*map(_hollow, tensors)])
    return {**scope, "module": None, "args": args, "kwargs": kwargs}


def block_call_of(capture: "Capture", scope: dict[str, Any], outputs: Sequence[Any], result: Any) -> BlockCall | None:
    """None unless it takes and gives plain tensors and constants, and what it makes is new."""
    tensors: list[Tensor] = []
    arguments = scope["args"], scope["kwargs"]
    caches = [place for place, each in (*enumerate(arguments[0]), *arguments[1].items()) if kv_cache.is_narrowed(each)]
    cache = caches[0] if caches else None
    skeleton = skeleton_of(arguments if cache is None else kv_cache.replaced(cache, None, *arguments), tensors)
    given = tensors.copy()
    returned, made = skeleton_of(result, tensors), tensors[len(given) :]
    if not (made and is_whole(skeleton) and is_whole(returned)) or (caches and len(made) > 1):
        return None
    if not all(type(each) is Tensor and each.layout == torch.strided and not each.requires_grad for each in tensors):
        return None
    old = {each.untyped_storage().data_ptr() for each in (*given, *capture.weights_in(scope))}
    if len({each.untyped_storage().data_ptr() for each in made} - old) < len(made):
        return None
    aligned = {id(each) for each in capture.aligned_in(scope)}
    return BlockCall(
        capture,
        scope["forward"],
        skeleton,
        _layouts_of(given),
        [place for place, each in enumerate(given) if id(each) in aligned],
        returned,
        _layouts_of(made),
        cache,
        [*map(id, outputs)].index(id(made[0])) if caches else 0,
    )


class _Current(threading.local):
    """Of the link that is being traced or run."""

    calls: Sequence[BlockCall] = ()
    modules: Sequence[nn.Module] = ()
    run_stack: Callable[[int, Sequence[Tensor]], Any] | None = None  # from its first block's place


current = _Current()


def run_block(place: int, arguments: Skeleton, *given: Tensor) -> tuple[Tensor, ...]:
    """The node, which gives the tensors that the block makes."""
    call, tensors = current.calls[place], list(given)
    if is_capturing():
        if repr(arguments) != repr(call.arguments):
            raise Uncapturable("its trace gives a block other arguments than it did")
        return tuple(each.empty() for each in call.made)
    if call.cache is not None and current.run_stack:
        skeleton_of(current.run_stack(place, given), tensors)
    elif _layouts_of(given) == call.given:
        skeleton_of(call.capture.run(**call.scope_for(current.modules[place], given)), tensors)
    if _layouts_of(tensors[len(given) :]) != call.made:
        raise Surprise("a block's tensors are laid out otherwise than they were")
    return tuple(tensors[len(given) :])


def call_as_node(place: int, result: Skeleton, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo traces this in place of the block's forward."""
    given: list[Tensor] = []
    made = run_block(place, skeleton_of((args, kwargs), given), *given)
    return filled(result, [*given, *made])
