"""What `fuse` did."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from epifuse._fuse.attempt import Ran
from epifuse._fuse.blocks import path_to
from epifuse._fuse.example import Example
from epifuse._fuse.link import Link
from epifuse._fuse.outer import Outer
from epifuse._fuse.printing import duration, grouped, listed, table
from epifuse._fuse.refusals import Refusal
from epifuse._fuse.remedies import remedy_for
from epifuse._fuse.site import Site
from epifuse._ops.routing import route_taken
from epifuse._patterns.matching import INEXACT


@dataclasses.dataclass(frozen=True)
class Fused:
    """`route` is empty until the module has been called."""

    name: str
    replacement: str
    exact: bool
    route: str = ""
    replayed: bool = False


@dataclasses.dataclass(frozen=True)
class Skipped:
    """`remedy` says what the user can do about it."""

    name: str
    reason: str
    remedy: str = ""


@dataclasses.dataclass(frozen=True)
class Capturing:
    """What a model's graphs have cost so far. `again` has a module's name and a cause for each further graph."""

    graphs: int = 0
    tracing_seconds: float = 0
    first_run_seconds: float = 0
    again: tuple[tuple[str, str], ...] = ()


@dataclasses.dataclass
class Report:
    """The modules that were fused, and those that were left alone. It prints with one row for equal blocks."""

    fused: list[Fused]
    skipped: list[Skipped]
    capturing: Capturing = dataclasses.field(default=Capturing(), init=False, compare=False)
    example: Example | None = dataclasses.field(default=None, init=False, compare=False)

    def __str__(self) -> str:
        fused, skipped, capturing = self.fused, self.skipped, self.capturing
        called = [each for each in fused if each.route]
        rows = (
            (each.name, (each.replacement, "yes" if each.exact else "no", "yes" * each.replayed, each.route))
            for each in called
        )
        reasons = listed((each.name, (each.reason, each.remedy)) for each in skipped)
        parts = (
            [_counts(fused, skipped), *_on_example(self.example), *_on_capturing(capturing)],
            table(["fused", "into", "exact", "replayed", "route"], ((name, *facts) for name, facts in grouped(rows))),
            [f"Not called yet: {names}" for names, _ in listed((each.name, None) for each in fused if not each.route)],
            [
                f"Left alone: {names}\n  why: {reason}" + f"\n  to do: {remedy}" * bool(remedy)
                for names, (reason, remedy) in reasons
            ],
            [f"Captured again: {names}\n  why: {cause}" for names, cause in listed(dict.fromkeys(capturing.again))],
        )
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    __repr__ = __str__


def _counts(fused: list[Fused], skipped: list[Skipped]) -> str:
    called = {each.name for each in fused if each.route}
    replayed, waiting = sum(each.replayed for each in fused), len(fused) - len(called)
    parts = (
        f"{len(called)} fused" + f" ({replayed} replayed)" * bool(replayed),
        f"{len({each.name for each in skipped} - called)} left alone",
        f"{waiting} not called yet" * bool(waiting),
    )
    return ", ".join(filter(None, parts))


def _on_example(example: Example | None) -> Iterator[str]:
    if example:
        eager, fused = example.eager_seconds, example.fused_seconds
        bits = {True: "the same bits", False: "other bits", None: "bits that could not be compared"}[example.same_bits]
        yield f"The example took {duration(eager)} and now takes {duration(fused)} ({eager / fused:.2f} x), with {bits}"


def _on_capturing(capturing: Capturing) -> Iterator[str]:
    if capturing.tracing_seconds:
        tracing, running = duration(capturing.tracing_seconds), duration(capturing.first_run_seconds)
        graphs = f"{capturing.graphs} graph{'s' * (capturing.graphs != 1)}"
        yield f"Capturing {graphs} took {tracing}, and compiling and proving kernels {running}"


def _all(sites: Mapping[str, Site], prefix: str = "") -> Iterator[tuple[str, Site]]:
    for part, site in sites.items():
        yield (name := path_to(prefix, part)), site
        yield from _all(site.children or {}, name)


def _called(site: Site) -> bool:
    return site.last is not None


def _latest(sites: Mapping[str, Site], prefix: str = "") -> Iterator[tuple[str, Site]]:
    """Those that had a part in the last call, and the outermost that have had none yet."""
    for part, site in sites.items():
        name = path_to(prefix, part)
        yield name, site
        if isinstance(site.last, Refusal) and site.last.tries_children:
            yield from (each for each in _latest(site.children or {}, name) if _called(each[1]))


def _fused(name: str, ran: Ran) -> Fused | None:
    optimised = ran.capture.optimised
    kernels = ran.kernel_names
    if not ran.kernels:
        return None
    counts = collections.Counter(f"{each.kind}({each.detail})" for each in optimised.rewrites)
    parts = [text if count == 1 else f"{count} x {text}" for text, count in counts.items()]
    route = route_taken(kernels)
    has_product = any(each.kind in ("linear", "linear_glu", "mlp") for each in optimised.rewrites)
    if route == "portable" and has_product and ran.gemm_obstacle:
        route += f": {ran.gemm_obstacle.decode()}"
    replacement = ", ".join([*parts, *["generated kernels"] * ("generated" in kernels)])
    return Fused(name, replacement, all(each.exact for each in optimised.rewrites), route, ran.is_replay)


def _linked(name: str, link: Link, ran: Ran) -> Fused:
    return Fused(name, f"{len(link)} blocks, linked", True, route_taken(ran.kernel_names), ran.is_replay)


def _reasons(last: Ran | Refusal) -> Iterator[str]:
    if isinstance(last, Refusal):
        yield last.reason
        return
    if not last.kernels:
        yield "none of our kernels ran: PyTorch's are as fast on its input, or ours do not take it"
    yield from (f"a chain stays with PyTorch: {reason}" for reason in last.left)
    for program in last.capture.optimised.programs:
        yield from (f"a chain's backward stays with PyTorch: {reason}" for reason in program.backward_reasons())


def _skipped(name: str, last: Ran | Refusal) -> Iterator[Skipped]:
    yield from (Skipped(name, reason, remedy_for(reason)) for reason in _reasons(last))
    for each in last.capture.optimised.misses if last.capture else ():
        if each.reason == INEXACT:
            yield Skipped(name, f"as {each.kind}({each.detail}), {each.reason}", "exact=False")


class LiveReport(Report):
    """What `fuse` returns. Whenever it is read, it shows each module's last call."""

    def __init__(self, sites: Mapping[str, Site], outers: Mapping[str, Outer]) -> None:
        self._sites, self._outers = sites, outers

    @property
    def fused(self) -> list[Fused]:  # type: ignore[override]
        found = (
            Fused(name, "a graph, captured at its first call", all(site.options[:2]))
            if site.last is None
            else isinstance(site.last, Ran) and _fused(name, site.last)
            for name, site in _latest(self._sites)
        )
        links = ((name, *outer.last) for name, outer in self._outers.items() if outer.last)
        return [each for each in found if each] + [_linked(*each) for each in links]

    @property
    def skipped(self) -> list[Skipped]:  # type: ignore[override]
        found = (each for name, site in _latest(self._sites) if site.last for each in _skipped(name, site.last))
        return list(dict.fromkeys(found))

    @property
    def capturing(self) -> Capturing:  # type: ignore[override]
        costs = {name: site.chooser.costs for name, site in _all(self._sites)}
        costs |= {name: outer.costs for name, outer in self._outers.items()}
        return Capturing(
            sum(each.graphs for each in costs.values()),
            sum(each.tracing_seconds for each in costs.values()),
            sum(each.first_run_seconds for each in costs.values()),
            tuple((name, cause) for name, each in costs.items() for cause in each.causes.elements()),
        )

    def plan(self, name: str, *, source: bool = False) -> str:
        """The steps that the module of this name took in its last call, and with `source` their CUDA."""
        if outer := self._outers.get(name):
            why = outer.problem or "no call has kept coming while the GPU waited"
            return outer.last[0].capture.optimised.describe(source) if outer.last else f"# not linked: {why}\n"
        site = dict(_latest(self._sites)).get(name)
        if site is None or site.last is None:
            raise ValueError(f"name is {name!r}, but must be that of a fused module that has been called")
        if isinstance(site.last, Refusal):
            return f"# its own forward ran: {site.last.reason}\n"
        return site.last.capture.optimised.describe(source)

    def __reduce__(self) -> Any:
        return Report, (self.fused, self.skipped), {"capturing": self.capturing, "example": self.example}
