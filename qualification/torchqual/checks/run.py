"""One pytest process's view of a run: its tasks, and their outcomes as test results."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import pytest

from torchqual import _torch_internals as internals
from torchqual.checks import collect
from torchqual.checks.progress import Progress
from torchqual.core.runtime import release_memory
from torchqual.harness.candidate import Candidate, aligned_random
from torchqual.harness.declaration import Side, check_declaration
from torchqual.harness.environment import describe_environment, resolve_device
from torchqual.harness.reference import Reference
from torchqual.harness.schedule import Outcome, Scheduler, Task
from torchqual.report import baseline
from torchqual.report.files import write_json
from torchqual.report.record import FAILURES, gather
from torchqual.settings import SETTINGS, STATUS, Settings

RUN = pytest.StashKey["Run"]()
LATENCY_CHECKS = ("eager_latency", "compiled_latency", "speedup_budget")


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.settings: Settings = config.stash[SETTINGS]
        self.device = resolve_device(self.settings.device, self.settings.worker)
        self.options = self._options()
        self.scheduler = Scheduler(
            self.device, self.options, self.settings.timeout, self.settings.cache, Progress(config)
        )
        self.tasks: dict[tuple[str, str], Task] = {}
        self.entries: dict[str, dict[str, Any]] = {}
        self.environment: dict[str, Any] = {}
        self.reported: set[tuple[str, str]] = set()
        self.clock = 0.0
        """What pytest-benchmark reads as the time, since the real times were taken in other processes."""
        self._resident: dict[str, tuple[Any, Side]] = {}

    @staticmethod
    def of(config: pytest.Config) -> "Run":
        if RUN not in config.stash:
            config.stash[RUN] = Run(config)
        return config.stash[RUN]

    def _options(self) -> dict[str, Any]:
        options = {"device": str(self.device), "size": "smoke" if self.device.type == "cpu" else "full"}
        for extra in self.config.hook.pytest_qualify_options(config=self.config, device=str(self.device)):
            options |= extra
        try:
            return json.loads(json.dumps(options | self.settings.options))
        except TypeError as error:
            raise pytest.UsageError(
                f"pytest_qualify_options must return plain data, as children get it: {error}"
            ) from None

    def plan(self, selected: list[pytest.Item]) -> None:
        """Decide what each variant's children must do, and write the plan down for the report."""
        chosen, settings = {item.nodeid for item in selected}, self.settings
        by_class: dict[str, list[pytest.Function]] = {}
        for item in self.config.stash[collect.COLLECTED]:
            by_class.setdefault(item.parent.nodeid, []).append(item)  # type: ignore[union-attr]
        flags = [f"--qualify-device={self.device.type}"] + [
            f"--qualify-option={key}={json.dumps(value)}"
            for key, value in self.options.items()
            if value and key != "device"
        ]
        for items in by_class.values():
            node: Any = items[0].parent
            for name in collect.variant_names(node.obj):
                entry = collect.plan_entry(node, name, items, chosen, flags)
                self.entries[entry["id"]] = entry
                running = [
                    item
                    for item in selected
                    if item.parent.nodeid == node.nodeid and collect.variant_of(item) == name and not _is_skipped(item)
                ]  # type: ignore[union-attr]
                checks = {collect.check_of(item) for item in running}  # type: ignore[arg-type]
                self.tasks[node.nodeid, name] = task = Task(
                    f"{node.name}[{name}]",
                    node.obj,
                    name,
                    *collect.whereabouts(node),
                    shared=settings.work / collect.slug(node.name, node.nodeid),
                    folder=settings.work / entry["slug"],
                    failures=settings.report / FAILURES / entry["slug"],
                    sweep="sweep" in checks,
                    timed=any(
                        item.get_closest_marker("benchmark") and "verdicts" in item.fixturenames for item in running
                    ),  # type: ignore[attr-defined]
                    latency=bool(checks.intersection(LATENCY_CHECKS)) and settings.worker is None,
                )
                task.wanted = bool(running) and not self._lacking(task)
                task.shared.mkdir(parents=True, exist_ok=True)
        for item in selected:
            if (marker := item.get_closest_marker("benchmark")) and "verdicts" in getattr(item, "fixturenames", ()):
                timing = {"timer": self._now, "group": item.parent.name}  # type: ignore[union-attr]
                item.add_marker(pytest.mark.benchmark(**marker.kwargs | timing), append=False)
        self.environment = describe_environment(self.device, self.config.rootpath)
        plan = {"device": str(self.device), "environment": self.environment, "options": self.options}
        write_json(settings.work / "plan.json", plan | {"entries": list(self.entries.values())})

    def _now(self) -> float:
        return self.clock

    def _lacking(self, task: Task) -> str | None:
        needs = collect.declared(task.kind, task.variant).needs
        return needs.lacking(self.device) if needs else None

    def build_all(self) -> int:
        """Returns how many builds shared the machine."""
        tasks = [task for task in self.tasks.values() if task.wanted]
        jobs = self.scheduler.build_all(tasks, self.settings.jobs)
        self.scheduler.progress([], [])
        return jobs

    def outcome(self, task: Task, phase: str) -> Outcome:
        if not (task.folder / f"{phase}.done").exists():
            self.release()
        others = [other for other in self.tasks.values() if other.wanted] if self.settings.worker is not None else []
        return self.scheduler.outcome(task, phase, others)

    def verdicts(self, item: pytest.Function) -> "Verdicts":
        assert item.parent
        name = collect.variant_of(item) or ""
        verdicts = Verdicts(
            self, self.tasks[item.parent.nodeid, name], self.entries[f"{item.parent.nodeid}[{name}]"], item
        )
        if reason := self._lacking(verdicts.task):
            verdicts.end("skipped", reason)
        return verdicts

    def eager(self, item: pytest.Function) -> Any:
        assert item.parent
        task = next(task for (nodeid, _), task in self.tasks.items() if nodeid == item.parent.nodeid)
        return self._keep(item, "eager", task.kind, lambda: self.scheduler.subject(task).side())

    @contextmanager
    def compiled(self, item: pytest.Function) -> Iterator[Any]:
        verdicts = self.verdicts(item)
        verdicts.measured("build", "outputs")  # a build that crashed its child must not be tried in this process
        task = verdicts.task

        def build() -> Side:
            internals.reset_compiler()  # or the variants before this one would use up its recompile limit
            subject = self.scheduler.subject(task)
            example = subject.example(task.folder)
            return Candidate.build(subject.side(), check_declaration(task.kind, task.variant), example).side

        with pytest.MonkeyPatch.context() as patch, aligned_random(Reference.load(task.reference)):
            for variable, value in self.scheduler.environment(task).items():
                patch.setenv(variable, value)
            yield self._keep(item, "compiled", task.label, build)

    def _keep(self, item: pytest.Function, role: str, key: Any, make: Any) -> Any:
        """At most one eager and one compiled model stay in memory, and only until their class is done."""
        if role not in self._resident or self._resident[role][0] != key:
            self._resident.pop(role, None)
            release_memory()
            self._resident[role] = key, make()
            item.parent.addfinalizer(self.release)  # type: ignore[union-attr]
        side = self._resident[role][1]
        side.reset()
        return side.model

    def release(self) -> None:
        if self._resident:
            self._resident.clear()
            release_memory()


@dataclass
class Verdicts:
    """What the children found for one variant, as seen by one test."""

    run: Run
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
                *self._diagnosis(phase, status),
                log=outcome["log"] if raised else "",
            )
        self.measured(phase, key)

    def _diagnosis(self, phase: str, status: str) -> list[str]:
        if (
            not self.run.settings.diagnose
            or phase != "build"
            or status != "failed"
            or self.check == "compiled_code_ran"
        ):
            return []
        outcome = self.run.outcome(self.task, "diagnose")
        return [
            f"diagnosis: {outcome['broke']['message'] if outcome['broke'] else outcome['record']['diagnosis']['summary']}"
        ]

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
        changes = baseline.changes_of(result, self.run.environment, self.run.settings.baseline)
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


def _is_skipped(item: pytest.Item) -> bool:
    """Whether a marker skips it, as far as that shows before it runs."""
    conditional = any(
        condition and not isinstance(condition, str)
        for marker in item.iter_markers("skipif")
        for condition in (*marker.args, marker.kwargs.get("condition"))
    )
    return conditional or item.get_closest_marker("skip") is not None
