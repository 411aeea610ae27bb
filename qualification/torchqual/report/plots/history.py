"""One variant's figures over several runs."""

import math

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, PercentFormatter

from torchqual.report.history import Figure, Track
from torchqual.report.plots.style import COMPILED, EAGER, WRONG, chart, short

MOST_LABELS = 8


def over_runs(track: Track, *figures: Figure) -> str | None:
    """A ring marks each run in which a figure moved."""
    series = {
        figure.name: {
            at: min(max(value, -1.0), 1e30)
            for at, point in enumerate(track.points)
            if (value := figure.of(point.result)) is not None
        }
        for figure in figures
    }
    if not any(series.values()):
        return None

    def draw(axes: Axes) -> None:
        for (name, values), colour, style in zip(series.items(), (COMPILED, EAGER), ("o-", "x--"), strict=False):
            axes.plot(list(values), list(values.values()), style, color=colour, markersize=4, label=name)
        if moved := [(move.at, series[move.figure][move.at]) for move in track.moves if move.figure in series]:
            places, heights = zip(*moved, strict=True)
            axes.plot(places, heights, "o", markersize=11, fillstyle="none", color=WRONG, label="moved", clip_on=False)
        drawn = [value for values in series.values() for value in values.values()]
        top = 1.12 * max(drawn) if figures[0].is_time else 1.05
        axes.set(xlim=(-0.4, len(track.points) - 0.6), ylim=(1.1 * min(0, *drawn), top or 1))
        axes.yaxis.set_major_formatter(EngFormatter(unit="s") if figures[0].is_time else PercentFormatter(1, 0))
        ticks = range(0, len(track.points), math.ceil(len(track.points) / MOST_LABELS))
        names = [short(track.points[at].name.replace("torch ", ""), 20) for at in ticks]
        axes.set_xticks(ticks, names, rotation=35, horizontalalignment="right", fontsize=8, parse_math=False)

    return chart(draw, (4.2, 2.9), 0.33)
