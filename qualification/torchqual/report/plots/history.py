"""One figure of one variant, over several runs."""

import math
import re

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, PercentFormatter

from torchqual.report.history import Figure, Track
from torchqual.report.plots.style import COMPILED, WRONG, chart, short

MOST_LABELS = 10


def over_runs(track: Track, figure: Figure) -> str | None:
    """A ring marks each run in which it moved."""
    measured = enumerate(figure.of(point.result) for point in track.points)
    values = {at: min(max(value, -1.0), 1e30) for at, value in measured if value is not None}
    if not values:
        return None

    def draw(axes: Axes) -> None:
        axes.plot(list(values), list(values.values()), "o-", color=COMPILED, markersize=4, label=figure.name)
        if moved := [move.at for move in track.moves if move.figure == figure.name]:
            heights = [values[at] for at in moved]
            axes.plot(moved, heights, "o", markersize=11, fillstyle="none", color=WRONG, label="moved", clip_on=False)
        top = 1.12 * max(values.values()) if figure.is_time else 1.05
        axes.set(xlim=(-0.4, len(track.points) - 0.6), ylim=(1.1 * min(0, *values.values()), top or 1))
        axes.yaxis.set_major_formatter(EngFormatter(unit="s") if figure.is_time else PercentFormatter(1, 0))
        ticks = range(0, len(track.points), math.ceil(len(track.points) / MOST_LABELS))
        names = [_tick(track.points[at].name) for at in ticks]
        axes.set_xticks(ticks, names, rotation=40, horizontalalignment="right", fontsize=8, parse_math=False)

    return chart(draw, (4.2, 2.5), 0.32)


def _tick(name: str) -> str:
    """With a shorter commit, and the bare version of torch."""
    return short(re.sub(r"(?<=^[0-9a-f]{7})[0-9a-f]+|torch |\+\w+", "", name), 16)
