"""Cross-entropy from 16-bit logits has the loss that eager gets from their float32 copy."""

import copy
import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
import transformers

import epifuse
from epifuse._fuse.functions import fused_function
from epifuse._fuse.patch import site_of
from epifuse._ops.cross_entropy import LEAST_CLASSES, cross_entropy
from epifuse._ops.routing import HALVES
from epifuse._program import evaluating_on_the_cpu
from models import assert_near, module_of, replacements
from support import assert_exact, misaligned, randn, run_python, runs


def in_eager(logits, targets, ignored, reduction):
    return F.cross_entropy(logits.float().flatten(0, -2), targets, ignore_index=ignored, reduction=reduction)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(200))
def test_any_vocabulary(seed):
    choose = random.Random(seed)
    width = choose.choice([LEAST_CLASSES, 32000, 50257, 151936, choose.randrange(LEAST_CLASSES, 70000)])
    x = randn(
        2, choose.randrange(3, 20), width, device="cuda", dtype=choose.choice(HALVES), scale=choose.choice([1, 8])
    )
    targets, ignored = x.argmax(-1).flatten(), choose.choice([-100, 0, 5])
    targets[::3], targets[1] = torch.randint_like(targets[::3], width), ignored
    x[0, 0, ::2], x[0, 2, choose.randrange(width)] = -math.inf, choose.choice([0, math.inf, math.nan])
    x = choose.choice([x, misaligned(x, choose.randrange(1, 8)), x.transpose(0, 1).contiguous().transpose(0, 1)])
    options, leaf = (targets, ignored, choose.choice(["none", "none", "mean", "sum"])), x.requires_grad_()
    with runs("cross_entropy", "cross_entropy_backward"):
        losses = [each(leaf, *options) for each in (cross_entropy, in_eager)]
        grads = [torch.autograd.grad(each, leaf, torch.full_like(each, 3))[0] for each in losses]
    assert_exact(*losses)
    assert grads[0].isnan().equal(grads[1].isnan())
    assert_near(*(each.nan_to_num(0) for each in grads))


@pytest.mark.gpu
@pytest.mark.parametrize("use", ["edited", "twice", "second derivative"])
def test_other_uses_of_autograd(use):
    def gradient(function):
        logits = leaf * 1
        loss = function(logits, targets, -100, "sum")
        if use == "edited":
            logits.zero_()
        else:
            (first,) = torch.autograd.grad(loss, leaf, retain_graph=True, create_graph=use != "twice")
            loss = loss + first.float().square().sum()
        return torch.autograd.grad(loss, leaf)[0]

    leaf = randn(6, 13001, device="cuda", dtype=torch.bfloat16, scale=4).requires_grad_()
    targets = torch.tensor([3, -100, 13000, 0, 1, 2], device="cuda")
    assert_near(gradient(cross_entropy), gradient(in_eager), 4)


@pytest.mark.gpu
def test_a_target_out_of_range_fails_as_in_eager():
    code = """
import torch
from epifuse._ops.cross_entropy import cross_entropy
x = torch.zeros(2, 13000, device="cuda", dtype=torch.float16)
cross_entropy(x, torch.tensor([0, 2**40], device="cuda"), -100, "mean").item()
"""
    assert "t >= 0 && t < n_classes" in run_python(code, check=False).stderr


SPELLINGS = {
    "view": (True, lambda x, t: F.cross_entropy(x.float().view(-1, x.shape[-1]), t, ignore_index=3)),
    "flatten": (True, lambda x, t: F.cross_entropy(x.to(torch.float32).flatten(0, 1), t, reduction="none")),
    "soft cap": (True, lambda x, t: F.cross_entropy(((x / 30).tanh() * 30).flatten(0, 1).float(), t)),
    "smoothed": (False, lambda x, t: F.cross_entropy(x.float().flatten(0, 1), t, label_smoothing=0.1)),
    "shared": (False, lambda x, t: (lambda y: F.cross_entropy(y, t) + y[0, 0])(x.float().flatten(0, 1))),
    "other rows": (False, lambda x, t: F.cross_entropy(x.float().view(2, -1), t[:2])),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_block_has_it_found(device, name):
    is_found, loss = SPELLINGS[name]
    block = module_of(lambda s, x, t: loss(x, t) * F.silu(s.a(s.out.weight)).sum()).to(device)
    x, targets = randn(2, 6, LEAST_CLASSES, device=device, dtype=torch.bfloat16), torch.arange(12, device=device)
    expected, report = block(x, targets), epifuse.fuse(block)
    (assert_exact if device == "cuda" else assert_near)(block(x, targets), expected)
    assert (f"cross_entropy({LEAST_CLASSES} classes)" in replacements(report)) == is_found


@pytest.mark.parametrize(("replay", "classes"), [(True, LEAST_CLASSES + 1), (False, LEAST_CLASSES + 2)])
def test_a_language_models_own_loss(device, replay, classes):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(**sizes, head_dim=16, num_hidden_layers=2, vocab_size=classes)
    model = transformers.Qwen3ForCausalLM(config).to(device)
    original = copy.deepcopy(model)
    epifuse.fuse(model, replay=replay)
    for length, count in (5, None), (7, torch.tensor(9, device=device)), (6, torch.tensor(4, device=device)):
        tokens, found = torch.randint(LEAST_CLASSES, (2, length), device=device), []
        for each in model, original:
            with torch.autocast(device, torch.bfloat16), evaluating_on_the_cpu(), runs() as ran:
                loss = each(tokens, labels=tokens, num_items_in_batch=count).loss
            assert bool(ran["cross_entropy"]) == (each is model and device == "cuda")
            found.append((loss.detach(), torch.autograd.grad(loss, each.lm_head.weight)[0].bfloat16()))
        assert_exact(*(each[0] for each in found)) if device == "cuda" else None
        assert_near(*(each[1] for each in found), 6)
    site = site_of(fused_function(original.loss_function, classes).__self__)
    assert [each.kind for each in site.last.capture.optimised.rewrites] == ["cross_entropy"]
    loss_of = module_of(lambda _, x, labels: model.loss_function(x, labels, classes))
    logits, free = torch.randn(2, 6, classes, device=device).bfloat16(), {2: torch.export.Dim.AUTO}
    with evaluating_on_the_cpu():
        exported = torch.export.export(loss_of, (logits, tokens), dynamic_shapes=(free, None)).module()
    assert_exact(exported(logits, tokens), original.loss_function(logits, tokens, classes))
    assert pickle.loads(pickle.dumps(model)).loss_function.__wrapped__ is original.loss_function
    epifuse.unfuse(model)
    assert model.loss_function is original.loss_function
