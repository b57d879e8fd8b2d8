"""The `torch.compile` backend "epifuse", and its pass alone."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import fx

from epifuse import _native
from epifuse._ops import routing
from epifuse._patterns import rewrite
from epifuse._patterns.autocast import call_of_doubtful_dtype
from epifuse._patterns.matching import Backend, Finding
from epifuse._patterns.spelling import function_of
from epifuse._pipeline import optimise
from epifuse._torch import CustomGraphPass, InductorBackend, spelt_out_settings

__all__ = ["Log", "Pass", "backend", "record"]

_logger = logging.getLogger("epifuse")


@dataclasses.dataclass
class Log:
    """`rewrites` counts them by the function that they became; `near_misses` gives the reason for each."""

    rewrites: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    near_misses: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        counts = [f"{count} x {kind}" for kind, count in sorted(self.rewrites.items())]
        return "\n".join([f"rewrote {', '.join(counts) or 'nothing'}", *self.near_misses])


_open_logs: list[Log] = []


@contextlib.contextmanager
def record() -> Iterator[Log]:
    """Yields a log of what the pass does to the graphs that are compiled inside the block."""
    log = Log()
    _open_logs.append(log)
    try:
        yield log
    finally:
        _open_logs[:] = [each for each in _open_logs if each is not log]


def _note(rewrites: Iterable[Finding], misses: Iterable[Finding]) -> None:
    found = Log(
        collections.Counter(each.kind for each in rewrites),
        list(dict.fromkeys(f"no {each.kind} at {each.node}: {each.reason}" for each in misses)),
    )
    _logger.info("%s", found)
    for log in _open_logs:
        log.rewrites.update(found.rewrites)
        log.near_misses += found.near_misses


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in (*sorted(Path(__file__).parent.rglob("*.py")), *[_native.PATH] * bool(_native.library)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class Pass(CustomGraphPass):
    """For `torch._inductor.config.pre_grad_custom_pass`. With `exact`, only rewrites that keep eager's bits."""

    def __init__(self, *, exact: bool = False) -> None:
        self.exact = exact

    def __call__(self, graph: fx.Graph) -> None:
        found = rewrite(graph, self.exact, Backend.INDUCTOR)
        graph.lint()
        _note(found.rewrites, found.misses)

    def uuid(self) -> str:
        """Keys Inductor's caches on all that decides what a rewritten graph becomes."""
        return f"epifuse {_source_digest()} {self.exact} {routing.forced.code} {_native.ask('architectures')}"


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Rewrites the graph, then hands it to Inductor. With `options={"inductor": False}` it runs as under `fuse`."""
    options = dict(options or {})
    with_inductor = options.pop("inductor", True)
    if not with_inductor and options:
        raise ValueError(f"options has {', '.join(options)}, which need Inductor, but 'inductor' is False")
    if not with_inductor:
        plain, settings = function_of(module.graph, module), spelt_out_settings()
        if call_of_doubtful_dtype(module.graph):
            return plain
        optimised = optimise(module, exact=True)
        _note(optimised.rewrites, optimised.misses)
        return lambda *inputs: (optimised.function if spelt_out_settings() == settings else plain)(*inputs)
    Pass()(module.graph)
    module.recompile()
    return InductorBackend(mode, options, None)(module, example_inputs)
