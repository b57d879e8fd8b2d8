"""A block's arguments or result, parted into its tensors and a constant that holds all else. Dynamo traces these."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Skeleton = tuple[Any, ...]
UNKNOWN = "unknown"


def skeleton_of(value: Any, tensors: list[Tensor]) -> Skeleton:
    """Adds to `tensors` those that are not there yet."""
    if isinstance(value, Tensor):
        for place, each in enumerate(tensors):
            if each is value:
                return "tensor", place
        tensors.append(value)
        return "tensor", len(tensors) - 1
    kind = type(value)
    if value is None or kind in (bool, int, float, str, torch.dtype, torch.device):
        return "constant", value
    if kind is tuple or kind is list:
        return "tuple" if kind is tuple else "list", *[skeleton_of(each, tensors) for each in value]
    if kind is dict:
        return "dict", skeleton_of(tuple(value.keys()), tensors), skeleton_of(tuple(value.values()), tensors)
    return (UNKNOWN,)


def is_whole(skeleton: Skeleton) -> bool:
    return skeleton[0] in ("tensor", "constant") or (skeleton[0] != UNKNOWN and all(map(is_whole, skeleton[1:])))


def filled(skeleton: Skeleton, tensors: Sequence[Tensor]) -> Any:
    if skeleton[0] in ("tensor", "constant"):
        return tensors[skeleton[1]] if skeleton[0] == "tensor" else skeleton[1]
    parts = [filled(each, tensors) for each in skeleton[1:]]
    if skeleton[0] == "dict":
        return dict(zip(parts[0], parts[1]))  # noqa: B905 (Dynamo would trace the check)
    return tuple(parts) if skeleton[0] == "tuple" else parts
