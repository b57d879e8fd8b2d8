"""`epifuse info`."""

import importlib.metadata
import platform

import torch

from epifuse import _native


def _route(index: int) -> str:
    problem = _native.device_problem(index)
    if problem:
        return f"reference, because {problem}"
    if index < 0:
        return "portable"
    obstacle = _native.hopper_obstacle(index)
    return f"portable, because {obstacle}" if obstacle else "hopper where it is exact and faster, else portable"


def info() -> int:
    versions = [found.version for found in importlib.metadata.distributions(name="epifuse")]
    facts = {
        "epifuse": versions[0] if versions else "not installed: running from a source tree",
        "Python": platform.python_version(),
        "PyTorch": f"{torch.__version__}, CUDA {torch.version.cuda}",
        "library": _native.load_problem or _native.PATH,
        "built for": _native.ask("architectures") or "no GPU: there are no CUDA kernels",
        "cpu": f"route {_route(-1)}",
    }
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        facts[f"cuda:{index}"] = f"{gpu.name}, capability {gpu.major}.{gpu.minor}; route {_route(index)}"
    if not torch.cuda.device_count():
        facts["cuda"] = "PyTorch finds no GPU"
    for name, fact in facts.items():
        print(f"{name:<11}{fact}")
    return 0
