"""Draws the README's chart from the benchmark's JSON: python tools/draw_chart.py docs/bench.json docs/chart.svg"""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

BARS = {
    "eager": ("eager", "#b0b0b0"),
    "exact": ("fuse(model)", "#8fb8de"),
    "compile": ("torch.compile", "#e0a458"),
    "epifuse": ("fuse(model, exact=False)", "#1f5f99"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    report = json.loads(options.results.read_text())
    rows = [row for row in report["rows"] if row["suite"] == "training" and row["name"].endswith("atanglu")]

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 3.4), layout="constrained")
    for place, (key, (label, colour)) in enumerate(BARS.items()):
        positions = [index + 0.21 * (place - 1.5) for index in range(len(rows))]
        bars = axes.bar(positions, [row["microseconds"][key] / 1e3 for row in rows], 0.2, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f")
    axes.set_xticks(range(len(rows)), [row["name"].split(", ")[1] for row in rows])
    axes.set(ylabel="ms a step (lower is better)", title=f"LYNXNet2 training, {report['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2)
    figure.savefig(options.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
