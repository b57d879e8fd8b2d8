"""Tries each plan on the inputs that its module gets in an example run, beside the module's own forward."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from epifuse import _native, _routing
from epifuse._compare import distance, inexactness
from epifuse._fuse.guards import original_class
from epifuse._fuse.patch import choose, is_host_bound
from epifuse._fuse.plan import Plan


class Outcome(NamedTuple):
    route: str
    broken_promise: str | None = None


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


def _capture(model: Callable[..., Any], example: Any, sites: Sequence[nn.Module]) -> dict[nn.Module, tuple[Any, ...]]:
    seen: dict[nn.Module, tuple[Any, ...]] = {}

    def keep(module: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> None:
        if module not in seen:
            seen[module] = () if options else _copies(inputs)

    with contextlib.ExitStack() as hooks, _routing.route("reference"):
        for site in sites:
            hooks.enter_context(site.register_forward_pre_hook(keep, with_kwargs=True))
        if isinstance(example, Mapping):
            model(**example)
        else:
            model(*(example if isinstance(example, (tuple, list)) else [example]))
    return seen


def _copies(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """With the same strides, which decide the route."""

    def copy(x: Tensor) -> Tensor:
        storage = x.untyped_storage().clone()
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    return tuple(copy(each) if type(each) is Tensor and each.layout == torch.strided else each for each in inputs)


def _try(module: nn.Module, plan: Plan, inputs: tuple[Any, ...]) -> Outcome:
    variant = choose(plan, module, inputs)
    arguments = variant.bind(module) if variant else None
    if variant is None or arguments is None:
        return Outcome("reference: its inputs or weights are not ones that the kernels take")
    if is_host_bound(inputs[0]):
        return Outcome("reference: on so few rows the host is the limit")
    with _native.launches() as ran:
        actual = variant.function(None, *_copies(inputs), *arguments)
    route = _routing.route_taken(ran)
    if route == "portable" and any(finding.kind in ("linear", "linear_glu", "mlp") for finding in plan.rewrites):
        route += f": {_native.ask('last_obstacle')}"
    with _routing.route("reference"):
        expected = original_class(module).forward(module, *inputs)
    if not isinstance(expected, Tensor):
        return Outcome(route)
    is_exact = expected.is_cuda and all(finding.exact for finding in plan.rewrites)
    return Outcome(route, inexactness(actual, expected) if is_exact else distance(actual, expected))


def audit(
    model: Any, example: Any, modules: Sequence[nn.Module], sites: Mapping[nn.Module, Plan]
) -> dict[nn.Module, Outcome]:
    with _undisturbed(modules):
        seen = _capture(model, example, list(sites))
        return {module: _try(module, sites[module], seen.pop(module)) for module in list(seen)}
