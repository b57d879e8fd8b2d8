"""Tells the operators under what conditions cuBLAS runs. Where those are not the verified ones, they ask for trials."""

import ctypes
import functools
import os
import re
import sys
from typing import Any

import torch

from epifuse import _native
from epifuse._ops import overrides
from epifuse._ops.cache import builds, open_cache
from epifuse._torch import BLAS_SETTINGS, CUBLAS

_VARIABLES = re.compile("CUBLAS.*|TORCH_CUBLAS.*|DISABLE_ADDMM_CUDA_LT")
_VERIFIED_CUBLAS = 130100


class _Told:
    settings: list[Any] | None = None


@functools.cache
def cublas_version() -> int | None:
    major = str(torch.version.cuda).partition(".")[0]
    try:
        name = f"cublasLt64_{major}.dll" if sys.platform == "win32" else f"libcublasLt.so.{major}"
        return ctypes.CDLL(name).cublasLtGetVersion()
    except OSError:  # it is linked into PyTorch, and so its release is part of that build
        return None


def is_verified_pytorch() -> bool:
    """`epifuse verify` has passed with this one, on Hopper."""
    return sys.platform == "linux" and torch.__version__.startswith("2.11.") and torch.version.cuda == "13.0"


def _is_default(name: str, value: Any) -> bool:
    return value in (True, (True, True)) if "allow" in name else value in (False, None, CUBLAS)


def _overrides_products() -> bool:
    return any(re.match(r"aten/(linear|matmul|mm|addmm|bmm)\b", each) for each in overrides.overridden())


def tell_conditions() -> None:
    """Before any operator that multiplies on a GPU. Settings may change between calls."""
    settings = [*[setting() for setting in BLAS_SETTINGS.values()], overrides.overridden()]
    if settings != _Told.settings:
        variables = {name: value for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)}
        are_usual = not variables and all(map(_is_default, BLAS_SETTINGS, settings)) and not _overrides_products()
        name = f"{builds()}, cuBLAS {cublas_version()}, {settings} {variables}"
        open_cache()
        _native.library.epifuse_set_conditions(
            ascii(name).encode(), are_usual and is_verified_pytorch() and cublas_version() == _VERIFIED_CUBLAS
        )
        _Told.settings = settings


def forget_conditions() -> None:
    """And with them every verdict and choice that this process has."""
    _Told.settings = None
