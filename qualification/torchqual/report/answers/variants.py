"""Which variant: those of one model side by side, and which of them another beats."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from torchqual.report.measured import Latency, MetricValue, Timing, loss_of
from torchqual.report.model import Report, Result, Verdict

# Differences below these shares are taken for noise. A start is timed once, beside other builds.
START_NOISE, START_NOISE_S = 0.25, 0.5
LOSS_NOISE, SIZE_NOISE, LATENCY_NOISE = 0.1, 0.05, 0.02
UNSTEADY = 1.3
"""The ratio between the ends of a speed-up's interval."""


class Pace(StrEnum):
    FASTER = "faster"
    NO_FASTER = "no faster"
    SLOWER = "slower"


def pace_of(latency: Latency) -> Pace:
    """By a signed-rank test at 95% on the passes that the sides made in turns, and only if a repeat would agree.

    Among the least number of rounds, a test of signs alone would let one disturbed round outvote all the others.
    """
    pairs = zip(latency.eager.samples_s, latency.compiled.samples_s, strict=False)
    savings = sorted((eager - ours for eager, ours in pairs if eager != ours), key=abs)
    ranks = [math.copysign(rank, saving) for rank, saving in enumerate(savings, 1)]
    lead, chance = sum(ranks), 1.96 * math.hypot(*ranks)
    drift = latency.speedup / (1 + LATENCY_NOISE), latency.speedup / (1 - LATENCY_NOISE)
    low, high = latency.speedup_interval or drift
    if lead > chance and low > 1:
        return Pace.FASTER
    return Pace.SLOWER if lead < -chance and high < 1 else Pace.NO_FASTER


def is_unsteady(latency: Latency) -> bool:
    low, high = latency.speedup_interval or (1, 1)
    return high > UNSTEADY * low


class Cost(NamedTuple):
    """Less is better. Two costs differ only if their ranges are apart."""

    low: float
    high: float

    @classmethod
    def around(cls, value: float, share: float, least: float = 0.0) -> "Cost":
        half = max(abs(value) * share, least) / 2 if abs(value) < 1e307 else 0.0
        return cls(value - half, value + half)


@dataclass
class Row:
    result: Result
    beaten_by: Result | None = None

    @cached_property
    def loss(self) -> float | None:
        """A report from before that field has the outputs' own figures."""
        result = self.result
        is_older = result.loss is None and result.slowdowns is None and result.verdict is Verdict.QUALIFIED
        return loss_of(result.compared) if is_older else result.loss

    @property
    def time_share(self) -> float | None:
        """Of eager's beside it. Variants are timed in different processes, and a machine's speed drifts."""
        latency = self.result.latency
        return 1 / latency.speedup if latency and latency.speedup else None

    @property
    def size(self) -> int | None:
        """What has to be shipped: the packages with their weights files, or else the weights."""
        files = self.result.provenance
        if not (files and files.packages) or files.weights_files is None:
            return self.result.weight_bytes
        return sum(each.size or 0 for each in (*files.packages, *files.weights_files))

    @cached_property
    def costs(self) -> dict[str, Cost]:
        result, costs = self.result, {}
        if self.loss is not None:
            costs["loss"] = Cost.around(self.loss, LOSS_NOISE)
        if self.size:
            costs["size"] = Cost.around(self.size, SIZE_NOISE)
        if result.latency and not is_unsteady(result.latency):
            timing = result.latency.compiled
            # As wide as the notch of a box plot: two medians differ if their notches are apart.
            spread = 3.16 * timing.iqr_s / math.sqrt(len(timing.samples_s)) / (result.latency.eager.median_s or 1)
            costs["latency"] = Cost.around(self.time_share or 0, LATENCY_NOISE, spread)
            if result.latency.memory_counted:
                costs["memory"] = Cost.around(timing.peak_bytes, SIZE_NOISE)
        if result.startup:
            costs["cold"] = Cost.around(result.startup.cold_s, START_NOISE, START_NOISE_S)
            costs["warm"] = Cost.around(result.startup.warm_s, START_NOISE, START_NOISE_S)
        return costs | {f"metric {metric.name}": _metric_cost(metric) for metric in result.metrics or ()}

    def beats(self, other: "Row") -> bool:
        """Nothing is beaten by a variant that proved less, or before both have been timed steadily."""
        ours, theirs = ({each.kind for each in row.result.caveats if each.about_accuracy} for row in (self, other))
        shared = self.costs.keys() & other.costs.keys()
        # A lossy step may be there only to save space.
        needed = {"latency", "loss", "size"} if other.result.declared.lossy_budget else {"latency", "loss"}
        if self.result.verdict is not Verdict.QUALIFIED or ours - theirs or not needed <= shared:
            return False
        better = {name for name in shared if self.costs[name].high < other.costs[name].low}
        if any(other.costs[name].high < self.costs[name].low for name in shared):
            return False
        return bool(better - {"latency"}) or ("latency" in better and self._stays_ahead_of(other))

    def _stays_ahead_of(self, other: "Row") -> bool:
        """In a repeat of both timings."""
        ours, theirs = (row.result.latency and row.result.latency.speedup_interval for row in (self, other))
        return not (ours and theirs) or min(ours) > max(theirs)


def _metric_cost(metric: MetricValue) -> Cost:
    """A difference counts if it is a tenth of the way to the limit. Without one limit, neither way is better."""
    limits = [limit for limit in (metric.at_least, metric.at_most) if limit is not None]
    if len(limits) != 1:
        return Cost(-math.inf, math.inf)
    room = abs(metric.value - limits[0])
    return Cost.around(metric.value if metric.at_least is None else -metric.value, 0, LOSS_NOISE * room)


@dataclass
class Model:
    """One class on one kind of machine."""

    rows: list[Row]

    @property
    def first(self) -> Result:
        return self.rows[0].result

    @property
    def eager(self) -> list[Timing]:
        """Beside each variant, the quickest first."""
        timed = filter(None, (row.result.latency for row in self.rows))
        return sorted((latency.eager for latency in timed), key=lambda timing: timing.median_s)


def models_of(report: Report) -> Iterator[Model]:
    groups: dict[tuple[str, str | None], list[Row]] = {}
    for result in report.results:
        if result.verdict is not Verdict.SKIPPED:
            key = result.class_id, report.runs[result.run].environment.device_name
            groups.setdefault(key, []).append(Row(result))
    for rows in groups.values():
        timed = [row for row in rows if "latency" in row.costs and row.result.verdict is Verdict.QUALIFIED]
        timed.sort(key=lambda row: row.costs["latency"].high)
        for row in timed:
            rivals = (other for other in timed if other.result.id != row.result.id and other.beats(row))
            row.beaten_by = next((other.result for other in rivals), None)
        yield Model(rows)
