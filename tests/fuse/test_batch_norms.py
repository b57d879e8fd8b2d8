"""A batch norm in training is inside its block's node, and moves its running statistics as eager does."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import epifuse
from epifuse._program import evaluating_on_the_cpu, gains
from epifuse._program.prepare import statistics
from epifuse._program.statistics import difference, has_eagers_statistics
from hazards import Teller, assert_as_eager, assert_one_node
from programs import with_extremes
from support import assert_exact, runs


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(gains, "_LAUNCH_SECONDS", 0)
    monkeypatch.setattr("epifuse._program.training.LARGE", 0)


@pytest.fixture(params=["PyTorch's", "cuDNN's"])
def either_kernel(request, device, monkeypatch):
    """The CPU's own kernel stands in for cuDNN's."""
    is_cudnns = request.param == "cuDNN's"
    if device == "cpu":
        monkeypatch.setattr(statistics, "is_cudnns", lambda _, parameters: is_cudnns and parameters[2] is not None)
    with torch.backends.cudnn.flags(enabled=is_cudnns, deterministic=True):
        yield request.param


def residual(s, x):
    h = s.second(s.down(F.relu(s.first(s.up(x)), inplace=True)))
    h += x
    return h.relu_()


def block_of(t, forward=residual, dtype=torch.float32, channels=8, **options):
    norms = {name: nn.BatchNorm2d(channels, **options) for name in ("first", "second")}
    for parameter in nn.ModuleDict(norms).parameters():
        nn.init.normal_(parameter)
    layers = {name: nn.Conv2d(channels, channels, 3, padding=1, bias=False) for name in ("up", "down")}
    return t.block(forward, dtype, **norms, **layers)


def state(block):
    return [*block.buffers()], [each.grad for each in block.parameters()]


@pytest.mark.parametrize("seed", range(8))
def test_a_residual_block(device, seed, either_kernel):
    outputs = []

    def story(t):
        choose, found = random.Random(seed), []
        dtype, layout = choose.choice([torch.float32, torch.bfloat16]), torch.contiguous_format
        layout = choose.choice([layout, torch.channels_last])
        if either_kernel == "cuDNN's" and seed > 1:  # whose channels-last one is left to it
            layout = torch.contiguous_format
        block = block_of(t, momentum=choose.choice([0.1, 0.7]), affine=seed > 1).to(memory_format=layout)
        for side in choose.sample([4, 5, 7, *[24, 31] * (device == "cuda")], 3):
            x = t.data(4, 8, side, side, dtype=dtype).contiguous(memory_format=layout).requires_grad_()
            with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                y = block(x)
            assert_one_node(t, y)
            y.backward(torch.randn_like(y))
            found += y, x.grad
        outputs.append((found[::2], [*block.buffers()]))
        return found, [each if each is None else each.to(dtype) for part in state(block) for each in part]

    assert_as_eager(story, device, "generated", "generated_backward")
    if device == "cuda":
        assert_exact(*outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_and_statistics_in_16_bits(layout, dtype):
    found = []
    for fuses in False, True:
        torch.manual_seed(0)
        t = Teller("cuda", fuses)
        block = block_of(t, dtype=dtype, channels=256).to(memory_format=layout)
        ys = [block(t.data(8, 256, 9, 9, dtype=dtype).contiguous(memory_format=layout)) for _ in range(8)]
        assert_one_node(t, ys[-1])
        found.append((ys, [*block.buffers()]))
    assert_exact(*found)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
def test_it_saves_no_more_than_eager(device, activation, either_kernel):
    def forward(s, x):
        h = s.second(s.down(s.activation(s.first(s.up(x)))))
        h += x
        return s.activation(h)

    def images_saved(fuses):
        block, x = block_of(Teller(device, fuses), forward), torch.randn(4, 8, 9, 9, device=device, requires_grad=True)
        block.activation, saved = activation(inplace=True), []
        with evaluating_on_the_cpu(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            block(x)
        return len({each.data_ptr() for each in saved if each.shape == x.shape and each.stride(0)})

    assert images_saved(True) <= images_saved(False)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100))
def test_our_statistics_have_eagers_bits(seed):
    choose = random.Random(seed)
    shape = choose.randint(4, 40), choose.choice([32, 40, 64, 136, 512]), choose.randint(8, 50), choose.randint(8, 50)
    x = torch.randn(shape, device="cuda").mul(3).exp() - choose.choice([0, 1, 100])
    x = with_extremes(x, choose).to(torch.bfloat16, memory_format=torch.channels_last)
    with runs("batch_statistics"):
        assert difference(x, [*torch.rand(2, shape[1], device="cuda")], choose.choice([0.1, 0.003, 1.0])) is None
    assert has_eagers_statistics(x)


@pytest.mark.gpu
def test_a_channels_last_block_under_autocast_takes_them():
    found = []

    def story(t):
        block = block_of(t, channels=64).to(memory_format=torch.channels_last)
        x = t.data(8, 64, 20, 20, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cuda", torch.bfloat16), torch.backends.cudnn.flags(enabled=True):
            found.append([block(x), *block.buffers()])

    assert_as_eager(story, "cuda", "batch_statistics")
    assert_exact(*found)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_under_float16_autocast_the_result_and_statistics_are_cudnns(layout):
    found, is_ours = [], layout == torch.contiguous_format

    def story(t):
        block = block_of(t, channels=64).to(memory_format=layout)
        x = t.data(8, 64, 20, 20, dtype=torch.float16).contiguous(memory_format=layout).requires_grad_()
        with torch.autocast("cuda", torch.float16):
            y = block(x)
        if is_ours:
            assert_one_node(t, y)
        found.append([y, *block.buffers()])
        return torch.autograd.grad(y, x, torch.randn_like(y))

    assert_as_eager(
        story, "cuda", *["generated_backward"] * is_ours, because=None if is_ours else "nothing that we run faster"
    )
    assert_exact(*found)


def test_a_norms_result_may_be_edited(device, either_kernel):
    def story(t):
        block, x = block_of(t, lambda s, x: s.second(s.down(s.first(s.up(x)).tanh()))), t.data(4, 8, 5, 5, trains=True)
        y = block(x)
        assert_one_node(t, y)
        y.mul_(3).sin().sum().backward()
        return y, x.grad, state(block)

    assert_as_eager(story, device, "generated_backward")


def twice(s, x):
    return s.first(s.down(s.first(s.up(x)).relu())).tanh() * 2


def reading_its_mean(s, x):
    return s.second(s.first(s.up(x)).tanh() * s.first.running_mean[:, None, None]).sin() * s.second.num_batches_tracked


@pytest.mark.parametrize("forward", [twice, reading_its_mean])
def test_a_statistic_that_the_block_reads_again_is_pytorchs_to_move(device, forward):
    def story(t):
        block = block_of(t, forward)
        y = block(t.data(4, 8, 5, 5))
        y.backward(torch.randn_like(y))
        return y, state(block)

    assert_as_eager(story, device, "generated_backward")


def test_two_norms_that_share_their_statistics(device, either_kernel):
    def story(t):
        block = block_of(t, lambda s, x: residual(s, x).sin() * 2)
        block.second.running_mean = block.first.running_mean[:]
        block(t.data(4, 8, 5, 5)).sum().backward()
        return state(block)

    assert_as_eager(story, device, "generated_backward")


@pytest.mark.parametrize("way", ["twice", "checkpointed", "after eval", "second derivative"])
def test_any_way_of_stepping(device, way, either_kernel):
    def story(t):
        block, x = block_of(t), t.data(4, 8, 5, 5, trains=True)
        if way == "second derivative":
            y = torch.autograd.grad(block(x).sin().sum(), x, create_graph=True)[0]
        elif way == "checkpointed":
            y = checkpoint(block, x, use_reentrant=False)
        else:
            with epifuse.route("reference"):
                y = block.train(way == "twice")(x).detach() if way == "after eval" else block(x)
            y = y + block.train()(x * 2)
        y.square().sum().backward()
        return y, x.grad, state(block)

    assert_as_eager(story, device, "generated")


def test_one_value_for_each_channel_raises_eagers_error(device):
    block = block_of(Teller(device, True))
    block(torch.randn(2, 8, 3, 3, device=device))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        block(torch.randn(1, 8, 1, 1, device=device))
