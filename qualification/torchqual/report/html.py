"""The report as one page that needs no network and no script."""

from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from torchqual.report import text

Record = dict[str, Any]
MOST_BYTES = 5_000_000
ROWS = 12
"""Outputs shown for each check. The JSON has more."""


def render(report: Record) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(text=text, nearest=_nearest)
    environment.filters.update(number=text.number, duration=text.duration, size=text.size)
    results = text.worst_first(report)
    counts = Counter(map(text.verdict_label, results))

    def page(pictures: list[Record | None]) -> str:
        return environment.get_template("report.html").render(
            report=report, results=results, counts=counts, pictures=pictures
        )

    # Failures come first, so they get their pictures before the size runs out.
    pictures: list[Record | None] = [None] * len(results)
    room = MOST_BYTES - len(page(pictures).encode(errors="replace"))
    for index, result in enumerate(results):
        drawn = _pictures(result)
        room -= sum(len(uri) + 600 for uri in drawn.values() if uri)
        if room < 0:
            break
        pictures[index] = drawn
    return page(pictures)


def _pictures(result: Record) -> Record:
    picture, drawn = result.get("picture"), {}
    if picture or "latency" in result:
        from torchqual.report import plots  # matplotlib takes a second to import

        if picture and (image := picture.get("image")):
            drawn = {side: f"data:image/jpeg;base64,{image[side]}" for side in ("eager", "compiled")}
            drawn |= {"heat": plots.heat_map(image), "scale": plots.heat_scale()}
        elif picture:
            drawn = {"series": plots.series(picture)}
        if picture:
            drawn |= {
                "distribution": plots.distribution(picture) or "",
                "steps": plots.steps(picture) if picture["steps"] else "",
            }
        if "latency" in result:
            drawn["latency"] = plots.latency(result["latency"])
    return drawn


def _nearest(result: Record, check: str) -> tuple[list[Record], int]:
    """A check's outputs that are nearest their limits, each with its limits in that order, and how many there are."""

    def used(limit: Record) -> float:
        return (
            min(limit["measured"] / limit["allowed"], 1e308)
            if limit["allowed"]
            else 1e308
            if limit["measured"]
            else 0.0
        )

    outputs = [
        each
        for each in result.get("outputs", []) + result.get("lossy", [])
        if each["check"] == check and each["limits"]
    ]
    shown = sorted(outputs, key=lambda output: -output["used"])[:ROWS]
    ranked = [
        sorted((limit | {"used": used(limit)} for limit in output["limits"]), key=lambda limit: -limit["used"])
        for output in shown
    ]
    return [output | {"limits": limits} for output, limits in zip(shown, ranked, strict=True)], len(outputs)
