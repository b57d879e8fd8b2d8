"""Whole models from the real packages, in training. On the CPU an interpreter runs the generated kernels."""

import copy

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import epifuse
from epifuse._ops.cross_entropy import LEAST_CLASSES
from epifuse._program import evaluating_on_the_cpu
from models import GatedMLP, assert_near
from real_models import (
    add_lora,
    assert_every_block_is_generated,
    dit,
    first,
    flux,
    flux_lora,
    placed,
    qwen3,
    sana,
    t5,
    wan,
)
from support import assert_exact, downloaded, runs

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def at_any_size():
    # cuDNN's attention gives these small FLUX models gradients of 1e36, in plain PyTorch 2.11.
    with evaluating_on_the_cpu(), sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def step(model, inputs, autocast=None, call=lambda model, *inputs: first(model(*inputs))):
    """The output, and all gradients as one vector."""
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast(inputs[0].device.type, autocast, enabled=autocast is not None):
        output = call(model, *inputs)
    output.backward(torch.randn(output.shape, device=output.device).to(output.dtype))
    return output.detach(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_follows(actual, expected, share):
    """Each gradient is within `share` of its own size, or of the typical one's if it is all but zero."""
    if actual[0].is_cuda:
        assert_exact(actual[0], expected[0])
    assert (actual[0] - expected[0]).float().norm() <= share * expected[0].float().norm()
    assert actual[1].keys() == expected[1].keys()
    typical = torch.stack([each.float().norm() for each in expected[1].values()]).median()
    for name, grad in expected[1].items():
        assert (actual[1][name] - grad).float().norm() <= share * max(grad.float().norm(), typical / 10), name


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("build", [qwen3, dit, flux_lora, wan, sana, t5])
def test_every_block_trains_on_generated_kernels(device, build, autocast):
    model, inputs, lists = placed(build, device, torch.float32)
    expected, report = step(model.train(), inputs, autocast), epifuse.fuse(model)
    with runs("generated", "generated_backward"):
        assert_follows(step(model, inputs, autocast), expected, 0.06 if autocast else 1e-3)
    assert_every_block_is_generated(report, model, lists)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(device, reentrant):
    model, inputs, lists = placed(qwen3, device, torch.float32)
    expected, report = step(model.train(), inputs), epifuse.fuse(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with runs("generated", "generated_backward"):
        assert_follows(step(model, inputs), expected, 1e-3)
    assert_every_block_is_generated(report, model, lists)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_under_transformers_trainer(device, checkpoints, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(**sizes, head_dim=32, num_hidden_layers=2, vocab_size=LEAST_CLASSES)
    original = transformers.Qwen3ForCausalLM(config)
    model = copy.deepcopy(original)
    rows = [{"input_ids": each, "labels": each.where(each > 1, -100)} for each in torch.randint(8, (16, 12))]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 3e-3, "bf16": True}
    options |= {"num_train_epochs": 1, "logging_steps": 1, "use_cpu": device == "cpu", "disable_tqdm": True}

    def history(each):
        arguments = transformers.TrainingArguments(tmp_path, gradient_checkpointing=checkpoints, **options)
        trainer = transformers.Trainer(each, arguments, train_dataset=rows)
        trainer.train()
        trainer.save_model()
        return torch.tensor([[step["loss"], step["grad_norm"]] for step in trainer.state.log_history[:4]])

    expected, report = history(original), epifuse.fuse(model)
    with runs("generated", "generated_backward"):
        torch.testing.assert_close(history(model), expected, rtol=0.02, atol=0)
    assert expected[-1, 0] < 0.95 * expected[0, 0]
    assert_every_block_is_generated(report, model, "model.layers")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_an_adapter_that_comes_later_and_changes(device):
    model, inputs, lists = placed(flux, device, torch.float32)
    original, report = copy.deepcopy(model), epifuse.fuse(model)
    step(model, inputs)

    def layers(each):
        return [layer for layer in each.modules() if hasattr(layer, "scale_layer")]

    for change in (
        add_lora,
        lambda each: [layer.scale_layer(3) for layer in layers(each)],
        lambda each: [layer.set_adapter("other") for layer in layers(add_lora(each, "other"))],
    ):
        for each in (model, original):
            torch.manual_seed(2)
            change(each)
        assert_follows(step(model, inputs), step(original, inputs), 1e-3)
        assert_every_block_is_generated(report, model, lists)


def test_an_overflow_makes_the_scaler_skip_the_step(device):
    model, inputs, _ = placed(dit, device, torch.float32)
    optimiser, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler(device, 2.0**40, backoff_factor=2.0**-36),
    )
    epifuse.fuse(model)
    for overflows in True, False:
        before = model.pos_embed.proj.weight.clone()
        optimiser.zero_grad()
        for _ in range(2):  # which accumulates
            with torch.autocast(device, torch.float16), runs("generated"):
                loss = first(model(*inputs)).float().square().mean()
            with runs("generated_backward"):
                scaler.scale(loss).backward()
        scaler.step(optimiser), scaler.update()
        assert torch.equal(before, model.pos_embed.proj.weight) == overflows


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_weight_is_cast_once_in_a_region(device, checkpointed):
    model, x = GatedMLP(64, 512).to(device), torch.randn(2, 64, device=device, requires_grad=True)

    def repeated():
        saved, y = {}, x
        with (
            torch.autocast(device, torch.bfloat16),
            torch.autograd.graph.saved_tensors_hooks(
                lambda each: saved.setdefault(each.data_ptr(), each), lambda each: each
            ),
        ):
            for _ in range(8):
                y = checkpoint(model, y, use_reentrant=False) if checkpointed else model(y)
        return torch.autograd.grad(y.sum(), x)[0].bfloat16(), sum(
            each.nbytes for each in saved.values() if each.dtype != x.dtype
        )

    expected, eagers = repeated()
    epifuse.fuse(model)
    actual, ours = repeated()
    assert_near(actual, expected, 6)
    assert ours <= 1.02 * eagers
    model.down.weight.data.zero_()  # which no version shows
    assert not repeated()[0].any()


def losses(build, fused, rounding=1):
    """With a `rounding` that is no power of two, the output's gradient is rounded once more."""
    torch.manual_seed(0)
    model, inputs, _ = placed(build, "cuda", torch.float32)
    if fused:
        epifuse.fuse(model)
    optimiser, found = (
        torch.optim.AdamW([each for each in model.train().parameters() if each.requires_grad], 1e-3, fused=True),
        [],
    )
    for turn in range(300):
        torch.manual_seed(turn % 8)
        batch = [
            torch.randn_like(inputs[0]) if inputs[0].is_floating_point() else torch.randint_like(inputs[0], 50),
            *inputs[1:],
        ]
        with torch.autocast("cuda", torch.bfloat16):
            output = first(model(*batch))
        output.register_hook(lambda grad: grad * rounding / rounding)
        target = batch[0] if batch[0].is_floating_point() else torch.nn.functional.one_hot(batch[0], 50)
        loss = (output.float() - target).square().mean()
        loss.backward(), optimiser.step(), optimiser.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


@pytest.mark.gpu
@pytest.mark.parametrize("build", [dit, qwen3, flux_lora])
def test_the_loss_follows_eagers_as_eager_follows_itself(build):
    eager = losses(build, False)
    with runs("generated_backward"):
        ours = losses(build, True)
    assert eager[-8:].mean() < 0.8 * eager[:8].mean()
    assert (ours / eager - 1).abs().mean() <= 3 * (losses(build, False, rounding=3) / eager - 1).abs().mean()


def finetuned(pretrained, autocast, fused=False):
    """It learns to say, at each place, whether the token before was odd."""
    model, found = copy.deepcopy(pretrained).cuda().train(), []
    if fused:
        epifuse.fuse(model)
    optimiser = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
    for turn in range(200):
        torch.manual_seed(turn)
        tokens = torch.randint(2000, 2064, (16, 32), device="cuda")
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            guesses = first(model(tokens))[:, 1:, :2]
            loss = torch.nn.functional.cross_entropy(guesses.mT, tokens[:, :-1] % 2)
        loss.backward(), optimiser.step(), optimiser.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


@pytest.mark.gpu
def test_finetuning_with_dropout_stays_as_close_to_float32_as_eager_does():
    model = downloaded(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2").float()
    truth, eager = finetuned(model, False), finetuned(model, True)
    with runs("generated_backward", "dropout_mask"):
        ours = finetuned(model, True, fused=True)
    gaps = [(each - truth).abs().mean().item() for each in (ours, eager)]
    print(gaps, [each[-8:].mean().item() for each in (truth, eager, ours)])
    assert truth[-8:].mean() < 0.8 * truth[:8].mean()
    assert gaps[0] <= 1.5 * gaps[1]
