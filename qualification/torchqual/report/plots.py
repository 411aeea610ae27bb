"""A result's pictures, as data URIs. Series differ by line style or label as well as by colour."""

import base64
import io
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imread, imsave
from matplotlib.ticker import EngFormatter, MaxNLocator

from torchqual.report.measured import Image, Latency, Picture, Series, Steps

# The ink is swapped by a style sheet inside each SVG, which follows the reader's colour scheme.
INK, DARK_INK, COMPILED, EAGER = "#1f2429", "#d9dee4", "#2f81d8", "#c9700a"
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
HEAT = "inferno"


def heat_map(image: Image) -> str:
    levels = imread(io.BytesIO(base64.b64decode(image.error)))
    buffer = io.BytesIO()
    imsave(buffer, levels, cmap=HEAT, vmin=0, vmax=1, format="jpeg", pil_kwargs={"quality": 85, "subsampling": 0})
    return _uri("image/jpeg", buffer.getvalue())


def heat_scale() -> str:
    buffer = io.BytesIO()
    imsave(buffer, np.linspace(0, 1, 128)[None], cmap=HEAT, format="png")
    return _uri("image/png", buffer.getvalue())


def series(data: Series, worst: tuple[int, ...]) -> str:
    index = np.arange(len(data.eager)) + data.first

    def draw(axes: Axes) -> None:
        for side, values, marker in (("compiled", data.compiled, "o"), ("eager", data.eager, "x")):
            axes.plot(index, _clipped(values), label=side, marker=marker if len(index) < 33 else None, **LINES[side])
        axes.axvline(worst[-1] if worst else 0, color=INK, linewidth=0.8, linestyle=":", label="worst")
        axes.set(xlabel="index on the last axis", ylabel="value")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))

    return _chart(draw)


def distribution(picture: Picture) -> str | None:
    sides = {
        "compiled": dict(picture.octaves.get("candidate", [])),
        "eager": dict(picture.octaves.get("eager", [])),
    }
    octaves = [octave for counts in sides.values() for octave in counts]
    if not octaves:
        return None
    high = min(max(octaves), 900)
    span = range(max(min(*octaves, high), high - 60), high + 1)

    def draw(axes: Axes) -> None:
        for side, counts in sides.items():
            if counts:
                edges = [2.0**octave for octave in (*span, high + 1)]
                axes.stairs([counts.get(octave, 0) for octave in span], edges, label=side, **LINES[side])
        axes.set(
            xscale="log",
            yscale="log",
            xlabel=f"distance from {picture.against}",
            ylabel="elements",
            ylim=(0.6, None),
        )
        axes.minorticks_off()

    return _chart(draw)


def steps(data: Steps, against: str) -> str:
    def draw(axes: Axes) -> None:
        for side, values, marker in (("compiled", data.candidate, "o"), ("eager", data.eager, "x")):
            if values:
                axes.plot(
                    data.index,
                    _clipped(values),
                    label=side,
                    marker=marker if len(values) < 33 else None,
                    **LINES[side],
                )
        axes.set(ylabel=f"mean distance from {against}", ylim=(0, None))
        axes.set_xlabel(data.label, parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))

    return _chart(draw)


def latency(record: Latency) -> str:
    def draw(axes: Axes) -> None:
        samples = {"compiled": record.compiled.samples_s, "eager": record.eager.samples_s}
        edges = np.histogram_bin_edges(np.concatenate(list(samples.values())), 40)
        for side, seconds in samples.items():
            axes.stairs(np.histogram(seconds, edges)[0], edges, label=side, **LINES[side])
        axes.set(xlabel="time a call", ylabel="passes")
        axes.xaxis.set_major_formatter(EngFormatter(unit="s"))
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))

    return _chart(draw)


def _clipped(values: list[float]) -> Any:
    return np.clip(values, -1e300, 1e300)


def _chart(draw: Callable[[Axes], None]) -> str:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.2, 2.5))
        axes = figure.add_axes((0.16, 0.19, 0.77, 0.68))
        draw(axes)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)
        buffer = io.StringIO()
        figure.savefig(
            buffer, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = " ".join(buffer.getvalue()[buffer.getvalue().index("<svg") :].split()).replace(INK, "currentColor")
    scheme = (
        f"<style>svg{{color:{INK}}}@media screen and (prefers-color-scheme:dark){{svg{{color:{DARK_INK}}}}}</style>"
    )
    return _uri("image/svg+xml", svg.replace("<defs>", f"{scheme}<defs>", 1).encode())


def _uri(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
