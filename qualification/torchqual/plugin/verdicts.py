"""What the phases found for one variant, as the outcome of one test."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import pytest

from torchqual.execute.result import PhaseResult
from torchqual.execute.task import Task
from torchqual.findings import Check, CheckId, Finding, Kind, Phase, Status
from torchqual.findings.ids import QUIET_CHECKS
from torchqual.judge import Judgement
from torchqual.judge.kernels import NOT_JUDGED
from torchqual.plugin import collect
from torchqual.plugin.checklist import TIMES, Review
from torchqual.plugin.plan import Entry
from torchqual.plugin.run import Run
from torchqual.plugin.settings import ENDING, Ending
from torchqual.report import baseline
from torchqual.report.measured import Measured
from torchqual.report.terminal import printable

MOST_SHOWN = 10


@dataclass
class Verdicts:
    run: Run
    task: Task
    entry: Entry
    item: pytest.Function

    @classmethod
    def of(cls, item: pytest.Function) -> "Verdicts":
        run, key = Run.of(item.config), (item.stash[collect.CASE].nodeid, collect.variant_of(item) or "")
        verdicts = cls(run, run.tasks[key], run.entries[key], item)
        if reason := run.lacking(verdicts.task):
            verdicts._end(Status.SKIPPED, [reason])
        return verdicts

    def require(self, check: Check[Any], benchmark: Any = None) -> None:
        """Ends the test unless the check ran to its end and found nothing."""
        __tracebackhide__ = True
        if check.id in QUIET_CHECKS and self.run.settings.worker is not None:
            self._end(Status.NOT_MEASURED, ["pytest-xdist runs other tests at the same time"])
        if Phase.REVIEW in check.phases:
            self._review(check)
            return
        if Phase.BUILD not in check.phases:
            self.require_build()
        for phase in self.task.carried if check.id is CheckId.CARRIED_CACHE else check.phases:
            result = self.run.result(self.task, phase)
            if benchmark is not None and (seconds := TIMES[check.id](result.measured)):
                self._publish(benchmark, seconds)
            self._require_in(result, check)
            if check.id is CheckId.KERNELS and result.measured.kernels is None:
                self._end(Status.NOT_MEASURED, [NOT_JUDGED])

    def require_build(self) -> None:
        __tracebackhide__ = True
        if not (result := self.run.result(self.task, Phase.BUILD)).made_all_calls:
            self._stop_short(result)

    def _require_in(self, result: PhaseResult, check: Check[Any]) -> None:
        __tracebackhide__ = True
        if found := [finding for finding in result.findings if finding.check is check.id]:
            raised = any(finding.kind is Kind.ERROR for finding in found)
            self._report(found, self._advice(check, found), log=result.log if raised else "")
        if check.id not in result.completed:
            self._stop_short(result)
        # A breakdown after the last check has no test of its own.
        if (
            result.breakdown
            and not self.run.unfinished(self.task, result, check.phases)
            and self._is_news(result.breakdown)
        ):
            self._report([result.breakdown], log=result.log)

    def _stop_short(self, result: PhaseResult) -> NoReturn:
        """One test shows the cause and the log; the others only point at it."""
        __tracebackhide__ = True
        cause = result.breakdown or next((each for each in result.findings if each.kind is Kind.ERROR), None)
        if cause is None:
            self._end(Status.NOT_RUN, ["another check of this variant failed first"])
        if cause.status is Status.SKIPPED:
            self._end(Status.SKIPPED, [cause.text])
        if not self._is_news(cause):
            self._end(Status.NOT_RUN, ["the variant broke before this check"])
        self._report([cause], log=result.log)

    def _is_news(self, finding: Finding) -> bool:
        return (self.entry.result.id, finding) not in self.run.reported

    def _advice(self, check: Check[Any], found: list[Finding]) -> list[str]:
        if check.id is CheckId.SWEEP:
            return [f"replay it with: {self.entry.result.rerun}"]
        wrong = any(finding.failed for finding in found) and check.id is not CheckId.COMPILED_CODE_RAN
        if not (self.run.settings.diagnose and wrong and Phase.BUILD in check.phases):
            return []
        result = self.run.result(self.task, Phase.DIAGNOSE)
        diagnosis = result.measured.diagnosis
        return [f"diagnosis: {diagnosis.summary if diagnosis else result.breakdown or '; '.join(result.notes)}"]

    def _review(self, check: Check[Review]) -> None:
        __tracebackhide__ = True
        built = self.run.result(self.task, Phase.BUILD)
        if check.id is CheckId.BASELINE or not any(finding.failed for finding in built.stopped):
            self.require_build()
        later = [*self.task.carried, *([Phase.WARM] if self.task.warm else [])] if built.made_all_calls else []
        phases = [built, *(self.run.result(self.task, phase) for phase in later)]
        result = self.entry.gather(self.run.settings)
        if check.id is CheckId.BASELINE and self.run.settings.baseline:
            earlier = baseline.followed(
                self.run.settings.baseline, [each.result.id for each in self.run.entries.values()]
            )
            result.changes = baseline.changes_of(result, self.run.environment, earlier)
            PhaseResult(measured=Measured(changes=result.changes)).keep(self.task.folders.own, Phase.REVIEW)
        judgement = Judgement()
        judgement.run(check, Review(result, [finding for each in phases for finding in each.stopped]))
        if judgement.findings:
            self._report(judgement.findings, excusable=False)

    def _publish(self, benchmark: Any, seconds: list[float]) -> None:
        """Hand times that a child took to pytest-benchmark."""
        samples = itertools.cycle(seconds)

        def advance() -> None:
            self.run.clock += next(samples)

        self.run.clock = 0.0
        result = self.entry.result
        benchmark.extra_info.update(model=result.model, variant=result.variant, device=str(self.run.device))
        benchmark.pedantic(advance, rounds=len(seconds))

    def _report(
        self, found: list[Finding], advice: Sequence[str] = (), *, log: str = "", excusable: bool = True
    ) -> NoReturn:
        __tracebackhide__ = True
        self.run.reported.update((self.entry.result.id, finding) for finding in found)
        shown = sorted(found, key=lambda finding: not finding.failed)[:MOST_SHOWN]
        more = [f"and {len(found) - len(shown)} more"] if len(found) > len(shown) else []
        self._end(shown[0].status, [*map(str, shown), *more, *advice], shown, log, excusable=excusable)

    def _end(
        self,
        status: Status,
        messages: list[str],
        found: Sequence[Finding] = (),
        log: str = "",
        *,
        excusable: bool = True,
    ) -> NoReturn:
        __tracebackhide__ = True
        hide = self.run.secrets.hide
        messages, log = [hide(message) for message in messages], hide(log)
        self.item.stash[ENDING] = Ending(status, messages, [replace(each, text=hide(each.text)) for each in found], log)
        messages, log = [_inert(message) for message in messages], _inert(log)
        if status in (Status.SKIPPED, Status.NOT_RUN, Status.NOT_MEASURED):
            pytest.skip(messages[0] if status is Status.SKIPPED else f"{status}: {messages[0]}")
        if status is Status.FAILED and excusable and self.entry.result.known_failure:
            pytest.xfail(f"known failure: {self.entry.result.known_failure}")
        text = "\n".join(messages if status is Status.FAILED else [f"incomplete: {message}" for message in messages])
        pytest.fail(f"{text}\n\n--- end of its log ---\n{log}" if log else text, pytrace=False)


def _inert(words: str) -> str:
    """No control character reaches the terminal."""
    return "\n".join(map(printable, words.expandtabs().splitlines()))
