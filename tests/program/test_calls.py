"""PyTorch's operators that a program calls with no Python."""

import pytest
import torch
import torch.nn.functional as F

from epifuse._program.prepare import products
from epifuse._program.runner import Program
from programs import Generated
from support import assert_exact, randn, runs


def weight_of(x, *taps):
    return x.flatten()[: 4 * 4 * torch.Size(taps).numel()].view(4, 4, *taps) * 1


def indices_of(x):
    return (x > 0).long()


CALLS = {
    "conv1d": lambda x, v: F.conv1d(x[..., 0], weight_of(x, 3), None, 2, [1], dilation=(2,)),
    "conv2d": lambda x, v: F.conv2d(x, weight_of(x, 3, 2)[:, :2], stride=(2, 1), padding=1, groups=2),
    "conv3d": lambda x, v: F.conv3d(x[..., None], weight_of(x, 1, 2, 1), padding=(0, 1, 0)),
    "conv2d, padded by name": lambda x, v: F.conv2d(x, weight_of(x, 3, 2), padding="same", dilation=(1, 2)),
    "conv1d, not padded": lambda x, v: F.conv1d(x[..., 0], weight_of(x, 2), padding="valid"),
    "conv_transpose1d": lambda x, v: F.conv_transpose1d(x[..., 0], weight_of(x, 3), v, 3, 1, 2, 1, 2),
    "conv_transpose2d": lambda x, v: F.conv_transpose2d(x, weight_of(x, 2, 3), v, 2, output_padding=(1, 0)),
    "conv_transpose3d": lambda x, v: F.conv_transpose3d(x[..., None], weight_of(x, 1, 2, 1), stride=2),
    "batch_norm": lambda x, v: F.batch_norm(x.mT, v, v * v, -v, v + 1, False, 0.3, 0.01),
    "layer_norm": lambda x, v: F.layer_norm(x, (9, 7), x[0, 0], eps=0.01),
    "rms_norm": lambda x, v: F.rms_norm(x, (9, 7)) + F.rms_norm(x, [7], x[0, 0, 0], 0.1),
    "group_norm": lambda x, v: F.group_norm(x[..., 0, 0], 2, v, -v, 0.01),
    "softmax": lambda x, v: F.softmax(x, 1, dtype=torch.float32) + x.softmax(dim=-2),
    "log_softmax": lambda x, v: torch.log_softmax(x, -2),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("mode", ["plain", "autocast", "no cuDNN"])
def test_a_call_is_eagers(device, name, mode, monkeypatch):
    generated = Generated(lambda x, v: -CALLS[name](-x, -v) * 2)
    x, v, in_python, eager = randn(2, 4, 9, 7, device=device), randn(4, device=device), [], Program.eager

    with (
        torch.autocast(device, enabled=mode == "autocast"),
        torch.backends.cudnn.flags(mode != "no cuDNN", deterministic=True),
    ):
        generated(x, v)
        monkeypatch.setattr(Program, "eager", lambda *given: in_python.append(given[1]) or eager(*given))
        assert_exact(generated(x, v), generated.function(x, v))
    assert f"call {name.partition(',')[0]}(" in generated.plan()
    assert len(in_python) == 2 * generated.plan().count("call python:")


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("is_transposed", [True, False])
def test_a_depthwise_convolution_is_ours_with_no_python(autocast, has_bias, is_transposed, monkeypatch):
    generated = Generated(lambda x, *rest: -F.conv1d(-x[:, :, 1:], *rest, padding=3, groups=24) * 2)
    x, weight, bias = (randn(*shape, device="cuda") for shape in ((2, 24, 50), (24, 1, 7), (24,)))
    inputs = x.mT.contiguous().mT if is_transposed else x, weight, *[bias] * has_bias
    with torch.autocast("cuda", autocast, enabled=bool(autocast)):
        generated(*inputs)
        monkeypatch.delattr(Program, "eager")
        with runs("norm_conv1d"):
            generated.check(*inputs)
    assert "call depthwise(" in generated.plan()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.conv2d(x, weight_of(x, 3, 2), padding="same"),
        lambda x: torch.softmax(x, 1, torch.float64),
        lambda x: torch.embedding(x[0, 0], indices_of(x)),
        lambda x: torch.batch_norm(x, None, None, x[0, :, 0, 0], x[0, :, 0, 1].abs(), False, 0.1, 1e-5, True),
    ],
)
def test_other_spellings_are_left_to_python(device, call):
    generated, x = Generated(lambda x: -call(-x) * 2), randn(2, 4, 9, 7, device=device)
    assert_exact(generated(x), generated.function(x))
    assert generated.launches > 0


def test_a_norm_outside_autocast_stays_outside(device):
    def function(x):
        with torch.autocast(device, enabled=False):
            y = F.layer_norm(-x, (9, 7))
        return -y * 2

    generated, x = Generated(function), randn(2, 4, 9, 7, device=device, dtype=torch.bfloat16)
    with torch.autocast(device):
        assert_exact(generated(x), function(x))
    assert generated.launches > 0


@pytest.mark.parametrize(
    "options", [{}, {"use_fast_accum": True}, {"bias": True}, {"out_dtype": torch.float32}], ids=str
)
def test_a_product_in_float8(device, options, monkeypatch):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no float8")

    def layer(x, weight, scale, bias):
        given = {"out_dtype": torch.bfloat16, **options, "bias": bias * 2 if "bias" in options else None}
        return F.silu(torch._scaled_mm(x, weight.t(), scale * 2, scale_b=scale, **given)) * 2

    x, weight = (randn(rows, 64, device=device).to(torch.float8_e4m3fn) for rows in (48, 32))
    inputs = x, weight, torch.tensor(0.5, device=device), randn(32, device=device, dtype=torch.bfloat16)
    generated = Generated(layer)
    generated(*inputs)
    monkeypatch.delattr(Program, "eager")
    torch.testing.assert_close(generated(*inputs), layer(*inputs), **{"rtol": 0, "atol": 0} if device == "cuda" else {})
    assert "call scaled_mm(" in generated.plan()


def test_a_cache_starts_with_no_call_of_python(device):
    def start(x):
        nothing = torch.tensor([], dtype=x.dtype, device=x.device)
        return torch.cat([nothing, (x.sin() * 2).permute(0, 3, 1, 2)], -2)

    Generated(start).check(randn(2, 5, 3, 8, device=device), launches=1)


def test_like_convolutions_share_one_approval_for_each_length(device, monkeypatch):
    asked, prove = [], Program.prove
    monkeypatch.setattr(products, "adds_bias_after_rounding", lambda *_: True)
    monkeypatch.setattr(Program, "prove", lambda self, *given: (asked.append(given[1]), prove(self, *given))[1])

    def block(x, weight, bias):
        for dilation in 1, 1, 2, 1:
            x = F.conv1d(x, weight, bias, padding=dilation, dilation=dilation).tanh()
        return x

    generated = Generated(block, dynamic=True)
    weight, bias = randn(16, 16, 3, device=device, scale=0.1), randn(16, device=device)
    generated.check(randn(2, 16, 40, device=device), weight, bias)
    asked.clear()
    generated.check(randn(2, 16, 56, device=device), weight, bias)
    assert generated.plan().count("call convolution, bias apart") == 4
    assert len(asked) == 2
