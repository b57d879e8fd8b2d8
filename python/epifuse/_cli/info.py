"""`epifuse info`."""

import importlib.metadata
import platform
import sysconfig

import torch

from epifuse import _native
from epifuse._ops.blas import cublas_version


def _route(index: int) -> str:
    problem = _native.device_problem(index)
    if problem:
        return f"reference, because {problem}"
    if index < 0:
        return "portable"
    loops = _native.loops_on(index)
    if not loops:
        return f"portable, because {_native.gemm_obstacle('ampere', index)}"
    return f"{loops[0]} where it is exact and faster, else portable"


def facts() -> dict[str, str]:
    """They name no folder or person, so that a benchmark's file can be sent on."""
    versions = [found.version for found in importlib.metadata.distributions(name="epifuse")]
    known = {
        "epifuse": versions[0] if versions else "not installed: running from a source tree",
        "Python": f"{platform.python_version()}, {sysconfig.get_platform()}",
        "PyTorch": f"{torch.__version__}, CUDA {torch.version.cuda}",
        "built for": _native.ask("architectures") or "no GPU: there are no CUDA kernels",
        "cpu": f"route {_route(-1)}",
    }
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.multi_processor_count} processors, {gpu.total_memory / 2**30:.0f} GiB"
        known[f"cuda:{index}"] = f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {size}; route {_route(index)}"
    if torch.cuda.device_count():
        return known | {"cuBLAS": str(cublas_version())}
    return known | {"cuda": "PyTorch finds no GPU"}


def info() -> int:
    for name, fact in {**facts(), "library": _native.load_problem or _native.PATH}.items():
        print(f"{name:<11}{fact}")
    return 0
