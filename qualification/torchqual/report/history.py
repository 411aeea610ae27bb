"""Each variant's figures over several runs, and the runs in which they moved."""

import re
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from torchqual._util.errors import ReportError
from torchqual.report import baseline, text
from torchqual.report.answers.environment import differences
from torchqual.report.answers.variants import START_NOISE, START_NOISE_S
from torchqual.report.model import Report, Result, Run, Verdict

Order = Literal["time", "torch", "given"]


class Point(NamedTuple):
    name: str
    run: Run
    result: Result

    @property
    def machine(self) -> tuple[str | None, int | None]:
        facts = self.run.environment
        return facts.device_name, facts.cores if self.run.device == "cpu" else None


def _margin_moved(point: Point, value: float, level: float) -> bool:
    less, more = sorted((1 - value, 1 - level))
    return more > baseline.CREEP * less + baseline.CREEP_ALLOWANCE


def _latency_moved(point: Point, value: float, level: float) -> bool:
    drift = baseline.DRIFT_CPU if point.run.device == "cpu" else baseline.DRIFT_GPU
    spread = point.result.latency.compiled.iqr_s if point.result.latency else 0.0
    return abs(value - level) > drift * min(value, level) + spread


def _eagers_move(before: Point, point: Point) -> Iterator[str]:
    """Where eager moved too, the machine or the model has changed, and not only the variant."""
    if before.result.latency and point.result.latency:
        was, now = before.result.latency.eager.median_s, point.result.latency.eager.median_s
        if _latency_moved(point, now, was):
            yield f"eager's latency: {text.duration(now)}, was {text.duration(was)}"


def _start_moved(point: Point, value: float, level: float) -> bool:
    """Two runs differ by more than two variants of one run do, since other builds share the machine."""
    return abs(value - level) > 2 * max(START_NOISE * min(value, level), START_NOISE_S)


class Figure(NamedTuple):
    name: str
    of: Callable[[Result], float | None]
    has_moved: Callable[[Point, float, float], bool]
    is_time: bool = True

    def words(self, value: float | None) -> str:
        return text.duration(value) if self.is_time else text.margin(value)


MARGIN = Figure("margin", lambda result: result.margin, _margin_moved, is_time=False)
LATENCY = Figure("latency", lambda result: result.latency.compiled.median_s if result.latency else None, _latency_moved)
COLD = Figure("cold start", lambda result: result.startup.cold_s if result.startup else None, _start_moved)
WARM = Figure("warm start", lambda result: result.startup.warm_s if result.startup else None, _start_moved)
FIGURES = MARGIN, LATENCY, COLD, WARM


class Move(NamedTuple):
    figure: str
    at: int
    """Which of the points."""
    was: str
    now: str
    worse: bool
    differences: list[str]
    """From the last run that had this figure."""


@dataclass
class Track:
    """One variant on one type of device."""

    points: list[Point]

    @property
    def label(self) -> str:
        last = self.points[-1]
        return f"{last.result.label} on {last.run.device.partition(':')[0]}"

    @cached_property
    def moves(self) -> list[Move]:
        found = [*self._verdict_moves(), *(move for figure in FIGURES for move in self._moves_of(figure))]
        return sorted(found, key=lambda move: move.at)

    def sentence(self, move: Move) -> str:
        point = self.points[move.at]
        return f"{move.figure} moved from {move.was} to {move.now}, first in {point.name} ({text.when(point.run)})"

    def _verdict_moves(self) -> Iterator[Move]:
        for at, (before, point) in enumerate(zip(self.points, self.points[1:], strict=False), 1):
            was, now = (text.verdict_label(each.result) for each in (before, point))
            if was != now:
                yield Move("verdict", at, was, now, now != "qualified", differences(before.run, point.run))

    def _moves_of(self, figure: Figure) -> Iterator[Move]:
        """Against the median since the last move, so that a slow creep shows. Times compare only on one machine."""
        stretches: dict[object, list[tuple[Point, float]]] = {}
        for at, point in enumerate(self.points):
            if (value := figure.of(point.result)) is None:
                continue
            stretch = stretches.setdefault(point.machine if figure.is_time else None, [])
            if stretch and figure.has_moved(point, value, level := statistics.median(each for _, each in stretch)):
                worse, changed = (value > level) == figure.is_time, differences(stretch[-1][0].run, point.run)
                if figure is LATENCY:
                    changed = [*_eagers_move(stretch[-1][0], point), *changed]
                yield Move(figure.name, at, figure.words(level), figure.words(value), worse, changed)
                stretch.clear()
            stretch.append((point, value))


def tracks_of(reports: list[Report], order: Order = "time") -> list[Track]:
    """Those that moved come first. A run that is given twice counts once."""
    newest = max(reports, key=lambda report: max(run.started for run in report.runs))
    ids = [each for run in newest.runs for each in run.collected]
    followed = [baseline.followed(report, ids) for report in reports]
    names = text.model_names([result for report in followed for result in report.results])
    runs: dict[str, tuple[Run, list[Result]]] = {}
    for report in followed:
        for index, run in enumerate(report.runs):
            results = [each for each in report.results if each.run == index and each.verdict is not Verdict.SKIPPED]
            runs.setdefault(run.id, (run, [text.renamed(each, names) for each in results]))
    ordered = list(runs.values())
    if order != "given":
        ordered.sort(key=lambda each: (_version(each[0]) if order == "torch" else [], each[0].started))
    grouped: dict[tuple[str, str], list[tuple[Run, Result]]] = {}
    for run, results in ordered:
        for result in results:
            grouped.setdefault((result.id, run.device.partition(":")[0]), []).append((run, result))
    tracks = [Track(_named(group)) for group in grouped.values() if len(group) > 1]
    if not tracks:
        raise ReportError("no variant is in two of these runs, on one type of device; give the reports of several runs")
    return sorted(tracks, key=lambda track: not track.moves)


def _version(run: Run) -> list[int]:
    return [int(part) for part in re.findall(r"\d{1,9}", (run.environment.torch or "").partition("+")[0])[:3]]


def _named(group: list[tuple[Run, Result]]) -> list[Point]:
    """By what varies among them: the commit, torch's version, or else their number."""
    commits = [(run.environment.commit or "no commit")[:10] for run, _ in group]
    versions = [f"torch {run.environment.torch}" for run, _ in group]
    varying = [each for each in (commits, versions) if len(set(each)) > 1]
    names = [", ".join(each[at] for each in varying) for at in range(len(group))]
    return [
        Point(name if names.count(name) == 1 else f"{name} run {at + 1}".strip(), *group[at])
        for at, name in enumerate(names)
    ]
