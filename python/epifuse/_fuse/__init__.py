"""`fuse`: chooses a model's blocks and takes over their forwards. Each is captured when it is first called."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from epifuse._fuse import patch
from epifuse._fuse.blocks import blocks_in, outers_in
from epifuse._fuse.example import try_on
from epifuse._fuse.functions import fused_function
from epifuse._fuse.graphs import renew_all
from epifuse._fuse.introspection import classes_told_apart
from epifuse._fuse.losses import has_loss
from epifuse._fuse.outer import Account, Outer
from epifuse._fuse.refusals import lack_of_support
from epifuse._fuse.report import LiveReport
from epifuse._fuse.site import Options
from epifuse._ops import proofs
from epifuse._replay import memory
from epifuse._torch import children_in

proofs.Fallback.fused = fused_function


def fuse(model: Any, *, exact: bool = True, example_inputs: Any = None, replay: bool = True) -> LiveReport:
    """Speeds up a module, or a pipeline's modules, in place. Parameters and `state_dict` keys stay as they are.

    With `exact`, the forward keeps its bits on CUDA. With `replay`, calls that repeat become CUDA graphs where the GPU
    would wait. `example_inputs` is a tensor, a tuple or a dict of keyword arguments: a block that breaks its promise
    there is left to its own forward, and the report gives the model's time on it, before and after.
    """
    return fuse_with(model, Options(bool(exact), bool(exact), bool(replay)), example_inputs)


def unfuse(model: Any) -> None:
    """Undoes `fuse`."""
    modules = list(_whole(model).modules())
    if any(map(patch.site_of, modules)):
        memory.drop_all()
    for module in modules:
        patch.remove(module)


def _whole(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise TypeError(f"model is a {type(model).__name__}, but must be an nn.Module or a pipeline with components")
    whole = nn.Module()
    children_in(whole).update({name: part for name, part in components.items() if isinstance(part, nn.Module)})
    return whole


def fuse_with(model: Any, options: Options, example_inputs: Any = None) -> LiveReport:
    whole = _whole(model)
    if problem := lack_of_support():
        return LiveReport({"": patch.refused(options, problem)}, {})
    blocks = dict(blocks_in(whole))
    unfuse(whole)
    renew_all()
    told_apart = classes_told_apart(whole)
    outers = {name: each for name, each in outers_in(whole, blocks) if options.replays or has_loss(type(each))}
    account = Account()
    report = LiveReport(
        {name: patch.take_over(block, options, told_apart, name) for name, block in blocks.items()},
        {
            name: patch.take_over_outer(module, Outer(options, account, name), told_apart)
            for name, module in outers.items()
        },
    )
    if example_inputs is not None:
        try:
            report.example = try_on(model, example_inputs, list(whole.modules()))
        except BaseException:
            unfuse(whole)
            raise
    return report
