"""What the children found for one variant, as the outcome of one test."""

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from torchqual.execute.schedule import Task
from torchqual.plugin import collect
from torchqual.plugin.settings import STATUS
from torchqual.report import baseline
from torchqual.report.files import write_json
from torchqual.report.record import gather

if TYPE_CHECKING:
    from torchqual.plugin.run import Run


@dataclass
class Verdicts:
    run: "Run"
    task: Task
    entry: dict[str, Any]
    item: pytest.Function
    check: str = field(init=False)

    def __post_init__(self) -> None:
        self.check = collect.check_of(self.item)

    def measured(self, phase: str, key: str) -> Any:
        """The figures under `key`. Ends the test if the phase did not get that far."""
        __tracebackhide__ = True
        for step in dict.fromkeys(["build", phase]):
            outcome = self.run.outcome(self.task, step)
            record, broke = outcome["record"], outcome["broke"]
            if record.get("calls_made", 0) < record.get("calls", 0):
                broke = next(each for each in outcome["findings"] if each["check"] == "compiled_code_ran")
            elif (key if step == phase else "outputs") in record:
                continue
            if broke is None:
                self.end("not run", "another check of this variant failed first")
            # One test shows the cause and the log; the others only point at it.
            if broke["status"] != "skipped" and (self.task.label, broke["message"]) in self.run.reported:
                self.end("not run", "the variant broke before this check")
            self.run.reported.add((self.task.label, broke["message"]))
            self.end(broke["status"], broke["message"], log=outcome.get("log", ""))
        return record[key]

    def require(self, phase: str, key: str) -> None:
        __tracebackhide__ = True
        if phase != "build":
            self.measured(phase, key)
        outcome = self.run.outcome(self.task, phase)
        if found := [each for each in outcome["findings"] if each["check"] == self.check]:
            self.run.reported.update((self.task.label, each["message"]) for each in found)
            status = "failed" if any(each["status"] == "failed" for each in found) else "incomplete"
            raised = any(each["message"].startswith("error:") for each in found)
            self.end(
                status,
                *(each["message"] for each in found),
                *([f"replay it with: {self.entry['rerun']}"] if self.check == "sweep" else []),
                *self._diagnosis(phase, status),
                log=outcome["log"] if raised else "",
            )
        self.measured(phase, key)
        if self.check in ("finite", "error") and any(each["check"] == "structure" for each in outcome["findings"]):
            self.end("not run", "an output has another structure than eager's, so its values cannot be compared")

    def _diagnosis(self, phase: str, status: str) -> list[str]:
        if (
            not self.run.settings.diagnose
            or phase != "build"
            or status != "failed"
            or self.check == "compiled_code_ran"
        ):
            return []
        outcome = self.run.outcome(self.task, "diagnose")
        found = outcome["broke"]["message"] if outcome["broke"] else outcome["record"]["diagnosis"]["summary"]
        return [f"diagnosis: {found}"]

    def require_failure(self) -> None:
        __tracebackhide__ = True
        for phase in ["build", *(["warm", *self.task.kind.carried_caches] if self.task.timed else [])]:
            outcome = self.run.outcome(self.task, phase)
            if any(each and each["status"] == "failed" for each in (outcome["broke"], *outcome["findings"])):
                return
            self.measured("build", "outputs")
        if not any(label == self.task.label for label, _ in self.run.reported):
            self.fail(f"known failure: it passes now; remove known_failure={self.entry['known_failure']!r}")

    def require_no_regression(self) -> None:
        __tracebackhide__ = True
        self.measured("build", "outputs")
        if self.task.latency:
            self.run.outcome(self.task, "warm")
        assert self.run.settings.baseline
        result = gather(self.entry, self.task.folder)
        earlier = baseline.followed(self.run.settings.baseline, list(self.run.entries))
        changes = baseline.changes_of(result, self.run.environment, earlier)
        write_json(self.task.folder / "baseline.json", {"record": {"changes": changes}, "notes": []})
        if worse := [f"baseline: {change['text']}" for change in changes if change["regression"]]:
            self.end("failed", *worse)

    def need_quiet_machine(self) -> None:
        if self.run.settings.worker is not None:
            self.end("not measured", "pytest-xdist runs other tests at the same time")

    def publish(self, benchmark: Any, seconds: list[float]) -> None:
        """Hand times that a child took to pytest-benchmark."""
        samples = itertools.cycle(seconds)

        def advance() -> None:
            self.run.clock += next(samples)

        self.run.clock = 0.0
        benchmark.extra_info.update(
            model=self.entry["model"], variant=self.entry["variant"], device=str(self.run.device)
        )
        benchmark.pedantic(advance, rounds=len(seconds))

    def fail(self, message: str) -> NoReturn:
        __tracebackhide__ = True
        self.run.reported.add((self.task.label, message))
        self.end("failed", message)

    def end(self, status: str, *messages: str, log: str = "") -> NoReturn:
        __tracebackhide__ = True
        shown = (
            [*messages[:10], f"and {len(messages) - 11} more", messages[-1]] if len(messages) > 12 else list(messages)
        )
        self.item.stash[STATUS] = {"status": status, "messages": shown, "log": log}
        if status in ("skipped", "not run", "not measured"):
            pytest.skip(shown[0] if status == "skipped" else f"{status}: {shown[0]}")
        if status == "failed" and self.entry["known_failure"] and self.check not in ("known_failure", "baseline"):
            pytest.xfail(f"known failure: {self.entry['known_failure']}")
        text = "\n".join(shown if status == "failed" else [f"incomplete: {message}" for message in shown])
        pytest.fail(f"{text}\n\n--- end of its log ---\n{log}" if log else text, pytrace=False)
