"""Fuses a model for a while, for callers whose model others share."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from epifuse._capture.children import child_at
from epifuse._fuse import patch
from epifuse._fuse.blocks import blocks_in
from epifuse._fuse.introspection import classes_told_apart
from epifuse._fuse.refusals import lack_of_support
from epifuse._fuse.report import LiveReport
from epifuse._fuse.site import SITE, Options, Site


class _Choice(NamedTuple):
    """Making one takes as long as a small model's step."""

    made_for: list[tuple[str, type, bool]]
    blocks: list[str]
    told_apart: set[type]


class Meanwhile(NamedTuple):
    report: LiveReport
    modules: list[nn.Module]
    blocks: list[nn.Module]


_OPTIONS = Options(True, True, replays=False)  # so that nothing of ours stays on the GPU afterwards
_resting = weakref.WeakKeyDictionary[nn.Module, Site]()  # so that what they have learnt is not learnt again
_choices = weakref.WeakKeyDictionary[nn.Module, _Choice]()


def _choice_for(model: nn.Module, modules: dict[str, nn.Module]) -> _Choice:
    structure = [(name, type(each), "forward" in vars(each)) for name, each in modules.items()]
    if model not in _choices or _choices[model].made_for != structure:
        _choices[model] = _Choice(structure, [name for name, _ in blocks_in(model)], classes_told_apart(model))
    return _choices[model]


@contextlib.contextmanager
def fused_meanwhile(model: nn.Module) -> Iterator[Meanwhile | None]:
    """It gives None, and does nothing, if the model is fused already or cannot be."""
    modules = dict(model.named_modules())
    if lack_of_support() or any(SITE in vars(each) for each in modules.values()):
        yield None
        return
    try:
        _, names, told_apart = _choice_for(model, modules)
        blocks = {name: child_at(model, name) for name in names}
        for module in modules.values():
            if module in _resting:
                patch.give(module, _resting[module])
        sites = {
            name: patch.site_of(block) or patch.take_over(block, _OPTIONS, told_apart, name)
            for name, block in blocks.items()
        }
        yield Meanwhile(LiveReport(sites, {}), [*modules.values()], [*blocks.values()])
    finally:
        for module in {*modules.values(), *model.modules()}:
            if site := patch.site_of(module):
                _resting[module] = site
                patch.remove(module)
