"""Lays a report out so that a model fits on a screen: equal blocks share a row."""

import collections
import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

_NUMBER = re.compile(r"(?<![^.])(\d+)(?![^.])", re.ASCII)
_MOST_NAMES = 4
Facts = TypeVar("Facts", bound=Hashable)


def _ranges(numbers: Iterable[str]) -> str:
    ordered = sorted(set(map(int, numbers)))
    runs = ([number for _, number in run] for _, run in itertools.groupby(enumerate(ordered), lambda x: x[1] - x[0]))
    return "{" + ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) + "}"


def _spelt_together(names: Sequence[str]) -> str:
    parts = zip(*map(_NUMBER.split, names), strict=True)
    text = "".join(_ranges(each) if len(set(each)) > 1 else each[0] for each in parts) or "(model)"
    return f"{text} ({len(names)})" if names[1:] else text


def grouped(rows: Iterable[tuple[str, Facts]]) -> Iterator[tuple[str, Facts]]:
    """Joins rows that have the same facts, and whose names differ only in their places in lists."""
    groups: dict[tuple[tuple[str, ...], Facts], list[str]] = collections.defaultdict(list)
    for name, facts in rows:
        groups[tuple(_NUMBER.split(name)[::2]), facts].append(name)
    return ((_spelt_together(names), facts) for (_, facts), names in groups.items())


def listed(rows: Iterable[tuple[str, Facts]]) -> Iterator[tuple[str, Facts]]:
    """Each of the facts once, with the first names that have it."""
    names: dict[Facts, list[str]] = collections.defaultdict(list)
    for name, facts in grouped(rows):
        names[facts].append(name)
    for facts, each in names.items():
        rest = each[_MOST_NAMES:]
        yield ", ".join(each[:_MOST_NAMES]) + f" and {len(rest)} more" * bool(rest), facts


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Without its empty columns."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"
