"""A dropout joins the chain after it, with eager's mask, and leaves the generator where eager does."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import epifuse
from epifuse._ops import blas, dropout
from epifuse._program import evaluating_on_the_cpu
from programs import Generated, assert_like_eager
from support import assert_exact, every_float, misaligned, randn, runs


def block(x, residual, p=0.1, inplace=False):
    return F.layer_norm(F.dropout(x + 1 if inplace else x, p, True, inplace) + residual, [x.shape[-1]])


def seeded(function, *inputs, seed=0):
    """Its result, its inputs' gradients, and the next draw."""
    torch.manual_seed(seed)
    y = function(*inputs)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return y.detach(), torch.autograd.grad(y, inputs, grad), torch.rand(3, device=y.device)


def check(function, *inputs, ours=None):
    ours = ours or Generated(function).compiled
    with evaluating_on_the_cpu():
        seeded(ours, *inputs)
        with runs("generated", "generated_backward") as ran:
            y, grads, next_draw = seeded(ours, *inputs)
    expected, eager_grads, eager_draw = seeded(function, *inputs)
    assert_like_eager(y, expected, [y.dtype])
    assert_exact(next_draw, eager_draw)
    for grad, eager in zip(grads, eager_grads, strict=True):
        assert (grad - eager).float().norm() <= max(4 * torch.finfo(y.dtype).eps, 1e-5) * eager.float().norm()
    return ran


def operands(device, dtype=torch.float32, shape=(8, 300, 128)):
    return [randn(*shape, device=device, dtype=dtype).requires_grad_() for _ in range(2)]


def skip_unless_ours(device, dtype=torch.float32):
    if not (device == "cpu" or blas.is_verified_pytorch() or dropout.has_eagers_masks(dtype, torch.device("cuda", 0))):
        pytest.skip("this PyTorch draws its masks in another way")


@every_float
def test_one_kernel_in_each_direction(device, dtype):
    skip_unless_ours(device, dtype)
    generated = Generated(block)
    ran = check(block, *operands(device, dtype), ours=generated.compiled)
    assert "dropped" in generated.plan()
    assert (ran["generated"], ran["generated_backward"], ran["dropout_mask"]) == (1, 1, device == "cuda")


def test_checkpointing_draws_the_same_mask_again(device):
    compiled = Generated(block).compiled
    check(block, *operands(device), ours=lambda *inputs: checkpoint(compiled, *inputs, use_reentrant=False))


def test_in_place_it_stays_pytorchs(device):
    def in_place(x, residual):
        return block(x, residual, inplace=True)

    assert not check(in_place, *operands(device))["dropout_mask"]


@pytest.mark.parametrize("in_attention", [0.0, 0.1])
def test_bert_trains_with_its_dropout(device, in_attention):
    skip_unless_ours(device)
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=128, num_attention_heads=2, intermediate_size=256, num_hidden_layers=2
    )
    config.attention_probs_dropout_prob = in_attention
    model, tokens = transformers.BertModel(config).to(device).train(), torch.randint(50, (8, 300), device=device)
    weight = model.embeddings.position_embeddings.weight
    expected = seeded(lambda _: model(tokens)[0], weight)
    report = epifuse.fuse(model)
    with evaluating_on_the_cpu(), runs("generated") as ran:
        y, _, next_draw = seeded(lambda _: model(tokens)[0], weight)
    assert_like_eager(y, expected[0], [y.dtype])
    assert_exact(next_draw, expected[2])
    assert sum(report.plan(each.name).count(" = dropped(") for each in report.fused) >= 4
    assert ran["dropout_mask"] == 4 * (device == "cuda" and not in_attention)  # else its span has PyTorch draw them


@pytest.mark.gpu
@every_float
@pytest.mark.parametrize("p", [0.1, 0.5, 1e-9, 0.999])
@pytest.mark.parametrize("seed", [0, 2**64 - 3])
def test_masks_are_eagers(dtype, p, seed):
    skip_unless_ours("cuda", dtype)
    whole = [randn(size, device="cuda", dtype=dtype) for size in (8, 264, 300_000, 1_000_008, 5_000_000, 2**24)]
    others = [whole[2][:-1], whole[2][:-2], whole[2][::2], whole[2].view(300, -1).t(), misaligned(whole[2], 2)]
    torch.manual_seed(seed)
    expected = [F.dropout(x, p) for x in whole + others], torch.cuda.get_rng_state()
    torch.manual_seed(seed)
    with runs() as ran:
        ours = [dropout.dropped(x, dropout.draw_mask(x, p), dropout.scale_of(p)) for x in whole + others]
    assert_exact(ours, expected[0])
    assert torch.cuda.get_rng_state().equal(expected[1])
    assert ran["dropout_mask"] == len(whole)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_has_a_new_mask():
    x, graph = torch.ones(4096, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask = dropout.draw_mask(x, 0.5)
    graph.replay()
    first = mask.clone()
    graph.replay()
    assert 0.4 < (first != mask).float().mean() < 0.6
