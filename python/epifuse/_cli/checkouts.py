"""Models from other projects' checkouts, which are not packages."""

import importlib
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from epifuse._cli.lynxnet2 import CONDITION_CHANNELS, LYNXNet2


def import_from(checkout: Path, name: str) -> Any:
    if not (checkout / f"{name.replace('.', '/')}.py").is_file():
        raise FileNotFoundError(f"{checkout} has no {name}")
    with mock.patch.object(sys, "path", [str(checkout), *sys.path]):
        return importlib.import_module(name)


def _diffsinger(checkout: Path, name: str, **settings: Any) -> Any:
    sys.modules.setdefault("utils.training_utils", mock.Mock())  # which imports a whole training stack
    import_from(checkout, "utils.hparams").hparams.update(settings)
    return import_from(checkout, name)


def acoustic_model(checkout: Path, phonemes: int) -> nn.Module:
    """DiffSinger's encoder, auxiliary decoder and backbone, as its shipped settings build them."""
    import yaml

    base, own = (yaml.safe_load((checkout / "configs" / name).read_bytes()) for name in ("base.yaml", "acoustic.yaml"))
    return _diffsinger(checkout, "modules.toplevel", **base | own | {"infer": False}).DiffSingerAcoustic(
        phonemes, own["audio_num_mel_bins"]
    )


def lynxnet2(checkout: Path | None, channels: int, bins: int, glu_type: str = "atanglu", layers: int = 6) -> nn.Module:
    """DiffSinger's own, as its shipped settings build it, or with no checkout our rewrite."""
    if checkout is None:
        return LYNXNet2(channels, bins, layers, glu_type)
    source = _diffsinger(checkout, "modules.backbones.lynxnet2", hidden_size=CONDITION_CHANNELS)
    model = source.LYNXNet2(
        bins, 1, num_layers=layers, num_channels=channels, use_conditioner_cache=True, glu_type=glu_type
    )
    torch.nn.init.xavier_uniform_(model.output_projection.weight)  # it starts at zero, which would hide every fault
    return model


def zipvoice(checkout: Path) -> nn.Module:
    sys.modules.setdefault("torch.utils.tensorboard", mock.Mock())  # which only its training needs
    return import_from(checkout, "zipvoice.models.zipvoice").ZipVoice()


def zipvoice_decoder(checkout: Path, width: int = 512, layers: tuple[int, ...] = (2, 2, 4, 4, 4)) -> nn.Module:
    """By default at the released model's size."""
    return import_from(checkout, "zipvoice.models.modules.zipformer").TTSZipformer(
        in_dim=300,
        out_dim=100,
        downsampling_factor=(1, 2, 4, 2, 1),
        num_encoder_layers=layers,
        cnn_module_kernel=(31, 15, 7, 15, 31),
        encoder_dim=width,
        feedforward_dim=3 * width,
        num_heads=4,
        query_head_dim=32,
        pos_dim=48,
    )
