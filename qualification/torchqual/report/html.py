"""The report as one page that needs no network and no script."""

import re
from collections import Counter
from pathlib import Path

import jinja2
from markupsafe import Markup, escape
from msgspec.structs import replace

from torchqual.report import text
from torchqual.report.measured import Output
from torchqual.report.model import Report, Result

Drawn = dict[str, str]
"""Data URIs by name."""
MOST_BYTES = 5_000_000
ROWS = 12
"""Outputs shown for each check. The JSON has more."""


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(text=text, nearest=_nearest)
    environment.filters.update(number=text.number, duration=text.duration, size=text.size, with_code=_with_code)
    results = text.worst_first(report)
    counts = Counter(map(text.verdict_label, results))

    def page(pictures: list[Drawn | None]) -> str:
        return environment.get_template("report.html").render(
            report=report, results=results, counts=counts, pictures=pictures
        )

    # Failures come first, so they get their pictures before the size runs out.
    pictures: list[Drawn | None] = [None] * len(results)
    room = MOST_BYTES - len(page(pictures).encode(errors="replace"))
    for index, result in enumerate(results):
        drawn = _pictures(result)
        room -= sum(len(uri) + 600 for uri in drawn.values() if uri)
        if room < 0:
            break
        pictures[index] = drawn
    return page(pictures)


def _with_code(words: str) -> Markup:
    """What stands between backticks is shown as code. All of it stays text."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(words))))


def _pictures(result: Result) -> Drawn:
    picture, drawn = result.picture, {}
    if not (picture or result.latency):
        return {}
    from torchqual.report import plots  # matplotlib takes a second to import

    if result.latency:
        drawn["latency"] = plots.latency(result.latency)
    if picture is None:
        return drawn
    if image := picture.image:
        drawn["eager"] = f"data:image/jpeg;base64,{image.eager}"
        drawn["compiled"] = f"data:image/jpeg;base64,{image.compiled}"
        drawn |= {"heat": plots.heat_map(image), "scale": plots.heat_scale()}
    if picture.series:
        drawn["series"] = plots.series(picture.series, picture.worst)
    if picture.steps:
        drawn["steps"] = plots.steps(picture.steps, picture.against)
    return drawn | {"distribution": plots.distribution(picture) or ""}


def _nearest(result: Result, check: str) -> tuple[list[Output], int]:
    """A check's outputs that are nearest their limits, each with its limits in that order, and how many there are."""
    outputs = [output for output in result.compared if output.check == check and output.limits]
    shown = sorted(outputs, key=lambda output: -output.used)[:ROWS]
    ranked = [replace(output, limits=sorted(output.limits, key=lambda limit: -limit.used)) for output in shown]
    return ranked, len(outputs)
