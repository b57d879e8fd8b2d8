"""scikit-build-core's backend, plus the build requirements that depend on the machine."""

import importlib.util
import os
import shutil
from pathlib import Path
from typing import Any

from scikit_build_core import build as _scikit
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist, prepare_metadata_for_build_wheel

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

_COMPILER = [f"nvidia-{part}==13.0.*" for part in ("cuda-nvcc", "cuda-runtime", "cuda-cccl", "cuda-crt", "nvvm")]


def _wants_cuda() -> bool:
    return os.environ.get("EPIFUSE_CUDA", "ON").upper() not in ("OFF", "0", "FALSE", "NO")


def _has_toolkit() -> bool:
    return bool(os.environ.get("CUDACXX") or os.environ.get("CUDA_PATH") or shutil.which("nvcc"))


def _needs_compiler() -> bool:
    """A driver says that the kernels are wanted, even where there is no toolkit to build them."""
    return _wants_cuda() and not _has_toolkit() and bool(shutil.which("nvidia-smi"))


def machine_requirements() -> list[str]:
    """PyTorch is needed for its headers only, so the release that a user has need not be this one."""
    cutlass = ["nvidia-cutlass==4.2.0.0"] if _needs_compiler() or (_wants_cuda() and _has_toolkit()) else []
    return ["torch>=2.10", *cutlass, *(_COMPILER if _needs_compiler() else [])]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*_scikit.get_requires_for_build_wheel(config_settings), *machine_requirements()]


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    packages = importlib.util.find_spec("nvidia") if _needs_compiler() else None
    for folder in (packages and packages.submodule_search_locations) or []:
        nvcc = shutil.which("nvcc", path=Path(folder, "cu13", "bin"))
        if nvcc:
            os.environ["CUDACXX"] = nvcc
    return _scikit.build_wheel(wheel_directory, config_settings, metadata_directory)


if __name__ == "__main__":
    print("\n".join(machine_requirements()))
