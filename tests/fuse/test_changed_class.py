"""`fuse` gives a block a subclass, which other code must not notice."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import weight_norm
from torchvision.models.feature_extraction import create_feature_extractor

import epifuse
from hazards import assert_as_eager, mlp, outcome_of
from models import module_of
from support import assert_exact


class ByItsClass(nn.Sequential):
    def forward(self, x):
        return super(self.__class__, self).forward(x) * 2


class ByItsType(nn.Sequential):
    def forward(self, x):
        return self.doubled(x)

    def doubled(self, x):
        return super(type(self), self).forward(x) * 2


class Timed(nn.Sequential):
    def forward(self, x, time):
        return super().forward(x) + time


class ByItsChildrensTypes(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = layer(x, 1.0) if type(layer) is Timed else layer(x)
        return x


@pytest.mark.parametrize("kind", [ByItsClass, ByItsType, ByItsChildrensTypes])
def test_code_that_asks_for_a_modules_class(device, kind):
    def story(t):
        def layers():
            return [nn.Sequential(nn.Linear(t.width, t.width), nn.GELU())]

        model = kind([Timed(*layers()), Timed(*layers())]) if kind is ByItsChildrensTypes else kind(*layers())
        return t.fuse(model.to(device))(t.data())

    (report,) = assert_as_eager(story, device, because="asks for its very class")
    assert report.fused


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_blocks_own_parametrisation_is_removed(device, when):
    def story(t):
        block = module_of(lambda s, x: F.gelu(s.a(x)) @ s.mix, mix=nn.Parameter(torch.randn(64, 8))).to(device)
        block = t.fuse(weight_norm(block, "mix")) if when == "before" else weight_norm(t.fuse(block), "mix")
        first = block(t.data(5, 32))
        parametrize.remove_parametrizations(block, "mix")
        return first, block(t.data(5, 32)), type(block).__name__

    assert_as_eager(story, device, because="parametrised" if when == "before" else None)


def with_options(s, x, scale=2.0, *, shift=1.0, **others):
    return mlp(s, x) * scale + shift


@pytest.mark.parametrize("forward", [mlp, with_options])
@pytest.mark.parametrize("is_root", [True, False])
def test_symbolic_trace(device, forward, is_root):
    def story(t):
        block, x = t.block(forward), t.data()
        return outcome_of(lambda: torch.fx.symbolic_trace(block if is_root else nn.Sequential(block))(x)), block(x)

    assert_as_eager(story, device)


def test_a_feature_extractor():
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 32, 32)
    expected = create_feature_extractor(model, ["layer2.1.relu"])(x)
    epifuse.fuse(model)
    assert_exact(create_feature_extractor(model, ["layer2.1.relu"])(x), expected)
