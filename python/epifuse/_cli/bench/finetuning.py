"""Training steps of language and image models, at the sizes that people fine-tune with."""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from epifuse._cli.bench.case import fused, randn
from epifuse._cli.bench.serving import GRAPHED, QWEN3_SMALL
from epifuse._cli.bench.workloads import Make, Workload, build, from_transformers, tokens, training_step

_LENGTHS = (213, 388, 290, 341, 256, 317)  # more than a block remembers, so that none is replayed


def _padded(batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Tokens and their mask."""
    ends = length - torch.arange(batch, device="cuda")[:, None] * length // (2 * batch)
    return tokens(batch, length), (torch.arange(length, device="cuda") < ends).long()


def _bert(dropout: float) -> Workload:
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    model = from_transformers("BertForSequenceClassification", dtype=torch.float32, **rates)
    inputs, labels = _padded(16, 128), torch.arange(16, device="cuda") % 2
    step = training_step(model, lambda variant: variant(*inputs, labels=labels).loss, torch.bfloat16)
    return Workload(model, step, GRAPHED, {"replay=False": lambda: functools.partial(step, fused(model, replay=False))})


def _qwen3() -> Workload:
    model = from_transformers("Qwen3ForCausalLM", dtype=torch.float32, tie_word_embeddings=True, **QWEN3_SMALL).train()
    batches, parameters = [_padded(4, length) for length in _LENGTHS], list(model.parameters())
    optimiser = torch.optim.AdamW(parameters, lr=0, fused=True)  # so that every candidate has the same weights

    @torch.enable_grad()
    def epoch(variant: Any) -> tuple[Tensor, ...]:
        losses = []
        for given, mask in batches:
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                losses.append(variant(given, mask, labels=given.where(mask > 0, -100), use_cache=False).loss)
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1)
            optimiser.step()
        return torch.stack(losses).detach(), parameters[1].grad  # type: ignore[return-value]

    return Workload(model, epoch, peers={}, is_job=True)


def _with_labels() -> Workload:
    model = from_transformers("Qwen3ForCausalLM", tie_word_embeddings=True, **QWEN3_SMALL | {"num_hidden_layers": 6})
    given = tokens(4, 1024)
    step = training_step(model, lambda variant: variant(given, labels=given, use_cache=False).loss, None)
    return Workload(model, step, {"compile": torch.compile, **GRAPHED})


def _classifier(name: str, autocast: torch.dtype, layout: torch.memory_format = torch.contiguous_format) -> Workload:
    import timm

    model = build(timm.create_model, name, dtype=torch.float32).to(memory_format=layout)  # type: ignore[call-overload]
    images = randn(128, 3, 224, 224, dtype=torch.float32).contiguous(memory_format=layout)
    return Workload(model, training_step(model, lambda variant: variant(images), autocast), GRAPHED)


def _with_liger(model: Any) -> Any:
    liger = importlib.import_module("liger_kernel.transformers.swiglu").LigerSwiGLUMLP
    return functools.partial(liger.forward, model)


def _llama_mlp() -> Workload:
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    sizes: Any = {"hidden_size": 4096, "intermediate_size": 14336}
    model, x = build(LlamaMLP, LlamaConfig(**sizes)), randn(4, 2048, 4096).requires_grad_()
    workload = Workload(model, training_step(model, lambda variant: variant(x), None, x))
    if importlib.util.find_spec("liger_kernel"):
        workload.peers["Liger-Kernel"] = _with_liger
    return workload


FINETUNING: dict[str, Make] = {
    "BERT base": lambda _: _bert(0.1),
    "BERT base, no dropout": lambda _: _bert(0.0),
    "Qwen3 0.6B, 6 steps": lambda _: _qwen3(),
    "Qwen3 0.6B with labels": lambda _: _with_labels(),
    "Llama MLP": lambda _: _llama_mlp(),
    "ResNet-50": lambda _: _classifier("resnet50", torch.bfloat16, torch.channels_last),
    "ResNet-50, planar in float16": lambda _: _classifier("resnet50", torch.float16),
    "MobileNetV2": lambda _: _classifier("mobilenetv2_100", torch.bfloat16),
}
