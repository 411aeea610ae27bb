"""A report, or a history of several, as one page that needs no network."""

import base64
import functools
import hashlib
import importlib
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import jinja2
from markupsafe import Markup, escape
from msgspec.structs import replace

from torchqual.report import history, text
from torchqual.report.answers.cures import cure_of
from torchqual.report.answers.terms import TERMS
from torchqual.report.answers.variants import Model, models_of, pace_of
from torchqual.report.measured import TRACES, Output
from torchqual.report.model import Report, Result, Verdict

Drawn = dict[str, str | None]
"""Data URIs by name."""
TEMPLATES = Path(__file__).with_name("templates")
MOST_BYTES, MOST_TEXT_BYTES = 5_000_000, 3_500_000
MOST_DRAWN = 24
"""Results with pictures, and models. A chart takes a tenth of a second."""
MOST_OPEN = 4
"""Cards of one sort that start unfolded. A folded one costs the browser almost nothing."""
ROWS = 12
"""Outputs shown for each check. The JSON has more."""


def render(report: Report) -> str:
    report = text.presented(report)
    results, models = text.worst_first(report), list(models_of(report))
    script = (TEMPLATES / "filter.js").read_text(encoding="utf-8")
    numbers = {id(result): number for number, result in enumerate(results, 1)}
    pictures: dict[int, Drawn] = {}
    template = _templates().get_template("report.html")

    def page(detailed: int) -> str:
        return template.render(
            report=report,
            results=results,
            models=models,
            counts=Counter(map(text.verdict_label, results)),
            number_of=lambda result: numbers[id(result)],
            drawn_for=lambda each: pictures.get(id(each)),
            detailed=detailed,
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )

    # Failures come first, so they get their details and their pictures before the size runs out.
    detailed = len(results)
    while (size := len(page(detailed).encode(errors="replace"))) > MOST_TEXT_BYTES and detailed:
        detailed //= 2
    shown = results[: min(detailed, MOST_DRAWN)]
    stopped = [result for result in shown if result.verdict is not Verdict.QUALIFIED]
    compared = sorted(models, key=lambda model: not model.rows[1:])[:MOST_DRAWN]
    wanted: list[Result | Model] = [*stopped, *compared, *shown]
    for each in wanted:
        if id(each) not in pictures:
            drawn = _model_pictures(each) if isinstance(each, Model) else _pictures(each)
            size += sum(len(uri) + 600 for uri in drawn.values() if uri)
            if size > MOST_BYTES:
                break
            pictures[id(each)] = drawn
    return page(detailed)


def render_history(tracks: list[history.Track]) -> str:
    from torchqual.report.plots.history import over_runs

    drawn = [{each.name: over_runs(track, each) for each in history.FIGURES} for track in tracks[: 2 * MOST_DRAWN]]
    return _templates().get_template("history.html").render(tracks=tracks, drawn=drawn, figures=history.FIGURES)


def import_plots() -> None:
    """It takes a second, which a run can spend while it waits for its builds."""
    for name in ("torchqual.report.plots.result", "torchqual.report.plots.variants", "matplotlib.backends.backend_svg"):
        importlib.import_module(name)


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(
        text=text, nearest=_nearest, cure_of=cure_of, pace_of=pace_of, TERMS=TERMS, TRACES=TRACES, MOST_OPEN=MOST_OPEN
    )
    filters: dict[str, Callable[..., str]] = {"number": text.number, "duration": text.duration, "size": text.size}
    environment.filters.update(filters, with_code=_with_code)
    return environment


def _with_code(words: str) -> Markup:
    """What stands between backticks is shown as code. All of it stays text."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(words))))


def _model_pictures(model: Model) -> Drawn:
    if all(row.result.outputs is None for row in model.rows):
        return {}
    from torchqual.report.plots.variants import compared

    return {"compared": compared(model)}


def _pictures(result: Result) -> Drawn:
    picture, kernels = result.picture, result.kernels
    if not (picture or result.latency or kernels or result.ties):
        return {}
    from torchqual.report.plots import result as plots  # matplotlib takes a second to import

    drawn: Drawn = {
        "latency": plots.latency(result.latency) if result.latency else None,
        "depth": plots.depth(kernels.depth) if kernels and kernels.depth else None,
        "ties": plots.ties(result.ties) if result.ties else None,
    }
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
    return drawn | {"distribution": plots.distribution(picture)}


def _nearest(result: Result, check: str) -> tuple[list[Output], int]:
    """A check's outputs that are nearest their limits, each with its limits in that order, and how many there are."""
    outputs = [output for output in result.compared if output.check == check and output.limits]
    shown = sorted(outputs, key=lambda output: -output.used)[:ROWS]
    ranked = [replace(output, limits=sorted(output.limits, key=lambda limit: -limit.used)) for output in shown]
    return ranked, len(outputs)
