"""Models from other projects' checkouts, which are not packages. A stand-in takes the place of what they do not use."""

import importlib
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from epifuse._cli.lynxnet2 import CONDITION_CHANNELS, LYNXNet2


def _import(checkout: Path, name: str, **stand_ins: Any) -> Any:
    """The module alone: its packages' own `__init__` files import a whole training stack."""
    if not (checkout / f"{name.replace('.', '/')}.py").is_file():
        raise FileNotFoundError(f"{checkout} has no {name}")
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), types.ModuleType(".".join(parts[:depth])))
        package.__path__ = [str(checkout.joinpath(*parts[:depth]))]
    sys.modules.update(stand_ins)
    return importlib.import_module(name)


def lynxnet2(checkout: Path | None, channels: int, bins: int, glu_type: str = "atanglu", layers: int = 6) -> nn.Module:
    """DiffSinger's own, as its shipped settings build it, or with no checkout our rewrite."""
    if checkout is None:
        return LYNXNet2(channels, bins, layers, glu_type)
    settings = mock.Mock(hparams={"hidden_size": CONDITION_CHANNELS})
    source = _import(checkout, "modules.backbones.lynxnet2", **{"utils": mock.Mock(), "utils.hparams": settings})
    model = source.LYNXNet2(
        bins, 1, num_layers=layers, num_channels=channels, use_conditioner_cache=True, glu_type=glu_type
    )
    torch.nn.init.xavier_uniform_(model.output_projection.weight)  # it starts at zero, which would hide every fault
    return model


def zipvoice_decoder(checkout: Path, width: int = 512, layers: tuple[int, ...] = (2, 2, 4, 4, 4)) -> nn.Module:
    """By default at the released model's size."""
    return _import(checkout, "zipvoice.models.modules.zipformer").TTSZipformer(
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
