"""Autograd sees eager's graph: the same edges, views and strides, and backward reads what forward read."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hazards import assert_as_eager, mlp, outcome_of
from support import assert_exact


def gradients(block, *others):
    return [each.grad for each in (*block.parameters(), *others)]


# What a block does with a second input, none of which carries a gradient to it.
UNDIFFERENTIATED = {
    "detached": lambda h, other: (h - other.detach()).square(),
    "data": lambda h, other: (h - other.data).square(),
    "compared": lambda h, other: torch.where(other > 1, h, -h),
    "measured": lambda h, other: h * 2 + torch.ones_like(other),
    "a model": lambda h, other: (h * 2).view_as(other).type_as(other) + 1,
}


class Materialising(torch.autograd.Function):
    """Backward gets zeros if it is run with no gradient, and then makes NaN of them."""

    @staticmethod
    def forward(ctx, x):
        return x.exp()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


@pytest.mark.parametrize("use", UNDIFFERENTIATED)
@pytest.mark.parametrize("history", [torch.exp, Materialising.apply])
def test_an_input_with_no_gradient_keeps_its_own_graph(device, use, history):
    def story(t):
        block = t.block(lambda s, x, other: UNDIFFERENTIATED[use](torch.tanh(s.up(x) * s.gain), other))
        leaf = t.data(trains=True)
        other = history(leaf)
        block(t.data(), other).sum().backward()
        untouched = leaf.grad is None
        other.sum().backward()
        return untouched, gradients(block, leaf)

    assert_as_eager(story, device, "generated_backward")


def test_recurrent_state_that_is_detached_inside(device):
    def story(t):
        block = t.block(lambda s, x, state: torch.tanh(s.up(x) * s.gain + state.detach() * 0.5))
        state = t.data()
        for _ in range(3):
            state = block(t.data(), state)
            state.square().sum().backward()
        return gradients(block)

    assert_as_eager(story, device, "generated_backward")


def shared_trunk(s, x):
    h = x * 2 + 1
    return (h * s.gain).tanh(), s.down(h.sin() * 3)


def residual_apart(s, x):
    return s.up(F.layer_norm(x, x.shape[-1:], s.gain) * 2), (x + 1).tanh() * 2


HEADS = {
    "two layers": lambda s, x: (s.up(x).sin() * 2, s.down(x).cos() * 2),
    "two chains": lambda s, x: ((x * s.gain).tanh(), x.sin() * 2),
    "a shared trunk": shared_trunk,
    "a residual": residual_apart,
}


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("order", [(0, 1), (1, 0), (1,)], ids=str)
def test_heads_go_backward_one_by_one(device, heads, order):
    def story(t):
        block, x = t.block(HEADS[heads]), t.data(trains=True)
        results = block(x)
        return [outcome_of(results[place].square().sum().backward) for place in order], gradients(block, x)

    assert_as_eager(story, device, "generated_backward")


def test_what_is_overwritten_gets_a_gradient_of_zeros(device):
    def story(t):
        block = t.block(lambda s, x: (x * s.gain + 1).copy_(s.up(x)).tanh() * 2)
        block(t.data()).sum().backward()
        return gradients(block)

    assert_as_eager(story, device, "generated_backward")


EDITS = {
    "in place": lambda x: x.add_(2),
    "through data": lambda x: x.data.add_(2),
    "foreach": lambda x: torch._foreach_add_([x], 2),
    "through a view": lambda x: x[..., ::2].zero_(),
}
# None of these saves x or the centre in eager.
UNSAVED = {
    "a chain": lambda s, x: s.up(torch.tanh((x - s.centre) * 0.5).exp() * s.gain + 1),
    "a norm in float32": lambda s, x: s.gain * F.layer_norm((x + s.centre).double(), x.shape[-1:]).to(x.dtype),
    "an activation with a bias": lambda s, x: s.up(F.silu(x + s.centre)),
    "a gate": lambda s, x: s.up(torch.sigmoid(x) * torch.tanh(x + s.centre)),
    "a strided input": lambda s, x: mlp(s, x.view(2, -1, x.shape[-1]).transpose(0, 1)).tanh() * 2,
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("forward", UNSAVED)
def test_what_eager_did_not_save_may_be_edited(device, edit, forward):
    def story(t):
        block, leaf = t.block(UNSAVED[forward], centre=torch.zeros(t.width)), t.data(trains=True)
        x = leaf * 1
        y = block(x)
        with torch.no_grad():
            EDITS[edit](block.centre), EDITS[edit](x)
        y.square().sum().backward()
        return gradients(block, leaf)

    assert_as_eager(story, device)


@pytest.mark.parametrize("forward", UNSAVED)
def test_what_eager_did_not_save_may_be_an_inference_tensor(device, forward):
    def story(t):
        block, x = t.block(UNSAVED[forward], centre=torch.zeros(t.width)), t.data(trains=True)
        with torch.inference_mode():
            block.centre = t.data(t.width)
        block(x).square().sum().backward()
        return gradients(block, x)

    assert_as_eager(story, device)


def after_batch_norm(s, x):
    h = torch.tanh((x - s.norm.running_mean) * 0.5) * s.gain
    return s.norm(h + 1)


def test_a_statistic_moves_in_the_block_and_in_a_later_call(device):
    def story(t):
        block = t.block(after_batch_norm, norm=nn.BatchNorm1d(t.width, momentum=0.9))
        (block(t.data() + 3) * block(t.data()).sin()).sum().backward()
        return block.gain.grad

    assert_as_eager(story, device, "generated_backward")


def test_a_result_that_eager_did_not_save_may_be_edited(device):
    def forward(s, x):
        h = s.up(x) + x
        return h, s.down((h * 0.5).tanh() * s.gain)

    def story(t):
        block = t.block(forward)
        h, y = block(t.data())
        h.relu_()
        (h * y).sum().backward()
        return gradients(block)

    assert_as_eager(story, device, "generated_backward")


def test_integers_that_were_only_compared_may_be_edited(device):
    def story(t):
        block = t.block(lambda s, x, ids: (x * s.gain).masked_fill(ids == 3, 0).tanh() * 2)
        ids = torch.arange(t.rows, device=device)[:, None] % 4
        y = block(t.data(), ids)
        ids.add_(1)
        y.sum().backward()
        return block.gain.grad

    assert_as_eager(story, device, "generated_backward")


WITH_WEIGHTS = {
    "mlp": mlp,
    "merged": lambda s, x: s.up(x) + s.down(x),
    "convolution": lambda s, x: F.silu(s.conv(x.t()[None])),
}


@pytest.mark.parametrize("forward", WITH_WEIGHTS)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_step_between_forward_and_backward(device, forward, autocast, create_graph):
    """Eager saves no bias, no first weight unless x trains, and under autocast only casts."""

    def story(t):
        block = t.block(WITH_WEIGHTS[forward], conv=nn.Conv1d(t.width, t.width, 3, padding=1, groups=t.width))
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y = block(t.data(trains=autocast))
        unsaved = block.parameters() if autocast else [block.up.weight, block.up.bias, block.down.bias, block.conv.bias]
        with torch.no_grad():
            for each in unsaved:
                each.mul_(3)
        loss, leaves = y.float().square().sum(), list(block.parameters())
        found = torch.autograd.grad(loss, leaves, create_graph=create_graph, allow_unused=True)
        return [each if each is None else each.detach().to(y.dtype) for each in found]

    reports = assert_as_eager(story, device, because="")
    assert reports[0].fused or forward == "merged"


def test_what_eager_saves_is_guarded_as_in_eager(device):
    def story(t):
        x = t.data(trains=True) * 1
        y = t.block(lambda s, x: (x * s.gain).tanh() * 2)(x)
        x.add_(1)
        assert outcome_of(y.sum().backward) is RuntimeError

    assert_as_eager(story, device, "generated")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bound", [lambda g, b: g.clamp(max=0.1), lambda g, b: g.clamp(0.1, 2), torch.maximum])
def test_a_parameter_that_sits_on_its_bound(device, dtype, bound):
    def story(t):
        block = t.block(lambda s, x, limit: torch.tanh(x * bound(s.gain, limit)) + x, dtype)
        nn.init.constant_(block.gain, 0.1)
        block(t.data(dtype=dtype).abs() / 8, torch.tensor(0.1, device=device)).sum().backward()
        return block.gain.grad

    assert_as_eager(story, device, "generated_backward")


VIEWS = {
    "a row": lambda h, x: h[0],
    "a part": lambda h, x: h.narrow(1, 2, 4),
    "a transpose": lambda h, x: h.t().unsqueeze(0),
    "of the input": lambda h, x: x[1:].flatten(),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_returned_view_is_one_to_autograd(device, view):
    def forward(s, x):
        h = torch.tanh(x * s.gain) + 1
        return h, VIEWS[view](h, x)

    def story(t):
        x, prompt = t.data(), torch.ones((), device=device, requires_grad=True)
        whole, part = t.block(forward).requires_grad_(False)(x)
        bases = [part._base is whole, part._base is x]
        part += prompt
        return whole, x, bases, whole._version, x._version

    assert_as_eager(story, device, "generated")


def heads_of(s, x):
    return s.up(x).view(2, -1, 2, x.shape[-1] // 2).transpose(1, 2).contiguous()


AFTER_ATTENTION = {
    "a gate": lambda s, y, x: (y.transpose(1, 2).contiguous() * F.softplus(x).view(2, -1, 2, y.shape[-1])).flatten(2),
    "a concatenation": lambda s, y, x: torch.cat(
        [y.transpose(1, 2).flatten(2), F.gelu(x).view(2, -1, x.shape[-1]) * 2], -1
    ),
    "a mean": lambda s, y, x: (y * 2 + 1).mean(-1),
    "a norm": lambda s, y, x: F.layer_norm(y.transpose(1, 2) * 2, y.shape[-1:]) * 2,
    "two readers": lambda s, y, x: (y.tanh() * 2).transpose(1, 2).flatten(2) + s.down(y.transpose(1, 2).flatten(2)),
    "an activation": lambda s, y, x: s.down(F.softsign(y).transpose(1, 2).flatten(2)),
    "a packed gate": lambda s, y, x: (lambda a, b: a * F.silu(b))(*y.chunk(2, -1)).transpose(1, 2).contiguous(),
    "a convolution": lambda s, y, x: s.conv(y.transpose(1, 2).flatten(2).mT).tanh() * 2,
}


@pytest.mark.parametrize("rest", AFTER_ATTENTION)
def test_attention_gets_its_gradient_in_eagers_strides(device, rest):
    def forward(s, x):
        q = heads_of(s, x)
        return AFTER_ATTENTION[rest](s, F.scaled_dot_product_attention(q, q, q), x)

    def story(t):
        conv = nn.Conv1d(t.width, t.width, 3, padding=1, groups=t.width)
        y, seen = t.block(forward, torch.bfloat16, conv=conv)(t.data(dtype=torch.bfloat16)), []

        class Noting(TorchDispatchMode):
            def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
                seen.extend([args[0].stride()] if "scaled_dot_product" in operator.name() else [])
                return operator(*args, **kwargs or {})

        with Noting():
            y.backward(torch.randn(y.shape).to(y))
        assert seen
        return seen

    assert_as_eager(story, device)


@pytest.mark.gpu
def test_a_hook_in_one_block_leaves_attentions_gradients_right():
    """The hooked block runs as eager does, and cuDNN keeps one plan for both."""

    def forward(s, x):
        q = heads_of(s, s.act(x))
        return s.down(AFTER_ATTENTION["a gate"](s, F.scaled_dot_product_attention(q, q, q), x)).view(x.shape) + x

    def story(t):
        blocks = [t.block(forward, torch.bfloat16, act=nn.Tanh()) for _ in range(2)]
        blocks[1].act.register_forward_hook(lambda *_: None)
        blocks[1](blocks[0](t.data(dtype=torch.bfloat16))).float().square().sum().backward()
        return [block.up.weight.grad for block in blocks]

    assert_as_eager(story, "cuda", "generated_backward")


@pytest.mark.parametrize("forward", [mlp, lambda s, x: s.up(x).sin() * 2 + s.down(x)], ids=["mlp", "merged"])
@pytest.mark.parametrize("rank", [2, 3])
def test_a_transposed_input_gets_a_transposed_gradient(device, forward, rank):
    def story(t):
        x = t.data(*[1] * (rank - 2), t.width, t.rows, trains=True).mT
        return torch.autograd.grad(t.block(forward)(x).square().sum(), x)

    assert_as_eager(story, device)


BATCHED = {
    "mlp": mlp,
    "merged": lambda s, x: (s.up(x) + s.down(x)).tanh() * 2,
    "a gate": lambda s, x: F.silu(x) * x.flip(0),
    "a kept sum": lambda s, x: F.layer_norm(s.up(x) + x * 2, x.shape[-1:], s.gain).tanh(),
    "a convolution": lambda s, x: s.conv(x.t()[None])[0].t().tanh() * 2,
}


@pytest.mark.parametrize("forward", BATCHED)
@pytest.mark.parametrize("way", ["is_grads_batched", "vmap", "jacobian"])
def test_batched_gradients(device, forward, way):
    def story(t):
        block = t.block(BATCHED[forward], conv=nn.Conv1d(t.width, t.width, 3, padding=1, groups=t.width))
        x, seeds = t.data(trains=True), torch.stack([t.data(), t.data()])
        if way == "jacobian":
            return torch.autograd.functional.jacobian(lambda x: block(x)[0, :3], x, vectorize=True).contiguous()
        y = block(x)
        if way == "vmap":
            return torch.vmap(lambda seed: torch.autograd.grad(y, x, seed, retain_graph=True)[0])(seeds).contiguous()
        return torch.autograd.grad(y, x, seeds, is_grads_batched=True)[0].contiguous()

    assert_as_eager(story, device)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_dropout_keeps_its_inputs_strides(device, transposed):
    def story(t):
        block = t.block(lambda s, x, other: F.dropout(x, 0.3) + other)
        x = t.data(t.width, t.rows, trains=True).t() if transposed else t.data(trains=True)
        y = block(x, t.data())
        return y, torch.autograd.grad(y, x, t.data())

    assert_as_eager(story, device, "generated")


@pytest.mark.gpu
@pytest.mark.parametrize("tap", [float("inf"), float("nan"), -1.0])
@pytest.mark.parametrize("frames", [5, 40, 100])
def test_a_convolution_skips_its_padding(tap, frames):
    """Times zero, an infinite tap would be NaN, and a finite one would turn -0.0 into 0.0."""
    conv, x = nn.Conv1d(8, 8, 7, padding=3, groups=8).cuda(), torch.rand(2, 8, frames, device="cuda") + 1
    with torch.no_grad():
        conv.weight[:4, 0, 0] = conv.weight[4:, 0, 6] = tap
        conv.weight[1], conv.bias[1], x[:, 1] = 1.0, -0.0, -0.0
    found = []

    def story(t):
        leaf = x.clone().requires_grad_()
        y = t.fuse(conv)(leaf)
        found.append((y, torch.autograd.grad(y, leaf, torch.ones_like(y))[0].isfinite()))

    assert_as_eager(story, "cuda", "norm_conv1d", "norm_conv1d_backward")
    assert_exact(*found)


def test_an_edit_of_what_was_split_before(device):
    def forward(s, x):
        h = mlp(s, x) * 2
        first, second = h.unflatten(-1, (2, -1)).unbind(-2)
        h[:] = torch.cat([-second, first], -1)
        return h.tanh() * s.gain

    def story(t):
        x = t.data(trains=True)
        y = t.block(forward)(x)
        return y, torch.autograd.grad(y, x, t.data())

    assert_as_eager(story, device)
