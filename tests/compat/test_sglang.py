import pytest
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import get_timestep_embedding

from epifuse._compare import layout_of
from epifuse.compat import sglang
from support import assert_exact, layer, randn, runs


def assert_matches(actual, expected):
    assert layout_of(actual) == layout_of(expected)
    assert_exact(actual, expected) if actual.is_cuda else torch.testing.assert_close(actual, expected)


@pytest.fixture
def bf16(device):
    return lambda *shape: randn(*shape, device=device, dtype=torch.bfloat16)


@pytest.mark.parametrize("channels", [2240, 4480, 11200])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_bias_functions(bf16, channels, memory_format):
    x, bias = bf16(1, channels, 7, 5).contiguous(memory_format=memory_format), bf16(channels)
    assert sglang.can_use_fused_bias_silu(x, bias)
    assert sglang.can_use_fused_bias_glu(x, None)
    total = x + bias[:, None, None]
    with runs("elementwise"):
        assert_matches(sglang.fused_bias_silu(x, bias), F.silu(total))
        for result, source in ((sglang.fused_bias_glu(x, bias), total), (sglang.fused_bias_glu(x, None), x)):
            assert_matches(result, source[:, : channels // 2] * F.silu(source[:, channels // 2 :]))


@pytest.mark.parametrize("shape", [(1, 4096, 3072), (2, 17, 512)], ids=str)
def test_silu_multiply(bf16, shape):
    a, b = bf16(*shape), bf16(*shape)
    assert sglang.can_use_fused_silu_mul(a, b)
    with runs("elementwise"):
        assert_matches(sglang.fused_silu_mul_bitexact(a, b), F.silu(a) * b)


@pytest.mark.parametrize("h", [384, 3072])
def test_packed_silu_multiply(bf16, h):
    x, out = bf16(1, 19, 3 * h)[..., h:], bf16(1, 19, 2 * h)[..., :h]
    expected = F.silu(x[..., :h]) * x[..., h:]
    with runs("elementwise"):
        assert_matches(sglang.fused_packed_silu_mul_bitexact(x), expected)
        assert_matches(sglang.fused_packed_silu_mul_bitexact(x, out=out).contiguous(), expected)


def test_linear_gelu(bf16, device):
    inputs = bf16(300, 64), *layer(96, 64, device, torch.bfloat16)
    assert_matches(sglang.fused_linear_gelu_tanh(*inputs), F.gelu(F.linear(*inputs), approximate="tanh"))


def test_the_embeddings_shift_defaults_to_zero(bf16):
    t = bf16(16)
    assert_matches(
        sglang.timestep_embedding(t, 256, dtype=t.dtype), get_timestep_embedding(t, 256, downscale_freq_shift=0)
    )


def test_predicates_never_raise_and_functions_raise_runtime_error(bf16):
    x = bf16(1, 6, 2, 2)
    for predicate, function, arguments in (
        (sglang.can_use_fused_bias_silu, sglang.fused_bias_silu, (x, bf16(6).float())),
        (sglang.can_use_fused_bias_silu, sglang.fused_bias_silu, (x, bf16(5))),
        (sglang.can_use_fused_bias_silu, sglang.fused_bias_silu, (None, "bias")),
        (sglang.can_use_fused_bias_glu, sglang.fused_bias_glu, (x[:, :5], None)),
        (sglang.can_use_fused_silu_mul, sglang.fused_silu_mul_bitexact, (x, x[:, :1])),
        (sglang.can_use_fused_silu_mul, sglang.fused_silu_mul_bitexact, (x, x.half())),
        (sglang.can_use_fused_silu_mul, sglang.fused_silu_mul_bitexact, (x, None)),
    ):
        assert predicate(*arguments) is False
        with pytest.raises(RuntimeError):
            function(*arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_integer_timestep_is_first_cast(device, dtype):
    t = torch.tensor([936, 937], device=device)
    rows = sglang.timestep_embedding(t, 64, dtype=dtype)
    assert_exact(rows, sglang.timestep_embedding(t.to(dtype), 64))
    assert torch.equal(*rows) == (dtype == torch.bfloat16)


class GeluSite(torch.nn.Module):
    def __init__(self, device, **options):
        super().__init__()
        self.proj = torch.nn.Linear(64, 96, device=device, **{"dtype": torch.bfloat16, **options})
        sglang.mark_fused_gelu_site(self, "proj")

    def forward(self, x):
        if sglang.fused_gelu_active(self) and sglang.can_use_linear_gelu(self.proj, x):
            return sglang.fused_linear_gelu_tanh(x, self.proj.weight, self.proj.bias)
        return F.gelu(self.proj(x), approximate="tanh")


def test_mounting_is_for_all_sites_or_none(bf16, device):
    site, x = GeluSite(device), bf16(300, 64)
    with runs(never=["linear", "elementwise"]):
        expected = site(x)
    assert sglang.mount_fused_linear_gelu(site)
    with runs() as ran:
        assert_exact(site(x), expected)
    assert bool(ran) == x.is_cuda
    assert not sglang.can_use_linear_gelu(site.proj, x.float())
    assert not sglang.mount_fused_linear_gelu(torch.nn.Sequential(site, GeluSite(device, bias=False)))
    assert not sglang.fused_gelu_active(site)
    assert sglang.mount_fused_linear_gelu(site)
    sglang.unmount_fused_linear_gelu(site)
    assert not sglang.fused_gelu_active(site)
    assert not sglang.mount_fused_linear_gelu(site.proj)


@pytest.mark.parametrize(
    ("attributes", "fits"),
    [
        ({}, True),
        ({"quant_method": type("UnquantizedLinearMethod", (), {})()}, True),
        ({"gather_output": True, "tp_size": 1}, True),
        ({"gather_output": False, "tp_size": 2}, True),
        ({"gather_output": True, "tp_size": 2}, False),
        ({"quant_method": object()}, False),
        ({"quant_config": object()}, False),
        ({"skip_bias_add": True}, False),
        ({"bias": torch.nn.Parameter(torch.ones(96))}, False),
        ({"weight": torch.nn.Parameter(torch.ones(96, 64))}, False),
    ],
)
def test_which_layers_may_be_fused(attributes, fits):
    linear = GeluSite("cpu").proj
    for name, value in attributes.items():
        setattr(linear, name, value)
    assert sglang.can_use_linear_gelu_static(linear) is fits
