"""Nodes for ComfyUI. The branches of a workflow share one model, so it is fused only while this branch runs it."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from epifuse._capture.comfy import is_layer
from epifuse._fuse.meanwhile import fused_meanwhile
from epifuse._torch import parameters_in

__all__ = ["EpifuseModel", "EpifuseVAE"]

_WRAPPER = "sampler_sample", "epifuse"  # it runs after the weights have been loaded and patched
_VAE_CALLS = ("decode", "decode_tiled", "encode", "encode_tiled")


def _stop_if_cancelled(*_: Any) -> None:
    from comfy import model_management

    if not torch.compiler.is_compiling():  # as under ComfyUI's own node for that
        model_management.throw_exception_if_processing_interrupted()


def _weights_that_only_claim_gradients(modules: list[nn.Module]) -> list[nn.Parameter]:
    """Merging a LoRA takes that claim from the weights that it touches, and a graph would be captured for each mixture.

    A layer's weight that was made in inference mode is used alike with it and without.
    """
    layers = filter(is_layer, modules) if torch.is_inference_mode_enabled() else ()
    weights = (each for layer in layers for each in parameters_in(layer).values())
    return [each for each in weights if type(each) is nn.Parameter and each.requires_grad and each.is_inference()]


def _claim_gradients(weights: list[nn.Parameter], claims: bool) -> None:
    for weight in weights:
        weight.requires_grad = claims


@contextlib.contextmanager
def _fused(model: nn.Module) -> Iterator[None]:
    with fused_meanwhile(model) as fused, contextlib.ExitStack() as afterwards:
        if fused:
            for block in fused.blocks:
                afterwards.callback(block.register_forward_pre_hook(_stop_if_cancelled).remove)
            weights = _weights_that_only_claim_gradients(fused.modules)
            afterwards.callback(_claim_gradients, weights, True)
            _claim_gradients(weights, False)
        before = fused and fused.report.capturing.tracing_seconds
        yield
    if fused:
        level = logging.DEBUG if fused.report.capturing.tracing_seconds == before else logging.INFO
        logging.getLogger("epifuse").log(level, "epifuse, %s: %s", type(model).__name__, fused.report)


def _sample(executor: Any, guider: Any, *args: Any, **kwargs: Any) -> Any:
    with _fused(guider.inner_model.diffusion_model):
        return executor(guider, *args, **kwargs)


def _fusing(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def fused_call(vae: Any, *args: Any, **kwargs: Any) -> Any:
        vae.throw_exception_if_invalid()
        with _fused(vae.first_stage_model):
            return call(vae, *args, **kwargs)

    return fused_call


@functools.cache
def _fusing_class(kind: type) -> type:
    return type(kind.__name__, (kind,), {name: _fusing(getattr(kind, name)) for name in _VAE_CALLS})


class EpifuseModel:
    DESCRIPTION = "Speeds up sampling with this model. The image stays the same, bit for bit."
    CATEGORY, FUNCTION, RETURN_TYPES = "epifuse", "fuse", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def fuse(self, model: Any) -> tuple[Any]:
        clone = model.clone()
        clone.remove_wrappers_with_key(*_WRAPPER)
        clone.add_wrapper_with_key(*_WRAPPER, _sample)
        return (clone,)


class EpifuseVAE:
    DESCRIPTION = "Speeds up encoding and decoding with this VAE. The result stays the same, bit for bit."
    CATEGORY, FUNCTION, RETURN_TYPES = "epifuse", "fuse", ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}}

    def fuse(self, vae: Any) -> tuple[Any]:
        clone = copy.copy(vae)
        clone.__class__ = _fusing_class(vae.__class__)
        return (clone,)


NODE_CLASS_MAPPINGS = {"EpifuseModel": EpifuseModel, "EpifuseVAE": EpifuseVAE}
NODE_DISPLAY_NAME_MAPPINGS = {"EpifuseModel": "Epifuse Model", "EpifuseVAE": "Epifuse VAE"}
