"""What `fuse` did."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Fused:
    """`route` is empty unless `example_inputs` reached the site."""

    name: str
    replacement: str
    exact: bool
    route: str = ""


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
    """The sites that were fused, and those that were left alone. It prints as a table."""

    fused: list[Fused]
    skipped: list[Skipped]

    def __str__(self) -> str:
        fused = [
            [site.name or "(model)", site.replacement, "yes" if site.exact else "no", site.route] for site in self.fused
        ]
        skipped = [[site.name or "(model)", site.reason, site.remedy] for site in self.skipped]
        tables = (
            _table(["fused", "into", "exact", "route"], fused),
            _table(["left alone", "because", "reached by"], skipped),
        )
        summary = [f"{len(fused)} fused, {len(skipped)} left alone"]
        return "\n\n".join("\n".join(lines) for lines in (summary, *tables) if lines)

    __repr__ = __str__
