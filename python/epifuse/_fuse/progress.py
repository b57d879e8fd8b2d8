"""Shows on a terminal what a long first call is doing."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator

from tqdm import tqdm

_PATIENCE = 3.0  # seconds for which nothing is shown
_PAUSE = 2.0  # between two tasks, after which the second belongs to another call
_TICK = 0.25


class _Burst:
    """Tasks that follow one another. Nothing tells us where a call ends, so each task takes its own line away."""

    start = end = -math.inf
    tasks = 0


def _draw(task: str, start: float, done: threading.Event) -> None:
    if not done.wait(start + _PATIENCE - time.monotonic()):
        with tqdm(bar_format="{desc}", leave=False) as line:
            while not done.is_set():
                line.set_description_str(f"epifuse, {time.monotonic() - start:.0f} s: {task}")
                done.wait(_TICK)


@contextlib.contextmanager
def shown(task: str) -> Iterator[None]:
    if not getattr(sys.stderr, "isatty", bool)():
        yield
        return
    if time.monotonic() - _Burst.end > _PAUSE:
        _Burst.start, _Burst.tasks = time.monotonic(), 0
    _Burst.tasks += 1
    done = threading.Event()
    drawer = threading.Thread(target=_draw, args=(f"{task} (task {_Burst.tasks})", _Burst.start, done), daemon=True)
    drawer.start()
    try:
        yield
    finally:
        done.set()
        drawer.join()
        _Burst.end = time.monotonic()
