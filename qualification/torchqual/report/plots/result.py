"""The pictures of one variant."""

import base64
import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import imread, imsave
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from torchqual.report.measured import Image, KernelError, Latency, Picture, Series, Steps, Ties
from torchqual.report.plots.style import COMPILED, EAGER, INK, LINES, WRONG, chart, clipped, uri

HIGHEST_SHARE = 2.0
HEAT = "inferno"


def heat_map(image: Image) -> str:
    levels = imread(io.BytesIO(base64.b64decode(image.error)))
    buffer = io.BytesIO()
    imsave(buffer, levels, cmap=HEAT, vmin=0, vmax=1, format="jpeg", pil_kwargs={"quality": 85, "subsampling": 0})
    return uri("image/jpeg", buffer.getvalue())


def heat_scale() -> str:
    buffer = io.BytesIO()
    imsave(buffer, np.linspace(0, 1, 128)[None], cmap=HEAT, format="png")
    return uri("image/png", buffer.getvalue())


def series(data: Series, worst: tuple[int, ...]) -> str:
    index = np.arange(len(data.eager)) + data.first

    def draw(axes: Axes) -> None:
        for side, values, marker in (("compiled", data.compiled, "o"), ("eager", data.eager, "x")):
            axes.plot(index, clipped(values), label=side, marker=marker if len(index) < 33 else None, **LINES[side])
        axes.axvline(worst[-1] if worst else 0, color=INK, linewidth=0.8, linestyle=":", label="worst")
        axes.set(xlabel="index on the last axis", ylabel="value")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))

    return chart(draw)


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
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(
                "{x:g}"
            )  # powers of ten would load a typesetter, which takes as long as six charts

    return chart(draw)


def steps(data: Steps, against: str) -> str:
    def draw(axes: Axes) -> None:
        for side, values, marker in (("compiled", data.candidate, "o"), ("eager", data.eager, "x")):
            if values:
                axes.plot(
                    data.index,
                    clipped(values),
                    label=side,
                    marker=marker if len(values) < 33 else None,
                    **LINES[side],
                )
        axes.set(ylabel=f"mean distance from {against}", ylim=(0, None))
        axes.set_xlabel(data.label, parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))

    return chart(draw)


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

    return chart(draw)


def depth(errors: list[KernelError]) -> str:
    groups = {
        ("forward", "o", COMPILED): [each for each in errors if each.used <= 1 and not each.backward],
        ("backward", "s", EAGER): [each for each in errors if each.used <= 1 and each.backward],
        ("wrong", "X", WRONG): [each for each in errors if each.used > 1],
    }

    def draw(axes: Axes) -> None:
        for (label, marker, colour), members in groups.items():
            if members:
                places, shares = (
                    [each.position for each in members],
                    [min(each.used, HIGHEST_SHARE) for each in members],
                )
                size = 7 if colour == WRONG else 4 if len(errors) < 60 else 2
                axes.vlines(places, 0, shares, color=colour, linewidth=0.6)
                axes.plot(places, shares, marker, color=colour, markersize=size, label=label, clip_on=False)
        axes.axhline(1, color=INK, linewidth=0.8, linestyle=":", label="limit")
        axes.set(xlabel="kernel, in the order in which they run", ylabel="limit used", ylim=(0, None))
        axes.set_xlim(0.5, errors[-1].position + 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))

    return chart(draw)


def ties(record: Ties) -> str | None:
    counts = [sum(sum(site.shares[tenth : tenth + 1]) for site in record.sites) for tenth in range(10)]
    if not any(counts):
        return None

    def draw(axes: Axes) -> None:
        axes.bar(np.arange(10) / 10 + 0.05, counts, 0.09, color=COMPILED)
        axes.axvline(1, color=INK, linewidth=0.8, linestyle=":", label="widest gap that is a tie")
        axes.set(xlabel="gap between the scores, of that allowed", ylabel="ties admitted", xlim=(0, 1.05))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))

    return chart(draw)
