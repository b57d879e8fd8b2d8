"""Loads the native library, and answers questions about it."""

import collections
import contextlib
import ctypes
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

PATH = Path(__file__).with_name("libepifuse_torch.dll" if sys.platform == "win32" else "libepifuse_torch.so")


_TEXTS = (
    *("architectures", "device_problem", "hopper_obstacle", "kernel_name", "last_obstacle", "use_nvrtc"),
    *("program_add", "program_compile", "program_derive", "program_describe"),
)


def _load() -> tuple[Any, str | None]:
    try:
        loaded = ctypes.CDLL(str(PATH))
    except OSError as error:
        return None, f"its native library did not load ({error})"
    for name in _TEXTS:
        getattr(loaded, f"epifuse_{name}").restype = ctypes.c_char_p
    loaded.epifuse_launches.restype = loaded.epifuse_compilations.restype = ctypes.c_int64
    loaded.epifuse_program_new.restype = ctypes.c_void_p
    return loaded, None


library, load_problem = _load()


def ask(question: str, *arguments: object) -> str | None:
    """The text that one of the functions in src/torch/facts.cpp or programs.cpp returns."""
    answer = getattr(library, f"epifuse_{question}")(*arguments) if library else None
    return None if answer is None else answer.decode(errors="replace")


def activation_number(name: str) -> int:
    return library.epifuse_activation(name.encode()) if library else 0


def tiling_count() -> int:
    return library.epifuse_tilings() if library else 0


def device_problem(index: int) -> str | None:
    """Why our kernels cannot run on this GPU, or on the CPU for -1."""
    if load_problem or index < 0:
        return load_problem
    with torch.cuda.device(index):
        return ask("device_problem", index)


def hopper_obstacle(index: int) -> str | None:
    """Why no call on this GPU can take the hopper route."""
    major, minor = torch.cuda.get_device_capability(index)
    return load_problem or ask("hopper_obstacle", 10 * major + minor)


KERNELS = [str(name) for name in itertools.takewhile(bool, (ask("kernel_name", each) for each in itertools.count()))]


def _launch_counts() -> collections.Counter[str]:
    return collections.Counter({name: library.epifuse_launches(kernel) for kernel, name in enumerate(KERNELS)})


def compilations() -> int:
    """How often NVRTC has run in this process."""
    return library.epifuse_compilations()


@contextlib.contextmanager
def launches() -> Iterator[collections.Counter[str]]:
    """Yields a counter that, after the block, holds how often each of our kernels ran in it."""
    before, ran = _launch_counts(), collections.Counter[str]()
    try:
        yield ran
    finally:
        ran.update(_launch_counts() - before)
