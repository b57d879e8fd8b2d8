"""Runs the model on an example, and each captured block beside its own forward."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from epifuse._compare import distance, inexactness, like_but_apart
from epifuse._fuse.site import Site, auditor
from epifuse._ops import routing


@contextlib.contextmanager
def _undisturbed(modules: Sequence[nn.Module]) -> Iterator[None]:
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


def _copy(value: Any) -> Any:
    """A cache is copied too, since the block will add to it."""
    return like_but_apart(value) if type(value) is Tensor else copy.deepcopy(value)


def _compare(site: Site, capture: Any, scope: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    own_args, own_kwargs = tree_map(_copy, (scope["args"], scope["kwargs"]))
    gpus = {each.device.index for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.is_cuda}
    with torch.random.fork_rng(devices=gpus):
        actual = site.run_capture(capture, {**scope, "args": own_args, "kwargs": own_kwargs})
    with routing.route("reference"):
        expected = scope["forward"](scope["module"], *args, **kwargs)
    is_exact = all(each.exact for each in capture.optimised.rewrites)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        problem = isinstance(theirs, Tensor) and (inexactness if is_exact and theirs.is_cuda else distance)(
            ours, theirs
        )
        if problem:
            site.refuse_always(f"on the example, {problem}")
    return expected


def audit(model: Any, example: Any, modules: Sequence[nn.Module]) -> None:
    token = auditor.set(_compare)
    try:
        with _undisturbed(modules):
            if isinstance(example, Mapping):
                model(**example)
            else:
                model(*(example if isinstance(example, (tuple, list)) else [example]))
    finally:
        auditor.reset(token)
