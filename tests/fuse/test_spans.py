"""In training, the chains and products between two of PyTorch's other operators are one node of autograd."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from epifuse._fuse import graphs
from epifuse._program import span
from epifuse._program.native import hand_over
from hazards import assert_as_eager, assert_one_node, mlp, nodes_behind, outcome_of
from models import ATTENTION_CASES, Attending
from support import assert_exact


def normed(s, x):
    return F.layer_norm(x.float(), x.shape[-1:], s.gain)


def parts(s, x):
    value, shift = s.up(x).chunk(2, -1)
    return s.down(torch.cat([value.exp(), shift], -1))


def written_out(s, x):
    query, key = (each.view(2, -1, 2, x.shape[-1] // 2).transpose(1, 2) for each in (s.up(x), s.down(x)))
    weights = F.dropout((query @ key.mT * 0.1).softmax(-1, dtype=torch.float32).to(key.dtype), 0.2)
    return s.last((weights @ key).transpose(1, 2).reshape(x.shape))


BLOCKS = {
    "norm first": lambda s, x: x + mlp(s, normed(s, x)),
    "norm last": lambda s, x: normed(s, x + F.dropout(mlp(s, x), 0.2)),
    "merged layers": lambda s, x: s.last(s.up(x) * s.down(x).sin()),
    "one layer twice": lambda s, x: s.up(normed(s, s.up(x))),
    "views": lambda s, x: s.down(s.up(x).view(2, -1, x.shape[-1]).transpose(0, 1)).sin(),
    "parts": parts,
    "attention written out": written_out,
    "transposed weights": lambda s, x: F.dropout(torch.addmm(s.gain, normed(s, x), s.up.weight).view(2, -1), 0.2) * 2,
    "an adapter": lambda s, x: normed(s, s.up(x) + s.last(s.down(x)) * 0.5),
}


def block_of(t, name):
    return t.block(BLOCKS[name], last=nn.Linear(t.width, t.width))


def gradients(y, block, *inputs, **options):
    leaves = [each for each in (*inputs, *block.parameters()) if each.requires_grad]
    return torch.autograd.grad(y.float().square().sum(), leaves, allow_unused=True, **options)


def rounded(tensors, dtype):
    """Which tells the comparison what they were worked out in."""
    return [each if each is None else each.to(dtype) for each in tensors]


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_block_is_one_node(device, name, autocast):
    def story(t):
        block, x = block_of(t, name), t.data(dtype=torch.bfloat16 if autocast else torch.float32, trains=True)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y = block(x)
        assert_one_node(t, y)
        found = gradients(y, block, x)
        return rounded([y, *found], x.dtype), [each is None or each.dtype for each in found]

    assert_as_eager(story, device, "generated", "generated_backward")


CONVOLUTIONS = {
    "1d": lambda: nn.Conv1d(8, 8, 3, padding="same", dilation=2),
    "depthwise": lambda: nn.Conv1d(8, 8, 5, padding=2, groups=8),
    "2d": lambda: nn.Conv2d(8, 16, (3, 1), stride=2, bias=False),
    "channels-last": lambda: nn.Conv2d(8, 8, 3, groups=2).to(memory_format=torch.channels_last),
    "one tap, channels-last": lambda: nn.Conv2d(8, 8, 1).to(memory_format=torch.channels_last),
    "3d": lambda: nn.Conv3d(8, 8, 2, padding=1),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("trains", "create_graph"), [(True, False), (False, False), (True, True)])
def test_a_convolution_is_inside_the_node(device, name, dtype, trains, create_graph):
    results = []

    def forward(s, x):
        return (s.conv(F.layer_norm(x, [8]).transpose(1, -1)) * 2).sin() + 1

    def story(t):
        block = t.block(forward, conv=CONVOLUTIONS[name]().requires_grad_(trains))
        x = t.data(3, *[12] * (block.conv.weight.dim() - 2), 8, trains=True)
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            results.append(y := block(x))
        assert_one_node(t, y)
        found = gradients(y, block, x, create_graph=create_graph)
        found += gradients(found[0] / 64, block, x) if create_graph else ()
        return rounded([y, *found], torch.bfloat16), [each is None or each.dtype for each in found]

    assert_as_eager(story, device, "generated")
    if device == "cuda":
        assert_exact(*results)


@settings(max_examples=25)
@given(name=st.sampled_from(list(BLOCKS)), trains=st.lists(st.booleans(), min_size=8, max_size=8), twice=st.booleans())
def test_any_choice_of_what_trains(device, name, trains, twice):
    def story(t):
        block, leaf = block_of(t, name), t.data(trains=trains[0])
        for each, flag in zip(block.parameters(), trains[1:], strict=True):
            each.requires_grad_(flag)
        y = block(leaf * 1)
        first = y.requires_grad and gradients(y, block, leaf, create_graph=twice)
        if not (twice and first):
            return y, first
        penalty = sum(each.square().mean() for each in first if each is not None)
        return y, first, gradients(penalty.sqrt(), block, leaf)

    assert_as_eager(story, device, because="")


@pytest.mark.parametrize("name", BLOCKS)
def test_second_derivatives_after_an_unsaved_input_is_edited(device, name):
    def story(t):
        block, leaf = (
            t.block(lambda s, x: BLOCKS[name](s, x + 1), last=nn.Linear(t.width, t.width)),
            t.data(trains=True),
        )
        x = leaf * 1
        y = block(x)
        x.detach().fill_(float("nan"))
        first = gradients(y, block, leaf, create_graph=True)
        return first, gradients(first[0].norm(), block, leaf)

    assert_as_eager(story, device, "generated")


def test_a_result_with_no_gradient_leaves_its_weights_none(device):
    def forward(s, x):
        h = normed(s, x)
        return torch.einsum("bik,bkj->bij", s.up(h).tanh() * 2, s.down(h).sin().mT.contiguous())

    def story(t):
        block, x = t.block(forward), t.data(2, t.rows // 2, t.width, trains=True)
        y = block(x)
        product = next(each for each in nodes_behind(y) if "Bmm" in each.name())
        product.register_hook(lambda grads, _: (grads[0], None))
        found = gradients(y, block, x)
        assert found[-1] is None
        return found

    assert_as_eager(story, device, "generated_backward")


def test_a_graph_is_kept_only_when_asked(device):
    def story(t):
        block, x = block_of(t, "norm first"), t.data(trains=True)
        y = block(block(x))
        found = [gradients(y, block, x, retain_graph=keeps) for keeps in (True, True, False)]
        assert all(a is b is None or a.equal(b) for a, b in zip(found[0], found[2], strict=True))
        return found, outcome_of(lambda: gradients(y, block, x))

    assert_as_eager(story, device, "generated_backward")


def test_backward_is_handed_the_only_reference_to_what_was_saved(device, monkeypatch):
    storages = []

    def noting(inputs):
        storages.extend(weakref.ref(each.untyped_storage()) for each in inputs[1:] if not each.requires_grad)
        hand_over(inputs)

    def story(t):
        block = block_of(t, "one layer twice")
        y = block(t.data(trains=True))
        if t.fuses:  # autograd frees them only after a node's hooks
            y.grad_fn.register_hook(lambda *_: seen.extend(each() for each in storages))
        return gradients(y, block)

    seen = []
    monkeypatch.setattr(span, "hand_over", noting)
    assert_as_eager(story, device, "generated_backward")
    assert seen
    assert seen == [None] * len(seen)


def test_a_later_call_in_a_region_shares_the_first_ones_casts(device):
    def story(t):
        block, x = block_of(t, "norm first"), t.data(trains=True)
        with torch.autocast(device, torch.bfloat16):
            y = block(block(block(x)))
        saved = (each for node in nodes_behind(y) for each in getattr(node, "saved_tensors", ()) if each is not None)
        casts = {each.data_ptr() for each in saved if each.shape == (t.width, t.width) and each.dtype != x.dtype}
        assert len(casts) == 2 * t.fuses
        return rounded(gradients(y, block, x), torch.bfloat16)

    assert_as_eager(story, device, "generated_backward")


def test_a_checkpoint_recomputes_what_a_region_saved(device):
    def story(t):
        block, x = block_of(t, "norm last"), t.data(trains=True)
        with torch.autocast(device, torch.bfloat16):
            y = checkpoint(block, checkpoint(block, block(x), use_reentrant=False), use_reentrant=False)
        return rounded(gradients(y, block, x), torch.bfloat16)

    assert_as_eager(story, device, "generated_backward")


def test_a_selective_checkpoint_sees_every_product(device):
    def story(t):
        block, x, products = block_of(t, "norm first"), t.data(trains=True), []

        def policy(_, operator, *arguments, **options):
            products.append(operator is torch.ops.aten.addmm.default)
            return products[-1]

        y = checkpoint(block, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(policy))
        return sum(products), gradients(y, block, x)

    assert_as_eager(story, device, "generated_backward")


def attending(t, mask, dropout):
    block, x = t.fuse(Attending(mask, dropout).to(t.device)), t.data(2, 21, 128, trains=True)
    with torch.autocast(t.device, torch.bfloat16):
        return block, x, block(x)


@pytest.mark.parametrize(("backend", "mask", "dropout"), ATTENTION_CASES)
@pytest.mark.parametrize("create_graph", [False, True])
def test_attention_is_inside_the_node(device, backend, mask, dropout, create_graph):
    is_flash = backend == SDPBackend.FLASH_ATTENTION
    if (device == "cpu" and (dropout or not is_flash)) or (
        device == "cuda" and is_flash and mask not in (None, "causal")
    ):
        pytest.skip("that backend does not take it")
    results = []

    def story(t):
        with sdpa_kernel(backend):
            block, x, y = attending(t, mask, dropout)
        assert_one_node(t, y)
        results.append(y)
        torch.rand(3, device=device)
        return rounded([y, *gradients(y * x.detach(), block, x, create_graph=create_graph)], torch.bfloat16)

    assert_as_eager(story, device, "generated")
    if device == "cuda":
        assert_exact(*results)


def test_attention_takes_the_backend_that_is_chosen_now(device, monkeypatch):
    monkeypatch.setattr(graphs, "attention_backends", bool)  # as if a length had changed the choice

    def story(t):
        block, x, _ = attending(t, "boolean", 0.1 * (device == "cuda"))
        with sdpa_kernel(SDPBackend.MATH), torch.autocast(device, torch.bfloat16):
            y = block(x)
        assert any("Softmax" in node.name() for node in nodes_behind(y))
        return rounded([y, *gradients(y * x.detach(), block, x)], torch.bfloat16)

    assert_as_eager(story, device, "generated")


@pytest.mark.parametrize("padding", [None, 1, -1])
@pytest.mark.parametrize("create_graph", [False, True])
def test_embeddings_are_inside_the_node(device, padding, create_graph):
    def story(t):
        tables = {name: nn.Embedding(9, t.width, padding) for name in ("words", "places")}
        block = t.block(lambda s, tokens: mlp(s, normed(s, s.words(tokens) + s.places(tokens[:1]))), **tables)
        y = block(torch.randint(9, (4, t.rows // 4), device=device))
        assert_one_node(t, y)
        found = [each for each in gradients(y, block, create_graph=create_graph) if each is not None]
        return y, found, gradients(found[-1] / t.rows, block) if create_graph else ()

    assert_as_eager(story, device, "generated")
