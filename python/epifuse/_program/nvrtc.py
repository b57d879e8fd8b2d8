"""Finds the NVRTC that came with PyTorch. It brings the math library that PyTorch's own kernels were built with."""

import functools
import sys
from pathlib import Path

import torch

from epifuse import _native
from epifuse._ops.cache import open_cache
from epifuse._ops.routing import warn


def library() -> Path:
    """In PyTorch's own folder or NVIDIA's packages beside it; or else a bare name, for the system to look up."""
    major, home = str(torch.version.cuda).partition(".")[0], Path(torch.__file__).parent
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    packages = [Path(folder, "nvidia") for folder in [str(home.parent), *sys.path]]
    places = [home / "lib", *(each / part / "lib" for each in packages for part in (f"cu{major}", "cuda_nvrtc"))]
    return next((place / name for place in places if (place / name).is_file()), Path(name))


def load() -> str | None:
    """Returns why it does not load, if it does not."""
    if _native.load_problem:
        return _native.load_problem
    open_cache()
    return _native.ask("use_nvrtc", str(library()).encode(errors="surrogateescape"))


@functools.cache
def is_loaded() -> bool:
    problem = load()
    if problem:
        warn(f"epifuse cannot generate kernels, because {problem}. Only its prebuilt ones will run.")
    return problem is None
