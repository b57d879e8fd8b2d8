"""Finds the NVRTC that came with PyTorch. It brings the math library that PyTorch's own kernels were built with."""

import ctypes
import functools
import itertools
import sys
from pathlib import Path

import torch

from epifuse import _native
from epifuse._ops.cache import open_cache
from epifuse._ops.routing import warn


def library() -> Path:
    """In PyTorch's own folder or NVIDIA's packages beside it; or else a bare name, for the system to look up."""
    major, home = str(torch.version.cuda or "1[0-9]").partition(".")[0], Path(torch.__file__).parent
    name, parts = (f"nvrtc64_{major}0_0.dll", "bin/**") if sys.platform == "win32" else (f"libnvrtc.so.{major}", "lib")
    packages = [Path(folder, "nvidia") for folder in [str(home.parent), *sys.path]]
    found = itertools.chain((home / "lib").glob(name), *(each.glob(f"cu*/{parts}/{name}") for each in packages))
    return next(found, Path(name))


def load() -> str | None:
    """Returns why it does not load, if it does not."""
    if _native.load_problem:
        return _native.load_problem
    open_cache()
    path = library()
    for builtins in path.parent.glob("nvrtc-builtins64_*.dll") if path.is_absolute() else ():
        ctypes.CDLL(str(builtins))  # NVRTC asks for it by name, and Windows would not look beside NVRTC
    return _native.ask("use_nvrtc", str(path).encode(errors="surrogateescape"))


@functools.cache
def is_loaded() -> bool:
    problem = load()
    if problem:
        warn(f"epifuse cannot generate kernels, because {problem}. Only its prebuilt ones will run.")
    return problem is None
