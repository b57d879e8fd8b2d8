"""The chains that models have between their products: each is the kernels that it should be, with eager's bits."""

import functools

import pytest
import torch
import torch.nn.functional as F

from chains import POINTWISE, ROTARY, ROWS, modulated
from epifuse._compare import hard_values
from epifuse._program.prepare import casts, products
from epifuse._program.runner import Program
from programs import Generated
from support import assert_exact, every_float, every_half, randn


@every_float
@pytest.mark.parametrize("name", POINTWISE)
def test_every_pointwise_operator(device, dtype, name):
    x = hard_values(dtype, device) if device == "cuda" else randn(64, device=device, dtype=dtype).abs() + 0.1
    Generated(lambda x: -POINTWISE[name](x).neg()).check(x, launches=1)


@every_float
@pytest.mark.parametrize("width", [4, 64, 132, 320, 1152, 2240, 3072, 5120, 12000])
def test_residual_norm_and_modulation(device, dtype, width):
    rows = 777 if device == "cuda" else 3
    x, y = (randn(2, rows, width, device=device, dtype=dtype, scale=3) + 1 for _ in range(2))
    Generated(modulated).check(x, y, *randn(2, 3 * width, device=device, dtype=dtype).chunk(3, 1), launches=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ROWS)
def test_rows_are_summed_in_eagers_order(device, dtype, name):
    """The order of `mean` and `sum` depends on the count of rows too."""
    shapes = [(1, 2048), (2, 8192), (3, 24), (5, 128), (9, 1000), (40, 72), (500, 520), (64, 4096), (17, 9000)]
    for rows, width in shapes if device == "cuda" else shapes[:6]:
        torch.compiler.reset()
        x, w = randn(rows, width, device=device, dtype=dtype, scale=3) + 1, randn(width, device=device, dtype=dtype)
        Generated(ROWS[name]).check(x, w, launches=1)


@every_half
@pytest.mark.parametrize("tables", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rotary", ROTARY)
def test_a_norm_and_every_rotary_embedding(device, dtype, tables, rotary):
    def heads(qkv, weight, cos, sin):
        q = F.rms_norm(qkv.chunk(3, -1)[1].unflatten(-1, (4, 64)), (64,), weight, 1e-6)
        return rotary(q, cos[:, None], sin[:, None]).transpose(1, 2)

    length = 1001 if device == "cuda" else 5
    inputs = randn(2, length, 768, device=device, dtype=dtype), randn(64, device=device, dtype=dtype)
    Generated(heads).check(*inputs, *randn(2, length, 64, device=device, dtype=tables), launches=1)


@every_float
@pytest.mark.parametrize("shape", [(2, 64, 5, 3), (3, 96, 24, 20), (1, 320, 33)], ids=str)
@pytest.mark.parametrize("affine", [True, False])
def test_group_norm_and_silu(device, dtype, shape, affine):
    def normed(x, weight, bias):
        return F.silu(F.group_norm(x, 8, *((weight, bias) if affine else (None, None))))

    x = randn(*shape, device=device, dtype=dtype, scale=3) + 1
    Generated(normed).check(x, *randn(2, shape[1], device=device, dtype=dtype), launches=2)


@pytest.mark.parametrize("shape", [(2, 64, 48), (3, 40, 37), (1, 33, 100)], ids=str)
def test_a_transposed_operand_is_read_in_tiles(device, shape):
    generated = Generated(lambda x, y: (x + y.mT).tanh())
    x = randn(*shape, device=device, dtype=torch.bfloat16)
    generated.check(x, x.mT.contiguous() * 3, launches=1)
    assert "tiled" in generated.plan()


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_convolutions_bias_joins_the_residual(device, groups, autocast, monkeypatch):
    if device == "cpu":  # which has no cuDNN
        monkeypatch.setattr(products, "adds_bias_after_rounding", lambda *_: True)
    dtype = torch.float32 if autocast else torch.bfloat16
    inputs = [randn(*shape, device=device, dtype=dtype) for shape in ((2, 16, 9, 8), (16, 16 // groups, 3, 3), (16,))]
    generated = Generated(lambda x, w, b: (F.conv2d(x, w, b, padding=1, groups=groups) + x) / 2)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        generated.check(*inputs, coarsest=torch.bfloat16)
    assert generated.launches == 1 + autocast
    assert groups > 1 or "call convolution, bias apart" in generated.plan()


CONVOLUTIONS = {  # the block, its taps, its input's layout and its launches
    "channels-last": (
        lambda x, w, b: F.conv2d(F.silu(F.group_norm(x, 4)), w, b, padding=1) + x,
        3,
        torch.contiguous_format,
        4,
    ),
    "channels-last, no bias": (
        lambda x, w, b: F.conv2d(F.batch_norm(x, b, b * b).relu_(), w, padding=1) + x,
        3,
        torch.contiguous_format,
        3,
    ),
    "a product": (lambda x, w, b: F.conv2d(x * 2, w, b) + x, 1, torch.channels_last, 2),
    "a product, no bias": (lambda x, w, b: F.conv2d(x * 2, w) + x, 1, torch.channels_last, 2),
}


def test_a_cast_weight_of_one_tap_stays_channels_last(device):
    layer = torch.nn.Conv2d(16, 16, 1, device=device).to(memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16):
        Generated(lambda x: layer(x * 2).sin() * 2).check(randn(2, 16, 8, 8, device=device), coarsest=torch.bfloat16)


def test_nothing_is_transposed_for_a_convolution_whose_first_trial_fails(device, monkeypatch):
    monkeypatch.setattr(products, "adds_bias_after_rounding", lambda *_: True)
    monkeypatch.setattr(products, "is_alike_channels_last", lambda *_: False)
    generated = Generated(CONVOLUTIONS["channels-last"][0])
    generated(*(randn(*shape, device=device, dtype=torch.bfloat16) for shape in ((2, 16, 8, 8), (16, 16, 3, 3), (16,))))
    assert "call convolution, bias apart" in generated.plan()
    assert "permute" not in generated.plan()


@pytest.mark.parametrize("is_alike", [True, False])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_runs_in_another_form_if_a_trial_finds_the_same_bits(device, name, is_alike, monkeypatch):
    block, taps, memory_format, launches = CONVOLUTIONS[name]
    if device == "cpu":  # which has no cuDNN, and sums in another order for each layout
        monkeypatch.setattr(products, "adds_bias_after_rounding", lambda *_: True)
        monkeypatch.setattr(products, "_ENOUGH_TO_TELL", 0)
    if not is_alike:  # as at a later size
        monkeypatch.setattr(products, "_passes_a_trial", lambda *_: True)
    if device == "cpu" or not is_alike:
        monkeypatch.setattr(products, "inexactness", lambda *_: None if is_alike else "they differ")
    size, channels = (64, 128) if device == "cuda" else (5, 16)
    shapes = (2, channels, size, size + 8), (channels, channels, taps, taps), (channels,)
    generated, inputs = (
        Generated(block),
        [randn(*shape, device=device, dtype=torch.bfloat16, scale=0.1) for shape in shapes],
    )
    inputs[0] = inputs[0].contiguous(memory_format=memory_format)
    generated.check(*inputs, launches=launches)
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recorded:
        generated.compiled(*inputs)
    assert any("in_python" in each.name for each in recorded.events()) != is_alike


@pytest.fixture
def tried_widths(device, monkeypatch):
    """Of each trial of a convolution with one tap, and a call that checks one at a width."""
    widths, prove = [], Program.prove

    def noting(program, ours, stage, inputs, sizes):
        widths.extend([inputs[0].shape[-1]] * (stage in program._approvers))
        return prove(program, ours, stage, inputs, sizes)

    monkeypatch.setattr(Program, "prove", noting)
    if device == "cpu":
        monkeypatch.setattr(products, "adds_bias_after_rounding", lambda *_: True)
    channels, height = (256, 64) if device == "cuda" else (16, 2)
    generated = Generated(CONVOLUTIONS["a product"][0], dynamic=True)
    weight = torch.nn.Parameter(randn(channels, channels, 1, 1, device=device, dtype=torch.float16, scale=0.1))
    bias = torch.nn.Parameter(randn(channels, device=device, dtype=torch.float16))

    def check(width):
        x = randn(3, height, width, channels, device=device, dtype=torch.float16)
        generated.check(x.permute(0, 3, 1, 2), weight, bias)

    return widths, check


def test_once_shapes_vary_only_one_that_keeps_coming_gets_a_trial(tried_widths):
    widths, check = tried_widths
    for width in range(21, 29):
        check(width)
    assert widths == [21, 22, 23, 24]
    for _ in range(4):
        check(26)
    assert widths == [21, 22, 23, 24, 26]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_trial_stands_only_for_the_settings_that_it_had(tried_widths, set_backend):
    widths, check = tried_widths
    check(21)
    set_backend(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    check(21)
    assert widths == [21, 21]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_strided_inputs_copy_and_bias_join_the_chains_round_its_layer(device, batch, autocast):
    layer = torch.nn.Linear(64, 72, device=device, dtype=torch.float32 if autocast else torch.bfloat16)
    generated = Generated(lambda x: layer((x * 2).mT).sin() * 2)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        generated.check(randn(batch, 64, 50, device=device, dtype=torch.bfloat16), launches=2)
    assert "call linear, bias apart" in generated.plan() or (autocast and torch.__version__ < "2.11")


def test_weights_are_cast_a_few_at_a_time(device, monkeypatch):
    monkeypatch.setattr(casts, "_MOST_HELD", 2 * 33 * 32)
    layers = [torch.nn.Linear(32, 32, device=device) for _ in range(6)]
    generated = Generated(lambda x: functools.reduce(lambda y, layer: layer(y * 2 + 1), layers, x))
    with torch.autocast(device, torch.bfloat16):
        generated.check(randn(9, 32, device=device), launches=6, coarsest=torch.bfloat16)
    assert len(generated.programs) == 3


def test_a_region_without_autocast_does_not_split_a_chain(device):
    def function(x, weight):
        y = x * 2
        with torch.autocast(device, enabled=False):
            y = y.exp().pow(1.5)
        return F.linear(y + 1, weight), y

    with torch.autocast(device, torch.bfloat16):
        Generated(function).check(*randn(2, 32, 32, device=device, dtype=torch.bfloat16), launches=1)
        with torch.no_grad():
            lone = torch.autocast(device, enabled=False)(torch.exp)
            x = randn(8, device=device, dtype=torch.bfloat16)
            assert_exact(Generated(lambda x: lone(x))(x), lone(x))


@pytest.mark.parametrize("pad", [(0, 3), (2, 0, 1, 4), (0, 0, 0, 0, 1, 1)], ids=str)
def test_padding(device, pad):
    Generated(lambda x: F.pad(x * 2, pad, value=0.5) + 1).check(randn(2, 5, 24, device=device), launches=1)


def test_results_keep_their_aliasing_and_inputs_their_edits(device):
    def function(x, counts):
        y = x * 2 + 1
        counts.add_(y.sum(-1))
        z = y.tanh() * counts[:, None]
        return y, y[1:].t(), x[:, ::2], x.contiguous(), z

    x, counts = randn(6, 16, device=device), torch.zeros(6, device=device)
    generated = Generated(function)
    y, view, cut, same, z = generated(x, counts)
    assert generated.launches == 3
    assert (view.data_ptr(), cut.data_ptr(), same is x) == (y[1].data_ptr(), x.data_ptr(), True)
    torch.testing.assert_close(counts, 2 * y.sum(-1))
    torch.testing.assert_close(z, y.tanh() * counts[:, None])


def test_an_edit_is_seen_through_an_earlier_view(device):
    def function(x):
        y = x * 2
        row = y[0]
        y += 1
        return row * 3 + 1, y

    Generated(function).check(randn(4, 8, device=device))


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (8,), (1, 1, 8)], ids=str)
def test_empty_and_single_rows(device, shape):
    Generated(lambda x: F.layer_norm(x + 1, (8,)) * 2).check(
        randn(*shape, device=device), limits=() if 0 in shape else None
    )


@pytest.mark.gpu
def test_the_last_rows_of_a_huge_input():
    generated = Generated(lambda x: x * 2 + 1)
    for rows, launches in (65000, 1), (65537, 0):
        x = randn(1, 32768, device="cuda", dtype=torch.bfloat16).repeat(rows, 1)
        assert_exact(generated(x)[-1], x[0] * 2 + 1)
        assert generated.launches == launches
    assert "2^31" in generated.left[0]


def test_an_rms_norm_of_a_channels_last_input_is_pytorchs(device):
    """Eager then takes another formula, and keeps the layout."""
    x = randn(2, 8, 3, 16, device=device, dtype=torch.float32).contiguous(memory_format=torch.channels_last)
    generated = Generated(lambda x: F.rms_norm(x.tanh() * 2, (16,)).sin() + 1)
    generated.check(x)
    assert "call rms_norm" in generated.plan()
