"""Chooses, by structure, the modules that are each captured as one graph."""

import collections
import inspect
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from epifuse._activations import ACTIVATIONS
from epifuse._capture.children import child_at
from epifuse._capture.wrappers import is_wrapped, original_class, redirect
from epifuse._torch import children_in, parameters_in

# A model round its blocks is captured with them only up to this size. Its own work counts for less the deeper it is.
_MOST_MODULES, _MOST_REPEATS = 100, 6


def path_to(parent: str, part: str) -> str:
    return f"{parent}.{part}" if parent else part


def _is_pytorchs(module: nn.Module) -> bool:
    return str(getattr(original_class(module).forward, "__module__", "")).startswith("torch.")


def _repeats(module: nn.Module) -> int:
    """The most blocks of one class in any list inside it."""
    lists = (each for each in module.modules() if isinstance(each, (nn.ModuleList, nn.Sequential, nn.ModuleDict)))
    blocks = ([child for child in each.children() if children_in(child)] for each in lists)
    return max(
        (count for each in blocks for count in collections.Counter(map(original_class, each)).values()), default=0
    )


def _is_plain(forward: Callable[..., object]) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return all(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters)


def _names_an_activation(forward: object) -> bool:
    return inspect.isfunction(forward) and not ACTIVATIONS.keys().isdisjoint(forward.__code__.co_names)


def _has_work_of_its_own(module: nn.Module, is_repeated: bool) -> bool:
    """A model's outermost forward mostly sees to masks, caches and options, and its many arguments say so."""
    if not any(_is_pytorchs(child) and parameters_in(child) for child in module.children()):
        return False
    forward = inspect.unwrap(original_class(module).forward)
    return is_repeated or _is_plain(forward) or _names_an_activation(forward)


def _is_out_of_reach(module: nn.Module) -> bool:
    """Whether it has a wrapper that we cannot get under."""
    own = {type(module).forward, original_class(module).forward}
    return is_wrapped(module) and not any(redirect(module, forward, forward) for forward in own)


def _can_be_taken_over(module: nn.Module) -> bool:
    return not _is_out_of_reach(module) and inspect.isfunction(inspect.unwrap(original_class(module).forward))


def _is_only_pytorchs(module: nn.Module) -> bool:
    return _is_pytorchs(module) and original_class(module).forward is not nn.Sequential.forward


def _is_switchboard(module: nn.Module) -> bool:
    """A list that hands each member the arguments that it wants. Its owner may do that itself, and never call it."""
    if not isinstance(module, nn.Sequential):
        return False
    forward = original_class(module).forward
    return len(inspect.signature(forward).parameters) > 2 and not _is_plain(forward)


def _is_a_model(module: nn.Module) -> bool:
    """It looks its tokens up, and takes options, for a list of blocks. Such a one is linked, however small."""
    children = [*module.children()]
    has_blocks = any(
        isinstance(each, nn.ModuleList) and sum(map(bool, map(children_in, each))) > 1 for each in children
    )
    has_table = any(isinstance(each, nn.Embedding) for each in children)
    forward = inspect.unwrap(original_class(module).forward)
    # An activation tells of a stem, which must be fused even where the GPU is the limit, and so nothing is linked.
    return has_blocks and has_table and not (_is_plain(forward) or _names_an_activation(forward))


def _is_block(module: nn.Module, is_repeated: bool) -> bool:
    is_depthwise = isinstance(module, nn.Conv1d) and module.groups == module.in_channels > 1  # which gains even alone
    if not (_can_be_taken_over(module) and (is_depthwise or not _is_only_pytorchs(module))):
        return False
    if _is_switchboard(module) or any(map(_is_a_model, module.modules())):
        return False
    repeats = _repeats(module)
    if repeats < 2:
        return True
    is_small = repeats <= _MOST_REPEATS and sum(1 for _ in module.modules()) <= _MOST_MODULES
    return is_small and _has_work_of_its_own(module, is_repeated)


def blocks_in(model: nn.Module, inside: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones, with their names. With `inside`, the model itself is not one."""
    counts = collections.Counter(map(original_class, model.modules()))
    seen: set[nn.Module] = set()
    waiting = [("", model)]  # a closure that called itself would keep the model alive until the collector ran
    while waiting:
        name, module = waiting.pop()
        if module in seen or isinstance(module, torch.jit.ScriptModule):
            continue
        seen.add(module)
        if not (inside and module is model) and _is_block(module, counts[original_class(module)] > 1):
            yield name, module
        else:
            waiting += [(path_to(name, part), child) for part, child in module.named_children()][::-1]


def outers_in(model: nn.Module, blocks: Iterable[str]) -> Iterator[tuple[str, nn.Module]]:
    """The modules that hold several of the blocks of these names, and have a forward to link."""
    paths = (name.split(".") for name in blocks if name)
    counts = collections.Counter(".".join(path[:depth]) for path in paths for depth in range(len(path)))
    for name, count in counts.items():
        if count > 1 and not _is_only_pytorchs(module := child_at(model, name)) and _can_be_taken_over(module):
            yield name, module
