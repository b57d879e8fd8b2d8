"""Fuses a model for a while, for callers whose model others share."""

import contextlib
import weakref
from collections.abc import Iterator

from torch import nn

from epifuse._fuse import patch
from epifuse._fuse.blocks import blocks_in
from epifuse._fuse.introspection import classes_told_apart
from epifuse._fuse.refusals import lack_of_support
from epifuse._fuse.report import LiveReport
from epifuse._fuse.site import SITE, Options, Site

_OPTIONS = Options(True, True, replays=False)  # so that nothing of ours stays on the GPU afterwards
_resting = weakref.WeakKeyDictionary[nn.Module, Site]()  # so that what they have learnt is not learnt again


@contextlib.contextmanager
def fused_meanwhile(model: nn.Module) -> Iterator[LiveReport | None]:
    """It gives None, and does nothing, if the model is fused already or cannot be."""
    modules = list(model.modules())
    if lack_of_support() or any(SITE in vars(each) for each in modules):
        yield None
        return
    try:
        blocks, told_apart = dict(blocks_in(model)), classes_told_apart(model)
        for module in modules:
            if module in _resting:
                patch.give(module, _resting[module])
        sites = {
            name: patch.site_of(block) or patch.take_over(block, _OPTIONS, told_apart, name)
            for name, block in blocks.items()
        }
        yield LiveReport(sites, {})
    finally:
        for module in {*modules, *model.modules()}:
            if site := patch.site_of(module):
                _resting[module] = site
                patch.remove(module)
