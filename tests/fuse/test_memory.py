"""We hold no more than eager does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import epifuse
from epifuse import Layer
from hazards import Teller, mlp
from support import runs


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: mlp(s, F.layer_norm(x, x.shape[-1:], s.gain)).tanh(),
        lambda s, x: x + mlp(s, F.layer_norm(x * 2, x.shape[-1:])) * s.gain,
        lambda s, x: s.down(s.up(s.down(x.tanh() * 2).sin() + 1).cos() * 2).tanh(),
    ],
)
@torch.no_grad()
def test_the_peak_of_a_block(dtype, forward):
    def peak(fuses):
        t = Teller("cuda", fuses)
        t.rows, t.width = 16384, 512
        block, x = t.block(forward, dtype), t.data(dtype=dtype)
        block(x), block(x)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with runs() as ran:
            block(x)
        assert bool(ran) == fuses
        return round((torch.cuda.max_memory_allocated() - before) / x.nbytes, 1)

    assert peak(True) <= peak(False)


@pytest.mark.parametrize("frozen", [None, "weight", "bias"])
@pytest.mark.parametrize("trains", [False, True])
def test_many_calls_under_autocast_share_their_casts(device, frozen, trains):
    def saved_bytes(call):
        saved = {}

        def pack(x):
            saved[x.untyped_storage().data_ptr()] = x.untyped_storage()
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x), torch.autocast(device, torch.bfloat16):
            for _ in range(32):
                call()
        return sum(each.nbytes() for each in saved.values())

    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).to(device)
    x = torch.randn(16, 256, device=device, requires_grad=trains)
    if frozen:
        getattr(model[0], frozen).requires_grad_(False)
    layers = [Layer(model[0].weight, model[0].bias, activation="gelu"), Layer(model[2].weight, model[2].bias)]
    with runs() as ran:
        assert saved_bytes(lambda: epifuse.mlp(x, layers)) <= 1.05 * saved_bytes(lambda: model(x))
    assert ran
