"""Draws the benchmarks' chart: python tools/draw_chart.py tools/results/models.json docs/chart.svg"""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

BARS = {"compile": ("torch.compile", "#e0a458"), "epifuse": ("epifuse.fuse, with eager's bits", "#1f5f99")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    report = json.loads(options.results.read_text())
    rows = {row["name"]: row["microseconds"] for row in report["rows"] if row["suite"] == "models"}
    rows = {name: times for name, times in rows.items() if "compile" in times and not name.startswith("host")}

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 4.6), layout="constrained")
    for place, (key, (label, colour)) in enumerate(BARS.items()):
        positions = [index + 0.4 * (place - 0.5) for index in range(len(rows))]
        bars = axes.barh(
            positions, [times["eager"] / times[key] for times in rows.values()], 0.38, label=label, color=colour
        )
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.axvline(1, color="#606060", linewidth=0.8)
    axes.set(xlabel=f"Speed-up on eager, {report['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=2, loc="outside upper center")
    figure.savefig(options.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
