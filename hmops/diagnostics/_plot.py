"""A pipeline as a picture."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hmops.diagnostics import _extras
from hmops.ops.pipeline import Pipeline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_HALF_WIDTH, _HALF_HEIGHT = 1.0, 0.34
_LEFT, _RIGHT = -3.9, 2.0
_INK, _GREY, _BLUE, _RED = "#1f2933", "#7b8794", "#dcebf9", "#f9c9c4"


def plot_pipeline(
    pipeline: Pipeline, *, shards: Sequence[range] = (), highlight: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the stages from top to bottom, each with the port that it writes. A * marks a port not sharded by rows.

    Args:
        pipeline: From `diagnostics.pipeline`, or from a `MegaGatePlan`.
        shards: Each worker's rows, from `MegaGatePlan.row_shards`, to draw below the stages.
        highlight: A stage to draw in red.
        ax: Where to draw. By default in a new figure.

    Returns:
        The matplotlib axes.
    """
    stages = pipeline.stages
    if highlight is not None and highlight not in (names := [stage.name for stage in stages]):
        raise ValueError(f"plot_pipeline: highlight is {highlight!r}, expected one of {', '.join(names)}")
    height = len(stages) + (1.3 if shards else 0)
    if ax is None:
        ax = _extras.pyplot().subplots(figsize=(6.2, 0.52 * height + 0.4), layout="constrained")[1]

    def label(port: str) -> str:
        return port + "*" * (port in pipeline.replicated)

    writers: dict[str, int] = {}
    for y, stage in enumerate(stages):
        _box(ax, -_HALF_WIDTH, _HALF_WIDTH, y, stage.name, label(stage.writes), stage.name == highlight)
        for source in (writers[port] for port in stage.reads if port in writers):
            if source == y - 1:
                _arrow(ax, (0, source + _HALF_HEIGHT), (0, y - _HALF_HEIGHT))
            else:
                _arrow(ax, (_HALF_WIDTH, source), (_HALF_WIDTH, y), bend=-0.9 / (y - source) ** 0.55)
        if given := [label(port) for port in stage.reads if port not in writers]:
            text = textwrap.fill(", ".join(given), 38)
            ax.text(-_HALF_WIDTH - 0.35, y, text, ha="right", va="center", size=8, color=_INK)
            _arrow(ax, (-_HALF_WIDTH - 0.3, y), (-_HALF_WIDTH, y))
        writers[stage.writes] = y
    if shards:
        _draw_shards(ax, shards, len(stages) + 0.3)
    ax.set(xlim=(_LEFT - 0.05, _RIGHT + 0.05), ylim=(height - 0.5, -0.5))
    ax.set_title(pipeline.name, x=-_LEFT / (_RIGHT - _LEFT), size=11, weight="bold", color=_INK)
    ax.set_axis_off()
    return ax


def _draw_shards(ax: Axes, shards: Sequence[range], y: float) -> None:
    width, has_room = (_RIGHT - _LEFT) / len(shards), len(shards) <= 6
    for worker, rows in enumerate(shards):
        texts = (f"worker {worker}", f"rows {rows.start}-{rows.stop - 1}") if has_room else ("", "")
        _box(ax, _LEFT + worker * width, _LEFT + (worker + 1) * width, y, *texts, is_red=False)
    caption = f"{len(shards)} shards of up to {len(shards[0])} rows; * marks a port that is not sharded"
    ax.text((_LEFT + _RIGHT) / 2, y - _HALF_HEIGHT - 0.08, caption, ha="center", va="bottom", size=8, color=_INK)


def _box(ax: Axes, left: float, right: float, y: float, title: str, subtitle: str, is_red: bool) -> None:
    colour = _RED if is_red else _BLUE
    ax.fill_between([left, right], y - _HALF_HEIGHT, y + _HALF_HEIGHT, facecolor=colour, edgecolor=_GREY, linewidth=0.8)
    common: dict[str, Any] = {"ha": "center", "va": "center", "color": _INK}
    ax.text((left + right) / 2, y - 0.13, title, size=9, weight="bold", **common)
    ax.text((left + right) / 2, y + 0.17, subtitle, size=8, **common)


def _arrow(ax: Axes, start: tuple[float, float], end: tuple[float, float], bend: float = 0) -> None:
    style = {"arrowstyle": "-|>", "color": _GREY, "shrinkA": 0, "shrinkB": 0, "connectionstyle": f"arc3,rad={bend}"}
    ax.annotate("", end, start, arrowprops=style)
