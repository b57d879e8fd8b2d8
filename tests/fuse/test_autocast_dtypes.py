"""Operators whose dtype under autocast is not the one that Dynamo's examples have. Dropout rules a first trial out."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from epifuse._ops.routing import HALVES
from epifuse.compiler import backend
from hazards import assert_as_eager
from support import assert_exact

MODES = [{"mode": "nearest"}, {"mode": "bilinear"}, {"mode": "bicubic"}, {"mode": "area"}]


def told(t, forward, dtype, trains, **members):
    block = t.block(forward, **members)
    with torch.autocast(t.device, dtype), torch.set_grad_enabled(trains):
        return block(t.data(2, 4, 64, t.width))


@pytest.mark.parametrize("options", MODES, ids=str)
@pytest.mark.parametrize("trains", [False, True])
def test_interpolation(device, options, trains):
    def forward(s, x):
        h = F.dropout(F.gelu(s.up(x)), 0.1)
        y = F.interpolate(h, scale_factor=2.0, **options)
        return y.to(h.dtype), torch.ones_like(x, dtype=y.dtype), (y * 3).sin()

    assert_as_eager(lambda t: told(t, forward, torch.bfloat16, trains), device, "generated")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_its_older_name():
    def forward(s, x):
        return F.upsample(F.dropout(F.gelu(s.up(x)), 0.1), scale_factor=2.0).bfloat16()

    assert_as_eager(lambda t: told(t, forward, torch.bfloat16, False), "cuda", because="")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_an_rnn(kind, dtype):
    def forward(s, x):
        return s.rnn(F.dropout(x[0] + F.gelu(s.up(x[0])), 0.1))[0].float()

    def story(t):
        return told(t, forward, dtype, False, rnn=kind(t.width, 8))

    assert_as_eager(story, "cuda", because="only eager knows the dtype")


@pytest.mark.gpu
@pytest.mark.parametrize("options", MODES, ids=str)
def test_the_backend_keeps_a_cast_after_interpolation(options):
    def forward(x):
        return F.interpolate(x.sin() * 2, scale_factor=2.0, **options).bfloat16().sin() * 3

    compiled = torch.compile(forward, backend=backend, options={"inductor": False}, fullgraph=True)
    x = torch.randn(2, 4, 64, 32, device="cuda", dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16), torch.no_grad():
        assert_exact(compiled(x), forward(x))
