"""Fused kernels for PyTorch that keep eager's bits."""

from epifuse._elementwise import activate, glu
from epifuse._embedding import timestep_embedding
from epifuse._fuse import fuse, unfuse
from epifuse._fuse.report import Report
from epifuse._linear import Layer, linear, linear_glu, mlp
from epifuse._multi_linear import multi_linear
from epifuse._norm_conv1d import norm_conv1d
from epifuse._routing import route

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
