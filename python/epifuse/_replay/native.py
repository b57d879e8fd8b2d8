"""src/torch/replay.cpp, as Python calls it."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from epifuse import _native
from epifuse._program.native import raise_problem
from epifuse._torch import handle_of

_library = torch.library.Library("epifuse_replay", "DEF")
_library.define("replay(int section, Tensor[] inputs, int loose, int copied, int[] numbers) -> Tensor[]")
_library.define("describe_draft(Tensor[] inputs, int copied, Tensor[] results) -> ()")
_library.define("play_draft(Tensor[] inputs) -> Tensor[]")
REPLAY, DESCRIBE_DRAFT, PLAY_DRAFT = (
    handle_of(getattr(torch.ops.epifuse_replay, name).default) for name in ("replay", "describe_draft", "play_draft")
)


def capture_stream(device: torch.device, for_pytorch: bool = False) -> torch.cuda.Stream:
    stream = ctypes.c_void_p()
    raise_problem(_native.ask("capture_stream", for_pytorch, ctypes.byref(stream)))
    return torch.cuda.ExternalStream(stream.value, device)


@contextlib.contextmanager
def capturing(stream: torch.cuda.Stream) -> Iterator[None]:
    """Unlike PyTorch's own capture, it leaves the generators alone, from which other threads may be drawing."""
    handle = ctypes.c_void_p(stream.cuda_stream)
    try:
        raise_problem(_native.ask("begin_capture", handle))
        yield
    finally:
        problem = _native.ask("end_capture", handle)
    raise_problem(problem)
