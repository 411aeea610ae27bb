"""Verdicts from checks, a run's verdict from its results, and one report from several."""

import json
import shlex
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from torchqual.findings import Caveat, CheckId, Finding, Status
from torchqual.findings.ids import ACCURACY_CHECKS
from torchqual.report.model import CheckResult, Environment, Report, Result, Run, Verdict
from torchqual.report.secrets import Secrets

_NEVER_EXCUSED = (CheckId.KNOWN_FAILURE, CheckId.BASELINE)


def verdict_of(
    checks: list[CheckResult],
    *,
    known_failure: bool = False,
    unreported: Sequence[Finding] = (),
    disqualifying: Sequence[Caveat] = (),
) -> tuple[Verdict, str | None]:
    """`unreported` are the failures of accuracy checks whose tests were left out."""

    def reasons(status: Status) -> list[str]:
        found = [check for check in checks if check.status is status]
        return [next(iter(check.messages), f"the check {check.name} did not run") for check in found]

    own = [check for check in checks if not check.shared]
    failed, incomplete = reasons(Status.FAILED) + list(map(str, unreported)), reasons(Status.INCOMPLETE)
    # A known failure is excused, and must not take along what could not be proved.
    if failed and not (known_failure and incomplete):
        return Verdict.FAILED, failed[0]
    if unproved := incomplete + reasons(Status.NOT_RUN):
        return Verdict.INCOMPLETE, unproved[0]
    skipped = [check for check in own if check.status is Status.SKIPPED]
    if not any(check.status is Status.HELD for check in own):
        return (Verdict.SKIPPED, skipped[0].messages[0]) if skipped else (Verdict.INCOMPLETE, "no check ran")
    for check in skipped:
        if check.name in ACCURACY_CHECKS:
            return Verdict.INCOMPLETE, f"the accuracy check {check.name} was skipped: {check.messages[0]}"
    if disqualifying:
        return Verdict.INCOMPLETE, f"--qualify-strict refuses this caveat without --qualify-allow: {disqualifying[0]}"
    return Verdict.QUALIFIED, None


def is_excused(result: Result) -> bool:
    """A declared known failure, which still fails, and has not regressed."""
    blamed = any(
        check.status is Status.FAILED and (check.shared or check.name in _NEVER_EXCUSED) for check in result.checks
    )
    return bool(result.known_failure) and result.verdict is Verdict.FAILED and not blamed


def new_run(command: Sequence[str], problems: list[str]) -> Run:
    """A run that has measured nothing yet."""
    return Run(
        id=uuid.uuid4().hex,
        device="cpu",
        environment=Environment(),
        options={},
        command=shlex.join(map(Secrets().hide, command)),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        duration_s=0.0,
        jobs=1,
        shard=None,
        collected=[],
        problems=problems,
        regressions=[],
    )


def assemble(runs: list[Run], results: list[Result], *, merged: bool = False) -> Report:
    problems = [problem for run in runs for problem in run.problems] + (_missing_shards(runs) if merged else [])
    regressions = [regression for run in runs for regression in run.regressions]
    verdicts = {result.verdict for result in results if not is_excused(result)}
    if not problems and verdicts <= {Verdict.SKIPPED}:
        problems.append("no variant was qualified, so nothing was proved")
    if Verdict.FAILED in verdicts or regressions:
        verdict = Verdict.FAILED
    elif Verdict.INCOMPLETE in verdicts or problems:
        verdict = Verdict.INCOMPLETE
    else:
        verdict = Verdict.QUALIFIED
    return Report(
        format=1,
        verdict=verdict,
        device=next((run.device for run in runs if run.device != "cpu"), "cpu"),
        reasons=list(dict.fromkeys(regressions + problems)),
        deselected=sorted({each for run in runs for each in run.collected} - {result.id for result in results}),
        runs=runs,
        results=results,
    )


def merge(reports: list[Report]) -> Report:
    """Every result is kept, so a later pass never hides an earlier failure. A run given twice counts once."""
    runs: list[Run] = []
    results: list[Result] = []
    for report in reports:
        for index, run in enumerate(report.runs):
            if all(run.id != known.id for known in runs):
                results += [replace(result, run=len(runs)) for result in report.results if result.run == index]
                runs.append(run)
    return assemble(runs, results, merged=True)


def _missing_shards(runs: list[Run]) -> list[str]:
    """Shards belong together if they split the same variants alike, with one commit, options and kind of device."""
    groups: dict[tuple[int, str, str], set[int]] = {}
    for run in runs:
        if run.shard:
            index, count = run.shard
            alike = [sorted(run.collected), run.environment.commit, run.options | {"device": None}]
            key = count, run.device.split(":")[0], json.dumps(alike, sort_keys=True)
            groups.setdefault(key, set()).add(index)
    hint = "; shards with other variants, options or commits do not count" if len(groups) > 1 else ""
    return [
        f"shard {index}/{count} on {device} is missing{hint}"
        for (count, device, _), seen in groups.items()
        for index in range(1, min(count, 1000) + 1)
        if index not in seen
    ]
