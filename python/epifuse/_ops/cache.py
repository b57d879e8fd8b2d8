"""The folder in which compiled kernels, verdicts and timings are kept between runs."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

import torch

from epifuse import _native
from epifuse._ops.overrides import overridden


def open_cache() -> None:
    folder = os.environ.get("EPIFUSE_CACHE") or Path(torch.hub.get_dir()).with_name("epifuse")
    _native.library.epifuse_use_cache(str(folder).encode(errors="surrogateescape"))


@functools.cache
def builds() -> str:
    """Tells apart each build of PyTorch and of ours."""
    ours = _native.PATH.stat()
    theirs = f"{torch.__version__} {torch.version.git_version} {torch.version.cuda}"
    return f"PyTorch {theirs}, epifuse {ours.st_size} {ours.st_mtime_ns}"


def kept_verdict(question: str, device: torch.device, find: Callable[[], bool | None]) -> bool | None:
    """`find()`, once for each GPU, build and set of overridden operators. It gives None if it cannot tell just now."""
    open_cache()
    key = f"{question} on {torch.cuda.get_device_name(device)}, {builds()}, {overridden()}".encode()
    if known := _native.ask("read_cached", key):
        return known == "True"
    verdict = find()
    if verdict is not None:
        _native.library.epifuse_write_cached(key, str(verdict).encode())
    return verdict
