"""Results as a table and as a chart."""

import itertools
from pathlib import Path
from typing import Any

from hmops.bench.suites import suites

Row = dict[str, Any]


def table(rows: list[Row]) -> str:
    lines = []
    for suite, members in itertools.groupby(rows, lambda row: row["suite"]):
        lines += ["", f"{suite}: {suites()[suite].measures}", f"  {'case':18}{'value':>8}{'goal':>7}"]
        for row in members:
            goal = "" if row["goal"] is None else f"{row['goal']:.3g}"
            details = [
                f"{label} {value:.3g}" if value < 1000 else f"{label} {value:.0f}"
                for label, value in row["details"].items()
            ]
            details += [] if row["error"] is None else [f"error {row['error']:.0e}"]
            lines.append(
                f"  {row['case']:18}{row['value']:8.2f}{goal:>7}  {row['verdict']:6} {', '.join(details)}".rstrip()
            )
    return "\n".join(lines)


def chart(rows: list[Row], title: str, path: Path) -> None:
    """The suites whose value is a gain over a baseline, on one logarithmic axis."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if suites()[row["suite"]].higher_is_better][::-1]
    figure = Figure(figsize=(8, 1.4 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = [f"C{list(suites()).index(row['suite'])}" for row in rows]
    labels = [f"{row['suite']}.{row['case']}" for row in rows]
    bars = axes.barh(labels, [row["value"] - 1 for row in rows], left=1, color=colours)
    axes.bar_label(bars, [f"{row['value']:.2f}" for row in rows], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.margins(x=0.08, y=0.01)
    axes.set_xlim(left=0.7 * min([1, *(row["value"] for row in rows)]))  # room for a label left of the line
    axes.set_xlabel("gain over the suite's baseline: higher is better")
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)
