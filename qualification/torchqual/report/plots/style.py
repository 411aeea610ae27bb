"""What all charts share."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchqual.report.terminal import printable

# The ink is swapped by a style sheet inside each SVG, which follows the reader's colour scheme.
INK, DARK_INK, COMPILED, EAGER = "#1f2429", "#d9dee4", "#2f81d8", "#c9700a"
WRONG, MUTED = "#e0443e", "#8b96a3"
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "torchqual",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 4),
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}
LINES: Any = {
    "compiled": {"color": COMPILED, "linewidth": 1.8},
    "eager": {"color": EAGER, "linestyle": "--", "linewidth": 1.5},
}


def clipped(values: Any) -> Any:
    return np.clip(values, -1e300, 1e300)


def short(words: str, most: int) -> str:
    """A user's text as a label, which must also be drawn with `parse_math=False`."""
    words = printable(words)
    return words if len(words) <= most else f"{words[: most // 2]}…{words[most // 2 - most + 1 :]}"


def chart(draw: Callable[[Axes], None], size: tuple[float, float] = (4.2, 2.5), bottom: float = 0.19) -> str:
    def on(figure: Figure) -> None:
        axes = figure.add_axes((0.16, bottom, 0.77, 0.87 - bottom))
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, borderaxespad=0, columnspacing=1)

    return svg(on, size)


def svg(draw: Callable[[Figure], None], size: tuple[float, float]) -> str:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser sets the text, in its own fonts
        figure, buffer = Figure(figsize=size), io.StringIO()
        draw(figure)
        figure.savefig(
            buffer, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    text = " ".join(buffer.getvalue()[buffer.getvalue().index("<svg") :].split()).replace(INK, "currentColor")
    scheme = (
        f"<style>svg{{color:{INK}}}@media screen and (prefers-color-scheme:dark){{svg{{color:{DARK_INK}}}}}</style>"
    )
    return uri("image/svg+xml", text.replace("<defs>", f"{scheme}<defs>", 1).encode())


def uri(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
