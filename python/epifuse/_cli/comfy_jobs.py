"""Models with random weights, run through the patcher and sampler of a ComfyUI checkout."""

import dataclasses
import importlib
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from epifuse._cli.checkouts import import_from

FLUX = {
    "image_model": "flux",
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "vec_in_dim": 768,
    "context_in_dim": 4096,
    "hidden_size": 3072,
    "mlp_ratio": 4.0,
    "num_heads": 24,
    "depth": 19,
    "depth_single_blocks": 38,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "qkv_bias": True,
    "guidance_embed": True,
}
WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 1536, "ffn_dim": 8960, "num_heads": 12, "num_layers": 30}


def comfy_from(checkout: Path) -> Any:
    """The package, with the modules that a job needs."""
    flags = import_from(checkout, "comfy.cli_args").args
    flags.cpu, flags.use_pytorch_cross_attention = not torch.cuda.is_available(), True  # as it chooses on a GPU
    for name in ("sample", "supported_models", "lora"):
        import_from(checkout, f"comfy.{name}")
    return importlib.import_module("comfy")


def fill(module: torch.nn.Module) -> None:
    """ComfyUI leaves weights empty."""
    for weight in module.parameters():
        drawn = torch.randn(weight.shape, device=weight.device)
        weight.data.copy_(drawn * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5 + 0.1 * drawn)


@dataclasses.dataclass
class Job:
    comfy: Any
    patcher: Any
    latent: tuple[int, ...]
    prompt: list[Any]
    guidance: float = 1.0
    _loras: dict[tuple[int, str], Any] = dataclasses.field(default_factory=dict)

    def sample(self, patcher: Any, steps: int = 2) -> Tensor:
        """`patcher` is a clone of the job's own."""
        noise, prompt = torch.randn(self.latent, generator=torch.Generator().manual_seed(0)), self.prompt
        settings = steps, self.guidance, "euler", "simple", prompt, [[-prompt[0][0], prompt[0][1]]]
        with torch.inference_mode():
            return self.comfy.sample.sample(patcher, noise, *settings, 0 * noise, disable_pbar=True, seed=0)

    def with_lora(self, patcher: Any, strength: float, rank: int = 16, part: str = "blocks.") -> Any:
        """On the linear layers whose names hold `part`. Like ComfyUI's loader, it keeps the file's tensors."""
        if (rank, part) not in self._loras:
            self._loras[rank, part] = self._random_lora(rank, part)
        clone = patcher.clone()
        clone.add_patches(self.comfy.lora.load_lora(*self._loras[rank, part]), strength)
        return clone

    def _random_lora(self, rank: int, part: str) -> tuple[dict[str, Tensor], dict[str, str]]:
        generator, tensors, keys = torch.Generator().manual_seed(rank), {}, {}
        for name, layer in self.patcher.model.named_modules():
            if part in name and hasattr(layer, "in_features"):
                keys[name] = f"{name}.weight"
                for side, shape in ("up", (layer.out_features, rank)), ("down", (rank, layer.in_features)):
                    tensors[f"{name}.lora_{side}.weight"] = torch.randn(shape, generator=generator) / shape[1]
        return tensors, keys


@torch.inference_mode()  # as every node does
def job(
    comfy: Any,
    kind: str,
    sizes: dict[str, Any],
    latent: tuple[int, ...],
    words: tuple[int, int],
    dtype: torch.dtype,
    weights: torch.dtype | None = None,
    operations: type | None = None,
) -> Job:
    """`kind` is a class of `comfy.supported_models`. The weights are in `dtype`, unless `weights` is given."""
    if kind == "Flux" and "txt_ids_dims" in inspect.signature(comfy.ldm.flux.model.FluxParams).parameters:
        sizes = {**sizes, "txt_ids_dims": []}
    config, management = getattr(comfy.supported_models, kind)(sizes), comfy.model_management
    config.set_inference_dtype(weights or dtype, weights and dtype)
    config.custom_operations = operations
    model = config.get_model({}, device=management.get_torch_device())
    fill(model.diffusion_model)
    devices = management.get_torch_device(), management.unet_offload_device()
    extras = {"pooled_output": torch.randn(1, sizes.get("vec_in_dim", 1)), "guidance": 3.5}
    return Job(
        comfy,
        comfy.model_patcher.ModelPatcher(model.to(devices[1]), *devices),
        latent,
        [[torch.randn(1, *words), extras]],
    )
