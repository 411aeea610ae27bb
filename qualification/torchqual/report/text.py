"""Figures as words, and the summary rows that every view shares."""

import math

from torchqual.findings import Status
from torchqual.findings.ids import ACCURACY_CHECKS
from torchqual.report.measured import MetricLimit, WrongKernel
from torchqual.report.model import Report, Result, Verdict
from torchqual.report.verdict import is_excused

NONE = "–"
COLUMNS = ("model", "variant", "verdict", "margin", "speed-up", "cold start", "warm start")
ORDER = {"failed": 0, "incomplete": 1, "known failure": 2, "qualified": 3, "skipped": 4}


def number(value: float | None) -> str:
    return NONE if value is None else "∞" if abs(value) > 1e307 else f"{value:.3g}"


def metric_number(value: float) -> str:
    """With enough digits to tell a cosine from 1."""
    if abs(value) > 1e307:
        return "∞" if value > 0 else "−∞"
    nines = -math.floor(math.log10(1 - value)) if 0.9 < value < 1 else 0
    return f"{value:.{min(max(4, nines + 2), 12)}g}"


def metric_limit(metric: MetricLimit) -> str:
    limits = (("at least", metric.at_least), ("at most", metric.at_most))
    return " and ".join(f"{words} {limit:.12g}" for words, limit in limits if limit is not None) or "no limit"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NONE
    if seconds >= 100:
        return f"{seconds:.0f} s"
    scale, unit = next(
        ((scale, unit) for scale, unit in ((1, "s"), (1e-3, "ms")) if seconds >= scale * 0.9995), (1e-6, "µs")
    )
    return f"{seconds / scale:.3g} {unit}"


def size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def margin(left: float | None) -> str:
    """The share of the nearest limit that is unused."""
    if left is None or left >= 0:
        return NONE if left is None else f"{left:.0%}"
    return "over" if left < -1e6 else f"{1 - left:,.{2 if left > -9 else 0}f}× limit"


def shown_margin(result: Result) -> float | None:
    """Room under the error limits means nothing where another check stops the variant."""
    left = result.margin
    return left if result.verdict is Verdict.QUALIFIED or (left is not None and left < 0) else None


def causes(result: Result) -> list[str]:
    """The first message of each check that failed or proved nothing, or else the verdict's reason."""
    stopped = [check for check in result.checks if check.status in (Status.FAILED, Status.INCOMPLETE)]
    return list(
        dict.fromkeys(filter(None, [result.reason, *(check.messages[0] for check in stopped if check.messages)]))
    )


def verdict_label(result: Result) -> str:
    return "known failure" if is_excused(result) else result.verdict.value


def weakened(result: Result) -> str:
    """What follows the verdict of a pass that has caveats."""
    count = len(result.caveats) if result.verdict is Verdict.QUALIFIED else 0
    return f", {count} caveat{'s' if count > 1 else ''}" if count else ""


def caveat_lines(report: Report) -> list[str]:
    passed = [result for result in report.results if result.verdict is Verdict.QUALIFIED]
    return [f"caveat {result.label}: {caveat}" for result in passed for caveat in result.caveats]


def overall(report: Report) -> str:
    weaker = report.verdict is Verdict.QUALIFIED and caveat_lines(report)
    return "qualified, with caveats" if weaker else report.verdict.value


def headline(report: Report) -> str:
    if report.verdict is not Verdict.QUALIFIED:
        return "✗ Failed: do not ship" if report.verdict is Verdict.FAILED else "? Incomplete: not proved"
    checks = [check for result in report.results if result.verdict is Verdict.QUALIFIED for check in result.checks]
    if any(
        check.name in ACCURACY_CHECKS and check.status not in (Status.HELD, Status.NOT_MEASURED) for check in checks
    ):
        return "✓ Qualified on the selected checks only"
    words = "✓ Qualified, with caveats" if caveat_lines(report) else "✓ Qualified: may ship"
    return words + (", but for the known failures" if any(map(is_excused, report.results)) else "")


def worst_first(report: Report) -> list[Result]:
    return sorted(report.results, key=lambda result: ORDER[verdict_label(result)])


def row(result: Result) -> list[str]:
    startup, latency = result.startup, result.latency
    return [
        result.model,
        result.variant,
        verdict_label(result) + weakened(result),
        margin(shown_margin(result)),
        f"{latency.speedup:.2f}×" if latency else NONE,
        duration(startup.cold_s if startup else None),
        duration(startup.warm_s if startup else None),
    ]


def speaks_for(report: Report) -> list[str]:
    """One line for each kind of machine in the report."""
    lines = []
    for run in report.runs:
        facts, on_cpu = run.environment, run.device == "cpu"
        if facts.device_name:
            named = (("torch", facts.torch), ("Triton", facts.triton), ("driver", facts.driver))
            versions = [f"{name} {version}" for name, version in named if version]
            device = f"{'CPU only' if on_cpu else run.device}: {facts.device_name}"
            lines.append(", ".join([device, *versions]) + (". It says nothing about a GPU." if on_cpu else ""))
    return list(dict.fromkeys(lines))


def left_out(report: Report) -> list[str]:
    """What was deselected or could not be measured."""
    checks = [check for result in report.results if result.verdict is not Verdict.SKIPPED for check in result.checks]
    groups = {
        f"checks {status}": [check.name for check in checks if check.status is status]
        for status in (Status.DESELECTED, Status.SKIPPED, Status.NOT_MEASURED)
    }
    groups["shards run"] = [f"{run.shard[0]}/{run.shard[1]}" for run in report.runs if run.shard]
    groups["variants deselected"] = [each.split("::", 1)[-1] for each in report.deselected]
    return [f"{title}: {', '.join(dict.fromkeys(names))}" for title, names in groups.items() if names]


def kernel_fault(kernel: WrongKernel) -> str:
    if not (limit := kernel.limit):
        return kernel.mismatch or ""
    if limit.measured > 1e307:
        return f"it gives NaN or infinity, or leaves memory unwritten, at {limit.where}"
    if limit.statistic == "gain":
        return f"the scale is off by {100 * limit.measured:.3g}%, allowed {100 * limit.allowed:.3g}%"
    if limit.statistic == "max":
        return f"an element is off by {limit.measured:.3g} at {limit.where}, allowed {limit.allowed:.3g}"
    return f"the mean error is {limit.measured:.3g}, allowed {limit.allowed:.3g}"
