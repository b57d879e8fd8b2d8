"""What `fuse` did."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from epifuse._fuse.attempt import Ran
from epifuse._fuse.link import Link
from epifuse._fuse.outer import Outer
from epifuse._fuse.refusals import Refusal
from epifuse._fuse.site import Site
from epifuse._ops.routing import route_taken
from epifuse._patterns.editor import INEXACT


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
    """`remedy` says what would reach the site, if anything would."""

    name: str
    reason: str
    remedy: str = ""


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]


@dataclasses.dataclass
class Report:
    """The modules that were fused, and those that were left alone. It prints as a table."""

    fused: list[Fused]
    skipped: list[Skipped]

    def __str__(self) -> str:
        fused = [
            [each.name or "(model)", each.replacement, "yes" if each.exact else "no", "yes" * each.replayed, each.route]
            for each in self.fused
        ]
        skipped = [[site.name or "(model)", site.reason, site.remedy] for site in self.skipped]
        tables = (
            _table(["fused", "into", "exact", "replayed", "route"], fused),
            _table(["left alone", "because", "reached by"], skipped),
        )
        waiting = sum(not site.route for site in self.fused)
        summary = [f"{len(fused)} fused{f' ({waiting} not called yet)' if waiting else ''}, {len(skipped)} left alone"]
        return "\n\n".join("\n".join(lines) for lines in (summary, *tables) if lines)

    __repr__ = __str__


def _called(site: Site) -> bool:
    return site.last is not None


def _latest(sites: Mapping[str, Site], prefix: str = "") -> Iterator[tuple[str, Site]]:
    """Those that had a part in the last call, and the outermost that have had none yet."""
    for part, site in sites.items():
        name = f"{prefix}.{part}" if prefix else part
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


def _skipped(name: str, last: Ran | Refusal) -> Iterator[Skipped]:
    if isinstance(last, Refusal):
        yield Skipped(name, last.reason)
    else:
        if not last.kernels:
            yield Skipped(name, "none of our kernels ran: PyTorch's are as fast on its input, or ours do not take it")
        yield from (Skipped(name, f"a chain stays with PyTorch: {reason}") for reason in last.left)
        reasons = (reason for program in last.capture.optimised.programs for reason in program.backward_reasons())
        yield from (Skipped(name, f"a chain's backward stays with PyTorch: {reason}") for reason in reasons)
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
        return Report, (self.fused, self.skipped)
