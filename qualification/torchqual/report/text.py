"""Figures as words, and the summary rows that every view shares."""

import math
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from torchqual.findings import Caveat, CaveatKind, Status
from torchqual.findings.ids import ACCURACY_CHECKS
from torchqual.report.answers.cures import cure_of
from torchqual.report.answers.variants import Pace, is_unsteady, models_of, pace_of
from torchqual.report.measured import Latency, MetricLimit, Slowdown, WrongKernel
from torchqual.report.model import Report, Result, Run, Verdict
from torchqual.report.verdict import is_excused

NONE = "–"
COLUMNS = ("model", "variant", "verdict", "margin", "speed-up", "cold start", "warm start")
SLOWDOWNS = ("graph break", "recompile", "CUDA graphs refused")
PACES = {Pace.SLOWER: "Slower than eager", Pace.NO_FASTER: "No faster than eager, within the timing noise"}
UNSTEADY = "The timing was unsteady, so a repeat may give a very different speed-up"
ORDER = {"failed": 0, "incomplete": 1, "known failure": 2, "qualified": 3, "skipped": 4}


def number(value: float | None) -> str:
    return NONE if value is None else "∞" if abs(value) > 1e307 else f"{value:.3g}"


def share(value: float | None) -> str:
    if value is None or value > 1e300:
        return number(value)
    if 0 < value < 1e-7:
        return "<0.00001%"
    return f"{value:,.{max(-1 - math.floor(math.log10(value)), 0) if value > 0 else 0}%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str], most: int = 4) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def when(run: Run) -> str:
    return run.started.replace("T", " ").replace("+00:00", " UTC")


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
    if count >= 2**30:
        return f"{count / 2**30:,.2f} GiB"
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def margin(left: float | None) -> str:
    """The share of the nearest limit that is unused."""
    if left is None or left >= 0:
        return NONE if left is None else f"{left:.0%}"
    return "over" if left < -1e6 else f"{1 - left:,.{2 if left > -9 else 0}f}× limit"


def speedup(latency: Latency | None) -> str:
    if latency is None:
        return NONE
    marks = {Pace.FASTER: "", Pace.NO_FASTER: " (within noise)", Pace.SLOWER: " (slower)"}
    return f"{latency.speedup:.2f}×" + (" (unsteady)" if is_unsteady(latency) else marks[pace_of(latency)])


def pace_remark(latency: Latency) -> str | None:
    if is_unsteady(latency):
        return UNSTEADY
    return PACES.get(pace_of(latency))


def model_names(results: list[Result]) -> dict[str, str]:
    """By class. Those that share a name also get their file."""
    classes: dict[str, set[str]] = {}
    for result in results:
        classes.setdefault(result.model, set()).add(result.class_id)
    return {
        each: f"{name} ({each.removesuffix(f'::{name}')})" if len(namesakes) > 1 else name
        for name, namesakes in classes.items()
        for each in namesakes
    }


def renamed(result: Result, names: Mapping[str, str]) -> Result:
    return replace(result, model=names[result.class_id])


def presented(report: Report) -> Report:
    """As every view shows it: with distinct names, and with a caveat that older reports lack."""
    names = model_names(report.results)
    results = [renamed(result, names) for result in report.results]
    for result in results:
        known = any(caveat.kind is CaveatKind.CHECK_DESELECTED for caveat in result.caveats)
        if not known and (left := _accuracy_left_out(result)):
            result.caveats = [*result.caveats, Caveat(CaveatKind.CHECK_DESELECTED, f"left out: {', '.join(left)}")]
    return replace(report, results=results)


def _accuracy_left_out(result: Result) -> list[str]:
    checks = result.checks if result.verdict is Verdict.QUALIFIED else []
    held = (Status.HELD, Status.NOT_MEASURED)
    return [check.name for check in checks if check.name in ACCURACY_CHECKS and check.status not in held]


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


def with_cure(caveat: Caveat) -> str:
    cure = cure_of(caveat.kind)
    return f"{caveat}. Cure: {cure}" if cure else str(caveat)


def caveats_by_kind(report: Report) -> dict[str, list[tuple[Result, Caveat]]]:
    """Of the variants that passed."""
    kinds: dict[str, list[tuple[Result, Caveat]]] = {}
    for result in report.results:
        for caveat in result.caveats if result.verdict is Verdict.QUALIFIED else ():
            kinds.setdefault(caveat.kind, []).append((result, caveat))
    return kinds


def cure_lines(report: Report) -> list[str]:
    """Also for a caveat that --qualify-strict has refused."""
    refused = [each.kind for result in report.results for each in result.caveats if str(each) in (result.reason or "")]
    kinds = dict.fromkeys([*caveats_by_kind(report), *refused])
    return [f"cure for {kind}: {cure}" for kind in kinds if (cure := cure_of(kind))]


def pace_lines(report: Report) -> list[str]:
    passed = [result for result in report.results if result.verdict is Verdict.QUALIFIED]
    named = {
        title: listed(result.label for result in passed if result.latency and pace_remark(result.latency) == title)
        for title in (*PACES.values(), UNSTEADY)
    }
    return [f"{title}: {labels}" for title, labels in named.items() if labels]


def choice_lines(report: Report) -> list[str]:
    rows = [row for model in models_of(report) for row in model.rows]
    beaten = listed(f"{row.result.label} by {row.beaten_by.variant}" for row in rows if row.beaten_by)
    return [*pace_lines(report), *([f"Beaten by another variant: {beaten}"] if beaten else [])]


def _first_ten(lines: list[str]) -> list[str]:
    return lines[:10] + ([f"{len(lines) - 10} more such lines are in the report"] if lines[10:] else [])


def kept_lines(report: Report) -> list[str]:
    """What a pass rests on or left behind, and would otherwise go unnoticed."""
    lines = []
    for result in report.results:
        if result.ties and result.ties.admitted and result.verdict is Verdict.QUALIFIED:
            lines.append(f"{result.label}: {counted(result.ties.admitted, 'near tie')} admitted")
        if result.snapshot:
            lines.append(f"{result.label}: compared with its snapshot from torch {result.snapshot.torch}")
        lines += [f"{result.label}: wrote {path}" for path in result.shipped or ()]
    return _first_ten(lines)


def place(slowdown: Slowdown) -> str:
    return f"{slowdown.file}:{slowdown.line}" if slowdown.file else ""


def slowdown_lines(report: Report) -> list[str]:
    """Each variant's first of each sort, up to ten lines. The page has them all."""
    lines = []
    for result in report.results:
        found = result.slowdowns
        sorts = zip(SLOWDOWNS, (found.graph_breaks, found.recompiles, found.cuda_graphs), strict=True) if found else ()
        for noun, (first, *others) in ((noun, each) for noun, each in sorts if each):
            where, more = f" at {place(first)}" if first.file else "", f" (and {len(others)} more)" if others else ""
            lines.append(f"{noun} in {result.label}{where}: {first.reason[:160]}{more}")
    return _first_ten(lines)


def difference_lines(report: Report) -> list[str]:
    found = dict.fromkeys(each for run in report.runs for each in run.differences or ())
    return [f"Differs from the baseline's environment: {'; '.join(found)}"] if found else []


def overall(report: Report) -> str:
    if report.verdict is not Verdict.QUALIFIED:
        return report.verdict.value
    if any(map(_accuracy_left_out, report.results)):
        return "qualified on the selected checks only"
    return "qualified, with caveats" if caveat_lines(report) else "qualified"


def headline(report: Report) -> str:
    if report.verdict is not Verdict.QUALIFIED:
        return "✗ Failed: do not ship" if report.verdict is Verdict.FAILED else "? Incomplete: not proved"
    if any(map(_accuracy_left_out, report.results)):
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
        speedup(latency),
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
    results = [result for result in report.results if result.verdict is not Verdict.SKIPPED]
    groups: dict[str, list[str]] = {}
    for status in (Status.DESELECTED, Status.SKIPPED, Status.NOT_MEASURED):
        by_check: dict[str, list[str]] = {}
        for result in results:
            for name in dict.fromkeys(check.name for check in result.checks if check.status is status):
                by_check.setdefault(name, []).append(result.label)
        # Where a check was made for some variants, it matters which ones lack it.
        made = {check.name for result in results for check in result.checks if check.status is Status.HELD}
        groups[f"checks {status}"] = [
            f"{name} (for {listed(labels, 2)})" if name in made else name for name, labels in by_check.items()
        ]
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
