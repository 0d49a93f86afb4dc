"""Draws the speed-ups that `tools/bench.py` has printed. Usage: python tools/plot_speedups.py OUTPUT.txt CHART.svg"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt


def speedups(printed: str) -> Iterator[tuple[str, str, float]]:
    """Yield the benchmark, the work and the speed-up of each row of its tables."""
    benchmark = ""
    for line in printed.splitlines():
        if heading := re.match(r"([\w.]+|\w+ in \w+), (\d+ threads|least cosine)", line):
            benchmark = heading[1]
        elif row := re.fullmatch(r"\| (.+?) \|.* ([\d.]+)x \|", line):
            yield benchmark, row[1], float(row[2])


def main(source: str, target: str) -> None:
    rows = [*speedups(Path(source).read_text(encoding="utf-8"))]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dimc", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.8 + 0.22 * len(rows)), layout="constrained")
    bars = axes.barh(
        range(len(rows)), [row[2] for row in rows], tick_label=[f"{name}: {work}" for name, work, _ in rows]
    )
    axes.bar_label(bars, fmt="%.2fx", padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Speed-up over the fastest peer", ylim=(len(rows), -1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
