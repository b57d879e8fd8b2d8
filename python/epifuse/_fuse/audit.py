"""Runs the model on an example, and each captured block beside its own forward."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from epifuse._compare import like_but_apart
from epifuse._fuse import trial
from epifuse._fuse.site import Site, auditor
from epifuse._torch import tree_leaves, tree_map


@contextlib.contextmanager
def undisturbed(modules: Sequence[nn.Module]) -> Iterator[None]:
    """In eval mode, so that no running statistic moves."""
    modes = [module.training for module in modules]
    gpus = {each.device.index for module in modules for each in module.parameters(recurse=False) if each.is_cuda}
    try:
        for module in modules:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=gpus):
            yield
    finally:
        for module, training in zip(modules, modes, strict=True):
            module.training = training


def copy_of(argument: Any) -> Any:
    """A cache is copied too, since a call adds to it. A callback may be a method of the whole model."""
    if type(argument) is Tensor:
        return like_but_apart(argument)
    return argument if callable(argument) else copy.deepcopy(argument)


def call_with(model: Any, example: Any) -> Any:
    if isinstance(example, Mapping):
        return model(**example)
    return model(*(example if isinstance(example, (tuple, list)) else [example]))


def _compare(site: Site, capture: Any, scope: dict[str, Any], own: Callable[[], Any]) -> Any:
    args, kwargs = tree_map(copy_of, (scope["args"], scope["kwargs"]))
    gpus = {each.device.index for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.is_cuda}
    copied = {**scope, "args": args, "kwargs": kwargs}
    site.chooser.narrow_cache(copied)
    with torch.random.fork_rng(devices=gpus):
        actual = site.run_capture(capture, copied, lambda: scope["forward"](scope["module"], *args, **kwargs))
    expected = trial.as_eager(own)
    if problem := trial.difference(capture, actual, expected):
        site.refuse_always(f"on the example, {problem}")
    return expected


def audit(model: Any, example: Any, modules: Sequence[nn.Module]) -> None:
    token = auditor.set(_compare)
    try:
        with undisturbed(modules):
            call_with(model, example)
    finally:
        auditor.reset(token)
