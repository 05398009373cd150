"""The one chart of docs/reference/performance.md."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.site import Row


def draw(rows: Sequence[Row], path: Path) -> None:
    shown = [(f"{row.measure}\nagainst {row.against.partition(':')[0]}", *row.share) for row in rows if row.share]
    labels, shares, targets = zip(*shown[::-1], strict=True)
    figure = Figure(figsize=(9, 0.5 * len(shown) + 1), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="grey", label="the peer")
    axes.scatter(targets, labels, marker="|", s=300, color="#c44e52", label="target")
    axes.scatter(shares, labels, s=60, color="#2a6f97", label="gridjobs", zorder=3)
    axes.set(xscale="log", xlabel="gridjobs as a share of the peer (further left is better)")
    axes.tick_params(axis="y", labelsize=8)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=90)
