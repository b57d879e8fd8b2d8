"""Eager's bits where a first call's own values could not show a difference: orders of sums, integers and extremes."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import epifuse
from chains import POINTWISE
from epifuse._compare import hard_values, inexactness
from epifuse._program import nvrtc, orders
from models import module_of
from programs import Generated, Trained
from support import assert_exact, differentiate, every_float, every_half, randn, runs


def plain_rms_norm(x, shape, weight, eps):
    """It sums from the other end, as no kernel of PyTorch's does."""
    scale = x.float().flip(-1).square().mean(-1, keepdim=True).add(eps).rsqrt()
    return (x * scale if weight is None else x * scale * weight).to(x.dtype), scale


def plain_layer_norm(x, shape, weight, bias, eps):
    mean = x.float().flip(-1).mean(-1, keepdim=True)
    scale = (x - mean).square().mean(-1, keepdim=True).add(eps).rsqrt()
    return ((x - mean) * scale if weight is None else (x - mean) * scale * weight).to(x.dtype), mean, scale


OTHER_ORDERS = {
    "_fused_rms_norm": (plain_rms_norm, F.rms_norm),
    "native_layer_norm": (plain_layer_norm, F.layer_norm),
    "mean.dim": (
        lambda x, dims, keepdim=False, dtype=None: x.flip(-1).sum(dims, keepdim, dtype=dtype) / x.shape[-1],
        lambda x, _, weight, eps: weight * (x * x.float().square().mean(-1, True).add(eps).rsqrt()).to(x.dtype),
    ),
}


@contextlib.contextmanager
def overriding(name, kernel):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, "CUDA")
        yield


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
@every_half
@pytest.mark.parametrize("name", OTHER_ORDERS)
@pytest.mark.parametrize("was_proved", [False, True])
@torch.no_grad()
def test_decoding_while_pytorch_sums_in_another_order(dtype, name, was_proved):
    kernel, norm = OTHER_ORDERS[name]

    def forward(s, x):
        return norm((x + s.gain) * 2, (2048,), s.gain, eps=1e-6).tanh() * 2

    rows = randn(2000, 1, 1, 2048, device="cuda", dtype=dtype)
    block = module_of(forward, gain=rows[0, 0, 0].clone())
    epifuse.fuse(block.cuda())
    if was_proved:
        block(rows[0])
    with overriding(name, kernel), runs("generated"):
        assert_exact(torch.stack([block(x) for x in rows]), torch.stack([forward(block, x) for x in rows]))


@every_half
@pytest.mark.parametrize("name", ["_fused_rms_norm", "native_layer_norm"])
@pytest.mark.parametrize(("width", "has_weight"), [(64, False), (128, True), (4096, False), (4096, True)])
def test_the_rows_of_a_proof_tell_two_orders_apart(dtype, name, width, has_weight):
    kernel, norm = OTHER_ORDERS[name]
    weight = torch.randn(width).to(dtype) if has_weight else None
    order, generator = orders.Order(norm.__name__, dtype, eps=1e-6), torch.Generator().manual_seed(0)
    rows, rest = orders._hard_rows(order, 256, width, weight, generator), [None] * (norm is F.layer_norm)
    shuffle = torch.randperm(width)
    shuffled = kernel(rows[:, shuffle], (width,), weight[shuffle] if has_weight else None, *rest, 1e-6)[0]
    assert inexactness(shuffled, kernel(rows, (width,), weight, *rest, 1e-6)[0][:, shuffle])


@pytest.mark.gpu
@every_half
@pytest.mark.parametrize("candidate", [1, 2, None], ids=["rounded eps", "nothing rounded", "none of ours"])
def test_a_group_norm_follows_the_release(dtype, candidate, monkeypatch):
    """Widened, this release's own kernel rounds as later ones do."""
    eps = {1: torch.tensor(1e-3, dtype=dtype).item(), 2: 1e-3, None: 2e-3}[candidate]

    def in_eager(order, x, parameters):
        return F.group_norm(x.float(), order.sizes[0], *(each.float() for each in parameters), eps).to(dtype)

    assert nvrtc.is_loaded()
    monkeypatch.setattr(orders.Order, "in_eager", in_eager)
    x = randn(2, 32, 9, 11, device="cuda", dtype=dtype)
    order = orders.Order("group_norm", dtype, (True, True), (8,), (1e-3,), 1e-3)
    found = [
        orders._difference.__wrapped__(each, x.shape, dtype, False, x.device)
        for each in orders.group_norm_orders(order)
    ]
    assert [place for place, problem in enumerate(found) if not problem] == [candidate] * (candidate is not None), found


@pytest.mark.gpu
@every_float
def test_a_group_norm_is_proved_again_at_another_size(dtype, monkeypatch):
    proved, difference = set(), orders.difference
    monkeypatch.setattr(orders, "difference", lambda *given: proved.add(tuple(given[1])) or difference(*given))
    generated = Generated(lambda x: F.silu(F.group_norm(x, 8)), dynamic=True)
    for size in (9, 11), (10, 12):
        generated.check(randn(2, 32, *size, device="cuda", dtype=dtype), launches=2)
    assert proved == {(2, 32, 9, 11), (2, 32, 10, 12)}


@pytest.mark.gpu
def test_a_mean_of_rows_that_span_two_gibibytes():
    generated = Generated(lambda x: (x * 1).tanh() - x.mean(-1, keepdim=True), dynamic=True)
    for length in 7, 36000:
        x = torch.empty(16, length, 1024, device="cuda")[:, 0].normal_()
        generated.check(x, limits=("",) if length > 7 else None)


EXTREMES = {
    torch.int64: [2**53, 2**53 + 1, 2**60 + 2**36 + 1, 2**63 - 1, 2**63 - 2, -(2**63), 1 - 2**63, -1, 0, 255],
    torch.int32: [2**24, 2**24 + 1, 2**24 + 2**16 + 1, 2**31 - 1, 2**31 - 2, -(2**31), -1, 0, 255, 256],
    torch.int8: [-128, -127, -1, 0, 1, 2, 3, 100, 126, 127],
    torch.uint8: [0, 1, 2, 3, 100, 127, 128, 129, 254, 255],
}
WITH_INTEGERS = {
    "equal": lambda x, a, b: x.masked_fill(a == b, 0),
    "less": lambda x, a, b: torch.where(a < b, x, -x),
    "against -1": lambda x, a, b: x.masked_fill(a != -1, 0),
    "against 256": lambda x, a, b: x.masked_fill(a == 256, 0),
    "against a large number": lambda x, a, b: x.masked_fill(a >= 2**53 + 1, 0),
    "against a fraction": lambda x, a, b: x.masked_fill(a > 2**24 + 0.5, 0),
    "to float32": lambda x, a, b: x * a.float(),
    "to bfloat16": lambda x, a, b: x * a.bfloat16(),
    "promoted": lambda x, a, b: x * a,
}


@pytest.mark.parametrize("dtype", EXTREMES, ids=str)
@pytest.mark.parametrize("use", WITH_INTEGERS)
def test_integers_stay_integers(device, dtype, use):
    generated = Generated(lambda *inputs: -WITH_INTEGERS[use](*inputs) * 2)
    x, a = torch.ones(10, 10, device=device), torch.tensor(EXTREMES[dtype], dtype=dtype, device=device)
    generated(x, torch.ones_like(a)[:, None], torch.ones_like(a))
    assert_exact(generated(x, a[:, None], a), generated.function(x, a[:, None], a))
    generated.assert_ours(generated.launches, None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", POINTWISE)
def test_a_slope_is_finite_wherever_eagers_is(device, dtype, name):
    def function(x):
        return -POINTWISE[name](x).neg()

    x, trained = hard_values(torch.bfloat16, device).to(dtype), Trained(function)
    x = x[x.abs() < 1e18]  # whose squares are finite
    (ours,), (eagers,) = trained(x)[1], differentiate(function, [x])[1]
    trained.assert_ours(trained.backward_launches, None)
    assert ours[eagers.abs() < 1e30].isfinite().all()
