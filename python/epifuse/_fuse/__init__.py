"""`fuse`: records each module's forward, rewrites what it finds there, and patches the modules that gain."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from epifuse._fuse import patch
from epifuse._fuse.audit import Outcome, audit
from epifuse._fuse.plan import Exactness, Plan, Planner
from epifuse._fuse.report import Fused, Report, Skipped
from epifuse._fuse.tracer import is_product
from epifuse._patterns.editor import INEXACT

_SUGGESTIVE = re.compile(r"glu|gelu|silu|relu|mish|swoosh|mlp|feedforward|ffn|timesteps$", re.IGNORECASE)
_BACKEND = 'torch.compile(backend="epifuse"), if the pattern is there'


def fuse(model: Any, *, exact: bool = True, example_inputs: Any = None) -> Report:
    """Speeds up a module, or a pipeline's modules, in place. Parameters and `state_dict` keys stay as they are.

    With `exact`, only rewrites that keep the forward's bits on CUDA are made. `example_inputs` is a tensor, a tuple or
    a dict of keyword arguments: the model is run on it once, and a site that breaks its promise there is left out.
    """
    return fuse_with(model, Exactness(bool(exact), bool(exact)), example_inputs)


def unfuse(model: Any) -> None:
    """Undoes `fuse`."""
    for module in _modules_of(model).values():
        patch.remove(module)


def _modules_of(model: Any) -> dict[str, nn.Module]:
    if isinstance(model, nn.Module):
        return dict(model.named_modules())
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise TypeError(f"model is a {type(model).__name__}, but must be an nn.Module or a pipeline with components")
    parts = {name: part for name, part in components.items() if isinstance(part, nn.Module)}
    return {name: module for prefix, part in parts.items() for name, module in part.named_modules(prefix=prefix)}


def fuse_with(model: Any, exactness: Exactness, example_inputs: Any = None) -> Report:
    modules, planner = _modules_of(model), Planner(exactness)
    plans = {module: _plan(module, planner) for module in modules.values()}
    sites = {module: plan for module, plan in plans.items() if plan.is_site}
    outcomes = {} if example_inputs is None else audit(model, example_inputs, list(plans), sites)
    for module, outcome in outcomes.items():
        if outcome.broken_promise:
            del sites[module]
    for module in sites:
        patch.prepare(module)
    report = _report(modules, plans, sites, outcomes)

    for module in plans:  # nothing fails from here on
        if module in sites:
            patch.apply(module, sites[module])
        else:
            patch.remove(module)
    return report


def _plan(module: nn.Module, planner: Planner) -> Plan:
    is_lone_layer = not module._modules and type(module).__module__.startswith("torch.nn.")
    if is_lone_layer or isinstance(module, (torch.jit.ScriptModule, nn.ModuleList, nn.ModuleDict)):
        return Plan(planner.exactness)
    if "forward" in vars(module) and not patch.is_patched(module):
        return Plan(planner.exactness, failure="it has a wrapper round its forward")
    return planner.plan(module)


def _looks_like_a_site(module: nn.Module) -> bool:
    """Names only decide which failures are worth a line in the report."""
    children = list(module.children())
    has_activation = any(not child._modules and _SUGGESTIVE.search(type(child).__name__) for child in children)
    return bool(_SUGGESTIVE.search(type(module).__name__)) or (has_activation and any(map(is_product, children)))


def _report(
    modules: Mapping[str, nn.Module],
    plans: Mapping[nn.Module, Plan],
    sites: Mapping[nn.Module, Plan],
    outcomes: Mapping[nn.Module, Outcome],
) -> Report:
    fused: list[Fused] = []
    skipped: list[Skipped] = []
    covered: set[nn.Module] = set()  # by the plan of a module round them
    for name, module in modules.items():
        plan, outcome = plans[module], outcomes.get(module, Outcome(""))
        if module in covered:
            continue
        if outcome.broken_promise:
            skipped.append(Skipped(name, f"on the example, {outcome.broken_promise}"))
        elif module in sites:
            covered.update(plan.inlined_modules(module))
            for each in plan.rewrites:
                inner = outcomes.get(module.get_submodule(_join("", each.scope)), outcome)
                fused.append(Fused(_join(name, each.scope), f"{each.kind}({each.detail})", each.exact, inner.route))
        elif plan.failure and _looks_like_a_site(module):
            skipped.append(
                Skipped(name, plan.failure, "" if "host" in plan.failure or "autograd" in plan.failure else _BACKEND)
            )
        for each in plan.misses:
            reason = each.reason if each.kind == "child" else f"as {each.kind}({each.detail}), {each.reason}"
            skipped.append(Skipped(_join(name, each.scope), reason, "exact=False" if each.reason == INEXACT else ""))
    return Report(fused, list(dict.fromkeys(skipped)))


def _join(name: str, scope: tuple[str, ...]) -> str:
    return ".".join(part for part in (name, *scope[-1:]) if part)
