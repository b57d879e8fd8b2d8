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
    *("architectures", "device_problem", "gemm_obstacle", "kernel_name", "last_obstacle", "read_cached"),
    *("take_failure", "use_nvrtc", "run_pass", "begin_capture", "capture_stream", "end_capture"),
    *("program_add", "program_compile", "program_derive", "program_describe", "program_split"),
)


def _load() -> tuple[Any, str | None]:
    try:
        loaded = ctypes.CDLL(str(PATH))
    except OSError as error:
        return None, f"its native library did not load ({error})"
    for name in _TEXTS:
        getattr(loaded, f"epifuse_{name}").restype = ctypes.c_char_p
    for name in ("launches", "compilations", "plannings", "replays"):
        getattr(loaded, f"epifuse_{name}").restype = ctypes.c_int64
    for name in ("program_new", "failures_left", "is_only_thread"):
        getattr(loaded, f"epifuse_{name}").restype = ctypes.c_void_p
    loaded.epifuse_is_known_exact.restype = loaded.epifuse_has_draft.restype = ctypes.c_bool
    return loaded, None


library, load_problem = _load()
# It keeps the interpreter's lock, so that no other thread frees what it reads.
words_match = library and ctypes.PYFUNCTYPE(ctypes.c_bool)(("epifuse_words_match", library))


def ask(question: str, *arguments: object) -> str | None:
    """The text that one of the functions in src/torch/facts.cpp or programs.cpp returns."""
    answer = getattr(library, f"epifuse_{question}")(*arguments) if library else None
    return None if answer is None else answer.decode(errors="replace")


def activation_number(name: str) -> int:
    return library.epifuse_activation(name.encode()) if library else 0


def tilings(loop: str, capability: int = 90) -> list[int]:
    """Those of the "hopper" or "ampere" loop that such a GPU can run."""
    mask = library.epifuse_tilings(loop == "ampere", capability) if library else 0
    return [index for index in range(mask.bit_length()) if mask >> index & 1]


def device_problem(index: int) -> str | None:
    """Why our kernels cannot run on this GPU, or on the CPU for -1."""
    if load_problem or index < 0:
        return load_problem
    with torch.cuda.device(index):
        return ask("device_problem", index)


def capability_of(index: int) -> int:
    major, minor = torch.cuda.get_device_capability(index)
    return 10 * major + minor


def gemm_obstacle(loop: str, index: int) -> str | None:
    """Why no call on this GPU can take the route of that name."""
    return load_problem or ask("gemm_obstacle", loop == "ampere", capability_of(index))


def loops_on(index: int) -> list[str]:
    """The routes of our GEMM that this GPU can take, the better first."""
    return [loop for loop in ("hopper", "ampere") if gemm_obstacle(loop, index) is None]


KERNELS = [str(name) for name in itertools.takewhile(bool, (ask("kernel_name", each) for each in itertools.count()))]


def _launch_counts() -> collections.Counter[str]:
    return collections.Counter({name: library.epifuse_launches(kernel) for kernel, name in enumerate(KERNELS)})


def compilations() -> int:
    """How often NVRTC has run in this process."""
    return library.epifuse_compilations()


def plannings() -> int:
    """How often a stage has been planned in this process."""
    return library.epifuse_plannings()


def replays() -> int:
    """How often a recording has been played in this process."""
    return library.epifuse_replays() if library else 0


@contextlib.contextmanager
def launches() -> Iterator[collections.Counter[str]]:
    """Yields a counter that, after the block, holds how often each of our kernels ran in it."""
    before, ran = _launch_counts(), collections.Counter[str]()
    try:
        yield ran
    finally:
        ran.update(_launch_counts() - before)
