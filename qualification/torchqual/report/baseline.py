"""What has changed since an earlier report, and which changes are regressions."""

import math
from collections.abc import Iterator, Mapping
from enum import StrEnum, auto

from msgspec.structs import replace

from torchqual.findings import Basis, CheckId, Status
from torchqual.report.answers.environment import differences_from
from torchqual.report.measured import Change, MeanError, MetricLimit, Span
from torchqual.report.model import DeclaredBounds, Environment, Report, Result, Verdict
from torchqual.report.text import metric_limit, metric_number, number

# The mean error, as a share of its limit, may grow by this factor and then this much.
CREEP, CREEP_ALLOWANCE = 1.2, 0.03
# Other inputs, weights or hardware draw other rounding errors.
CREEP_ELSEWHERE = 0.25
# Beyond the quartiles of both runs, since a machine's speed also drifts between runs.
DRIFT_GPU, DRIFT_CPU = 0.1, 0.25


class Topic(StrEnum):
    VERDICT = auto()
    VANISHED = auto()
    LIMIT = auto()
    RANGE = auto()
    PROVENANCE = auto()
    ERROR = auto()
    GRAPHS = auto()
    SPEED = auto()
    METRIC = auto()
    ENVIRONMENT = auto()

    def change(self, text: str, *, worse: bool = True) -> Change:
        return Change(regression=worse, text=text, kind=self.value)


def followed(baseline: Report, ids: list[str]) -> Report:
    """The baseline under today's `ids`: a class that moved to another file is still the same class."""
    earlier = {result.id for result in baseline.results}
    arrived = {each.partition("::")[2]: each for each in ids if each not in earlier}
    moved = {each: arrived.pop(each.partition("::")[2], each) for each in sorted(earlier - set(ids))}
    return replace(baseline, results=[replace(each, id=moved.get(each.id, each.id)) for each in baseline.results])


def vanished(baseline: Report, ids: list[str], results: list[Result]) -> list[str]:
    """What the baseline had, and this run has lost or skips. What is only deselected is still there."""
    by_id, found = {result.id: result for result in results}, []
    for before in followed(baseline, ids).results:
        now = by_id.get(before.id)
        if before.id not in ids:
            found.append(f"{before.id} has vanished")
        elif now and now.verdict is Verdict.SKIPPED:
            if before.verdict is Verdict.QUALIFIED:
                found.append(f"{now.id} was qualified, and is now skipped: {now.reason}")
        elif now:
            held = {check.name for check in before.checks if check.status is Status.HELD}
            found += [
                f"{now.id}: the check {check.name} held, and is now skipped"
                for check in now.checks
                if check.status is Status.SKIPPED and check.name in held
            ]
    return list(dict.fromkeys(found))


def changes_of(result: Result, environment: Environment, baseline: Report) -> list[Change]:
    """One variant against its namesake, from like hardware if the baseline has one."""

    def alike(other: Result) -> bool:
        run = baseline.runs[other.run]
        same_cores = run.device != "cpu" or run.environment.cores == environment.cores
        return run.environment.device_name == environment.device_name and same_cores

    namesakes = [other for other in baseline.results if other.id == result.id]
    if not namesakes:
        return [Topic.VERDICT.change("is new", worse=False)]
    before = max(reversed(namesakes), key=lambda other: (alike(other), other.verdict is Verdict.QUALIFIED))
    drift = DRIFT_CPU if baseline.runs[before.run].device == "cpu" else DRIFT_GPU
    return [
        *_checks(result, before),
        *_limits(result, before),
        *_metrics(result, before),
        *_ranges(result, before),
        *_errors(result, before, alike(before)),
        *_graphs(result, before),
        *_speed(result, before, alike(before), drift),
    ]


def diff(old: Report, new: Report) -> list[Change]:
    """Every change between two reports."""
    ids = [each for run in new.runs for each in run.collected]
    old = followed(old, ids)
    changes = [Topic.VANISHED.change(text) for text in vanished(old, ids, new.results)]
    earlier = {result.id: result.verdict for result in old.results}
    for result in new.results:
        was = earlier.get(result.id)
        if result.verdict not in (was, Verdict.SKIPPED):
            text = f"{result.id}: is {result.verdict}, was {was or 'absent'}"
            changes.append(Topic.VERDICT.change(text, worse=result.verdict is not Verdict.QUALIFIED))
        if was:
            found = changes_of(result, new.runs[result.run].environment, old)
            changes += [replace(change, text=f"{result.id}: {change.text}") for change in found]
    differing = dict.fromkeys(each for run in new.runs for each in differences_from(old, run))
    changes += [Topic.ENVIRONMENT.change(f"environment: {each}", worse=False) for each in differing]
    return changes + [Topic.VERDICT.change(problem) for run in new.runs for problem in run.problems]


def _checks(now: Result, before: Result) -> Iterator[Change]:
    names = {check.name for check in now.checks} | {CheckId.BASELINE, CheckId.KNOWN_FAILURE}
    for name in dict.fromkeys(check.name for check in before.checks):
        if name not in names:
            yield Topic.VANISHED.change(f"the check {name} has vanished")
    if now.output_paths is not None and (lost := sorted(set(before.output_paths or ()) - set(now.output_paths))):
        yield Topic.VANISHED.change(f"outputs have vanished: {', '.join(lost[:5])}")
    if before.kernels and not before.kernels.wrong and now.calls_made == now.calls is not None and not now.kernels:
        yield Topic.VANISHED.change("its kernels were judged, and now are not")
    if now.calls is not None and now.calls < (before.calls or 0):
        yield Topic.VANISHED.change(f"inputs have vanished: {now.calls} calls, was {before.calls}")


def _looseness(result: Result) -> dict[str, tuple[float, object]]:
    """For each declared limit, a number that is larger where it is looser, and the value itself."""

    def of_bounds(
        group: str, bounds: DeclaredBounds | None, absent: float
    ) -> Iterator[tuple[str, tuple[float, object]]]:
        for name in ("mean", "p99", "max", "relative_rms"):
            value = getattr(bounds, name) if bounds else None
            yield f"{group}.{name}", (absent if value is None else value, value)
        mismatches, finite = (bounds.mismatches, bounds.finite) if bounds else (0.0, True)
        yield f"{group}.mismatches", (mismatches, mismatches)
        yield f"{group}.finite", (not finite, finite)

    declared = result.declared
    return {
        "min_speedup": (-(declared.min_speedup or 0), declared.min_speedup),
        "max_warm_start_s": (declared.max_warm_start_s or math.inf, declared.max_warm_start_s),
        "reuses_outputs": (declared.reuses_outputs, declared.reuses_outputs),
        "known_failure": (bool(result.known_failure), result.known_failure),
        **dict(of_bounds("bounds", declared.bounds, math.inf)),
        # No lossy step is the strictest budget.
        **dict(of_bounds("lossy_budget", declared.lossy_budget, math.inf if declared.lossy_budget else 0.0)),
    }


def _limits(now: Result, before: Result) -> Iterator[Change]:
    earlier = _looseness(before)
    for name, (looseness, value) in _looseness(now).items():
        was_loose, was = earlier[name]
        if looseness != was_loose and value != was:
            looser = looseness > was_loose
            text = f"{name} was {'loosened' if looser else 'tightened'} from {was} to {value}"
            yield Topic.LIMIT.change(text, worse=looser)


def _metrics(now: Result, before: Result) -> Iterator[Change]:
    def span(metric: MetricLimit) -> tuple[float, float]:
        return (
            -math.inf if metric.at_least is None else metric.at_least,
            math.inf if metric.at_most is None else metric.at_most,
        )

    ours, theirs = now.declared, before.declared
    groups = [("the metric", ours.metrics, theirs.metrics)]
    if ours.lossy_budget:  # a step that is gone needs no budget
        groups.append(("the lossy budget's", ours.lossy_metrics, theirs.lossy_metrics))
    for what, declared, earlier in groups:
        by_name = {metric.name: metric for metric in declared or ()}
        for was in earlier or ():
            if (metric := by_name.get(was.name)) is None:
                yield Topic.VANISHED.change(f"{what} {was.name} has vanished")
            elif span(metric) != span(was):
                looser = span(metric)[0] < span(was)[0] or span(metric)[1] > span(was)[1]
                how = f"{'loosened' if looser else 'tightened'} from {metric_limit(was)} to {metric_limit(metric)}"
                yield Topic.LIMIT.change(f"{what} {was.name} was {how}", worse=looser)
    values = {metric.name: metric_number(metric.value) for metric in before.metrics or ()}
    for each in now.metrics or ():
        if values.get(each.name) not in (None, value := metric_number(each.value)):
            yield Topic.METRIC.change(f"{each.name}: {value}, was {values[each.name]}", worse=False)


def _ranges(now: Result, before: Result) -> Iterator[Change]:
    if now.ranges is not None and before.ranges:
        yield from _narrowed("the package's range", now.ranges, before.ranges)
    ours, theirs = now.declared.sweep, before.declared.sweep
    if theirs is None:
        return
    if ours is None:
        yield Topic.RANGE.change("the declared sweep has vanished")
        return
    yield from _narrowed("the swept size", ours.sizes, theirs.sizes)
    if theirs.values:
        yield from _narrowed("the swept", {"values": ours.values} if ours.values else {}, {"values": theirs.values})
    if lost := sorted(set(theirs.layouts) - set(ours.layouts)):
        yield Topic.RANGE.change(f"swept layouts have vanished: {', '.join(lost)}")
    for name, count, was in (
        ("examples", ours.examples, theirs.examples),
        ("recompiles", ours.recompiles, theirs.recompiles),
    ):
        if count < was:
            yield Topic.RANGE.change(f"the sweep's budget of {name} was cut from {was} to {count}")


def _narrowed(what: str, now: Mapping[str, Span], before: Mapping[str, Span]) -> Iterator[Change]:
    def top(span: Span) -> float:
        return math.inf if span.greatest is None else span.greatest

    def words(span: Span) -> str:
        return f"{span.least:g} to {top(span):g}" + (f" in steps of {span.step}" if span.step > 1 else "")

    for name, was in before.items():
        if (span := now.get(name)) is None:
            yield Topic.RANGE.change(f"{what} {name} has vanished; it was {words(was)}")
        elif span != was:
            narrower = span.least > was.least or top(span) < top(was) or span.step > was.step
            text = f"{what} {name} was {'narrowed' if narrower else 'widened'} from {words(was)}, to {words(span)}"
            yield Topic.RANGE.change(text, worse=narrower)


def _mean_errors(result: Result) -> dict[tuple[int, int, str], MeanError]:
    errors = [*(output.mean_error() for output in result.outputs or ()), *(result.other_errors or ())]
    return {(error.call, error.repeat, error.path): error for error in errors if error}


def _errors(now: Result, before: Result, alike: bool) -> Iterator[Change]:
    if now.provenance and before.provenance:
        for part in ("weights", "inputs"):
            if getattr(now.provenance, part) != getattr(before.provenance, part):
                alike = False
                yield Topic.PROVENANCE.change(f"the {part} have changed", worse=False)
    earlier, allowance = _mean_errors(before), CREEP_ALLOWANCE if alike else CREEP_ELSEWHERE
    crept = []
    for key, error in _mean_errors(now).items():
        if (old := earlier.get(key)) is None:
            continue
        share, was = error.measured / error.allowed, old.measured / old.allowed
        place = f"call {error.call}, {error.path}"
        if old.basis is Basis.RULE and error.basis is not Basis.RULE:
            crept.append((0.0, Topic.LIMIT.change(f"the check was loosened: {place} is judged without golden")))
        elif old.basis is error.basis and share > CREEP * was + allowance and error.measured > old.measured:
            figures = f"{number(error.measured)} ({share:.0%} of its limit), was {number(old.measured)} ({was:.0%})"
            crept.append((share - was, Topic.ERROR.change(f"error has crept up in {place}: {figures}")))
    yield from (change for _, change in sorted(crept, key=lambda each: -each[0])[:5])


def _graphs(now: Result, before: Result) -> Iterator[Change]:
    ours, theirs = now.evidence, before.evidence
    if now.slowdowns and before.slowdowns:  # torch's own count leaves out branches on data
        breaks, earlier = now.slowdowns.graph_breaks, before.slowdowns.graph_breaks
        count, was = (sum(each.count for each in side) for side in (breaks, earlier))
        new = [each for each in breaks if each.file and each.reason not in {old.reason for old in earlier}]
        if count != was:
            where = f"; a new one is at {new[0].file}:{new[0].line}" if new else ""
            yield Topic.GRAPHS.change(f"graph breaks: {count}, was {was}{where}", worse=count > was)
    elif ours and theirs and ours.graph_breaks != theirs.graph_breaks:
        text = f"graph breaks: {ours.graph_breaks}, was {theirs.graph_breaks}"
        yield Topic.GRAPHS.change(text, worse=ours.graph_breaks > theirs.graph_breaks)
    if ours and theirs and ours.recompiles != theirs.recompiles:
        yield Topic.GRAPHS.change(f"recompiles: {ours.recompiles}, was {theirs.recompiles}", worse=False)


def _speed(now: Result, before: Result, alike: bool, drift: float) -> Iterator[Change]:
    ours, theirs = now.latency, before.latency
    if not (ours and theirs):
        return
    text = f"{ours.speedup:.3g}×, was {theirs.speedup:.3g}×"
    if not alike:
        yield Topic.SPEED.change("timings were not compared: the baseline is from other hardware", worse=False)
    elif ours.span[1] < (1 - drift) * theirs.span[0]:
        yield Topic.SPEED.change(f"the speed-up has fallen by more than the noise: {text}")
    elif (1 - drift) * ours.span[0] > theirs.span[1]:
        yield Topic.SPEED.change(f"the speed-up has risen: {text}", worse=False)
