"""Speeds up PyTorch models, and keeps eager's bits."""

import sys as _sys

from epifuse._fuse import fuse, unfuse
from epifuse._fuse.report import Report
from epifuse._ops.elementwise import activate, glu
from epifuse._ops.embedding import timestep_embedding
from epifuse._ops.linear import Layer, linear, linear_glu, mlp
from epifuse._ops.multi_linear import multi_linear
from epifuse._ops.norm_conv1d import norm_conv1d
from epifuse._ops.routing import route

__all__ = [
    "Layer",
    "Report",
    "activate",
    "fuse",
    "glu",
    "linear",
    "linear_glu",
    "mlp",
    "multi_linear",
    "norm_conv1d",
    "route",
    "timestep_embedding",
    "unfuse",
]

# Pickles from 0.1.0 that hold a public function, or a Layer, look for it in these modules.
for _name in ("elementwise", "embedding", "linear", "multi_linear", "norm_conv1d", "routing"):
    _sys.modules[f"epifuse._{_name}"] = _sys.modules[f"epifuse._ops.{_name}"]
