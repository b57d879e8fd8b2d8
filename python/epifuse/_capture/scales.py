"""An adapter's scale is read at each call, so that a new one needs no capture and no new kernel."""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from epifuse._capture.children import child_at, running
from epifuse._ops.routing import FLOATS
from epifuse._patterns.editing import insert, replace
from epifuse._patterns.history import RESIDENT, STAYS_IN_PYTHON
from epifuse._patterns.spelling import example_of, read
from epifuse._program.rules import times
from epifuse._torch import raw_stream


def has_scales(module: nn.Module) -> bool:
    """As peft keeps them: a number for each adapter's name."""
    scales = vars(module).get("scaling")
    return type(scales) is dict and bool(scales) and all(type(each) in (float, int) for each in scales.values())


def scale_of(path: str, adapter: str) -> Tensor:
    """Stands for the number while the block is traced."""
    return torch.empty((), dtype=torch.float64, device="cpu")


@functools.lru_cache(256)
def _on_device(value: float, sign: float, device: torch.device, stream: int) -> Tensor:
    with torch.inference_mode(False):
        scale = torch.full((), value, dtype=torch.float32, device=device)
    vars(scale)["number"] = value
    return scale


def _read_scales(device: torch.device, places: list[tuple[str, str]]) -> list[Tensor]:
    values = [child_at(running.run.block, path).scaling[adapter] for path, adapter in places]
    if not {float, int}.issuperset(map(type, values)):
        raise TypeError("an adapter's scale is no longer a number")
    is_cuda = device.type == "cuda"
    stream = raw_stream(device.index or 0) if is_cuda else 0
    # A CUDA graph must own what it reads.
    make = _on_device.__wrapped__ if is_cuda and torch.cuda.is_current_stream_capturing() else _on_device
    return [make(value, math.copysign(1, value), device, stream) for value in values]


def take_scales_in(graph: fx.Graph) -> bool:
    """Returns False if one is used otherwise than as a tensor's factor, where it might not act as a number does."""
    markers = list(graph.find_nodes(op="call_function", target=scale_of))
    products: list[tuple[fx.Node, Any, fx.Node]] = []
    for marker in markers:
        for user in marker.users:
            x = next((each for each in (read(user, "mul") or {}).values() if each is not marker), None)
            example = example_of(x)
            if example is None or example.dtype not in FLOATS or example.dim() == 0:
                return False
            products.append((user, x, marker))
    devices = {x.meta["example_value"].device for _, x, _ in products}
    if len(devices) > 1:
        return False
    if products:
        used, start = (
            list(dict.fromkeys(each[2] for each in products)),
            next(n for n in graph.nodes if n.op != "placeholder"),
        )
        examples = tuple(example_of(products[0][1]).new_empty((), dtype=torch.float32) for _ in used)  # type: ignore[union-attr]
        scales = insert(start, _read_scales, devices.pop(), [each.args for each in used], example=examples)
        scales.meta[STAYS_IN_PYTHON] = True
        items = {marker: insert(start, operator.getitem, scales, place) for place, marker in enumerate(used)}
        for node in scales, *items.values():
            node.meta[RESIDENT] = True
        for user, x, marker in products:
            replace(user, insert(user, times, x, items[marker], example=example_of(user)))
    for marker in markers:
        graph.erase_node(marker)
    return True
