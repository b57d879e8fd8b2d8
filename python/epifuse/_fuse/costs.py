"""What a module has spent on getting its graphs."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator

from epifuse._fuse import progress

_MOST_CAUSES = 8


@dataclasses.dataclass
class Costs:
    graphs: int = 0
    tracing_seconds: float = 0  # failed traces included
    first_run_seconds: float = 0  # in which kernels are compiled and proved
    causes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # of further graphs

    @contextlib.contextmanager
    def tracing(self, module: object) -> Iterator[None]:
        with self._spending("tracing_seconds", f"capturing {type(module).__name__}"):
            yield

    @contextlib.contextmanager
    def first_run(self, module: object) -> Iterator[None]:
        with self._spending("first_run_seconds", f"compiling and proving the kernels of {type(module).__name__}"):
            yield

    @contextlib.contextmanager
    def _spending(self, account: str, task: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            with progress.shown(task):
                yield
        finally:
            vars(self)[account] += time.perf_counter() - start

    def note_graph(self, cause: str | None) -> None:
        self.graphs += 1
        if cause:
            self.causes[cause if cause in self.causes or len(self.causes) < _MOST_CAUSES else "other changes"] += 1
