"""One model's variants side by side."""

from collections.abc import Callable
from typing import NamedTuple

from matplotlib.figure import Figure

from torchqual.report import text
from torchqual.report.answers.variants import Model, Row
from torchqual.report.history import COLD
from torchqual.report.model import Verdict
from torchqual.report.plots.style import COMPILED, EAGER, MUTED, WRONG, short, svg

MOST_ROWS = 24


class Panel(NamedTuple):
    title: str
    of: Callable[[Row], float | None]
    words: Callable[[float], str]
    eager: float | None


def compared(model: Model) -> str | None:
    """Shorter bars are better. Each has its value beside it, since one may be a thousandth of another."""
    rows = sorted(model.rows, key=lambda row: row.beaten_by is not None)[:MOST_ROWS]
    rows = [row for row in model.rows if any(row is each for each in rows)]
    panels = [
        Panel("time a call", lambda row: row.time_share, text.share, 1.0),
        Panel("loss", lambda row: row.loss, text.share, 0.0),
        Panel("cold start", lambda row: COLD.of(row.result), text.duration, None),
    ]
    panels = [panel for panel in panels if any(panel.of(row) is not None for row in rows)]
    if not panels:
        return None
    height = 0.35 + 0.26 * (len(rows) + 1)
    colours, signs = zip(*[(EAGER, ""), *map(_look, rows)], strict=True)
    names = ["eager", *(short(row.result.variant, 15) for row in rows)]

    def draw(figure: Figure) -> None:
        for at, panel in enumerate(panels):
            width = 0.74 / len(panels)
            axes = figure.add_axes((0.26 + at * width, 0.05 / height, width - 0.02, 1 - 0.35 / height))
            values = [panel.eager, *map(panel.of, rows)]
            lengths = [min(value or 0.0, 1e30) for value in values]
            bars = axes.barh(range(len(values)), lengths, 0.6, color=colours)
            words = [text.NONE if each is None else panel.words(each) for each in values]
            axes.bar_label(bars, words, padding=3)
            room = 1 / max(1 - 0.025 * len(panels) * (max(map(len, words)) + 0.5), 0.15)  # for those words
            axes.set(xlim=(0, room * (max(lengths) or 1)), ylim=(len(values) - 0.5, -0.5), xticks=[])
            axes.set_title(panel.title, loc="left", fontsize=9, fontweight="bold")
            axes.spines["bottom"].set_visible(False)
            labels = [] if at else [sign + name for sign, name in zip(signs, names, strict=True)]
            axes.set_yticks(range(len(labels)), labels, parse_math=False)

    return svg(draw, (5.2, height))


def _look(row: Row) -> tuple[str, str]:
    if row.result.verdict is not Verdict.QUALIFIED:
        return WRONG, "✗ "
    return (MUTED, "▽ ") if row.beaten_by else (COMPILED, "")
