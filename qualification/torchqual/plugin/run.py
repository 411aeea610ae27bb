"""One pytest process's view of a run: its tasks, and the models that users' tests get."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pytest

from torchqual._compat.dynamo import reset_compiler
from torchqual._util.devices import release_memory
from torchqual._util.turns import device_lock, kernels_were_timed, sharing_device, turn
from torchqual.declare.declaration import Side, check_declaration
from torchqual.execute.environment import describe_environment, resolve_device
from torchqual.execute.launch import Outcome
from torchqual.execute.schedule import Scheduler
from torchqual.execute.task import Task
from torchqual.plugin import collect
from torchqual.plugin.progress import Progress
from torchqual.plugin.settings import SETTINGS, Settings
from torchqual.plugin.verdicts import Verdicts
from torchqual.record.reference import Reference
from torchqual.report.files import write_json
from torchqual.report.record import FAILURES
from torchqual.runtimes.freshness import never_stale
from torchqual.trial.candidate import Candidate, aligned_random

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
        chosen = {item.nodeid for item in selected}
        by_class: dict[str, list[pytest.Function]] = {}
        for item in self.config.stash[collect.COLLECTED]:
            by_class.setdefault(collect.class_of(item).nodeid, []).append(item)
        flags = [f"--qualify-device={self.device.type}"] + [
            f"--qualify-option={key}={json.dumps(value)}"
            for key, value in self.options.items()
            if value and key != "device"
        ]
        ours = [item for item in selected if isinstance(item, pytest.Function)]
        for items in by_class.values():
            node = collect.class_of(items[0])
            own = [item for item in ours if item.parent and item.parent.nodeid == node.nodeid]
            for name in collect.variant_names(node.obj):
                entry = collect.plan_entry(node, name, items, chosen, flags)
                running = [item for item in own if collect.variant_of(item) == name and not _is_skipped(item)]
                self.entries[entry["id"]] = entry
                self.tasks[node.nodeid, name] = self._task(node, entry, running)
            for item in own:
                if marker := _timing_marker(item):
                    timing = {"timer": self._now, "group": node.name}
                    item.add_marker(pytest.mark.benchmark(**{**marker.kwargs, **timing}), append=False)
        self.environment = describe_environment(self.device, self.config.rootpath, self.settings.report)
        plan = {"device": str(self.device), "environment": self.environment, "options": self.options}
        write_json(self.settings.work / "plan.json", plan | {"entries": list(self.entries.values())})

    def _task(self, node: pytest.Class, entry: dict[str, Any], running: list[pytest.Function]) -> Task:
        settings, checks = self.settings, {collect.check_of(item) for item in running}
        task = Task(
            f"{node.name}[{entry['variant']}]",
            node.obj,
            entry["variant"],
            *collect.whereabouts(node),
            shared=settings.work / collect.slug(node.name, node.nodeid),
            folder=settings.work / entry["slug"],
            failures=settings.report / FAILURES / entry["slug"],
            sweep="sweep" in checks,
            timed=any(map(_timing_marker, running)),
            latency=bool(checks.intersection(LATENCY_CHECKS)) and settings.worker is None,
        )
        task.warm = task.latency or "restart" in checks
        with suppress(TypeError):  # the variant's tests say what is wrong with the declaration
            task.carried = tuple(node.obj.carried_caches) if "carried_cache" in checks else ()
        task.wanted = bool(running) and not self._lacking(task)
        task.shared.mkdir(parents=True, exist_ok=True)
        return task

    def _now(self) -> float:
        return self.clock

    def _lacking(self, task: Task) -> str | None:
        needs = collect.declared(task.kind, task.variant).needs
        return needs.lacking(self.device) if needs else None

    @contextmanager
    def building(self, items: list[pytest.Item]) -> Iterator[int]:
        """Yields how many builds shared the machine. Users' own tests need not wait for other variants' builds."""
        tasks = [task for task in self.tasks.values() if task.wanted]
        with self.scheduler.building(tasks, self.settings.jobs) as jobs:
            if not any("compiled" in getattr(item, "fixturenames", ()) and self._task_of(item) for item in items):
                self.scheduler.finish()
            self.scheduler.progress([], [])
            yield jobs

    @contextmanager
    def running(self, item: pytest.Item) -> Iterator[None]:
        """Waits for what the test needs. That is done before it starts, so that no time limit for tests counts it."""
        task, fixtures = self._task_of(item), getattr(item, "fixturenames", ())
        if self.scheduler.busy:
            if task and task.wanted and not (task.folder / "build.done").exists():
                self.release()
                self.scheduler.await_build(task)
            timing = "benchmark" in fixtures or item.get_closest_marker("benchmark")
            # A test keeps its turn at the device to its end, and so would starve a build that tunes.
            if not task or timing or kernels_were_timed(device_lock(task.folder, self.device)):
                self.scheduler.finish()
            self.scheduler.progress([], [])
        with ExitStack() as stack:
            if task and self.scheduler.busy and "verdicts" not in fixtures:
                stack.enter_context(sharing_device(device_lock(task.folder, self.device)))
                stack.enter_context(turn(alone=False))
            yield

    def _task_of(self, item: pytest.Item) -> Task | None:
        return self.tasks.get((item.parent.nodeid if item.parent else "", collect.variant_of(item) or ""))

    def outcome(self, task: Task, phase: str) -> Outcome:
        if not (task.folder / f"{phase}.done").exists():
            self.release()
        others = [other for other in self.tasks.values() if other.wanted] if self.settings.worker is not None else []
        return self.scheduler.outcome(task, phase, others)

    def verdicts(self, item: pytest.Function) -> Verdicts:
        nodeid, name = collect.class_of(item).nodeid, collect.variant_of(item) or ""
        verdicts = Verdicts(self, self.tasks[nodeid, name], self.entries[f"{nodeid}[{name}]"], item)
        if reason := self._lacking(verdicts.task):
            verdicts.end("skipped", reason)
        return verdicts

    def eager(self, item: pytest.Function) -> Any:
        task = next(task for (nodeid, _), task in self.tasks.items() if nodeid == collect.class_of(item).nodeid)
        return self._keep(item, "eager", task.kind, lambda: self.scheduler.subject(task).side())

    @contextmanager
    def compiled(self, item: pytest.Function) -> Iterator[Any]:
        verdicts = self.verdicts(item)
        verdicts.measured("build", "outputs")  # a build that crashed its child must not be tried in this process
        task, reference = verdicts.task, Reference.load(verdicts.task.reference)

        def build() -> Side:
            reset_compiler()  # or the variants before this one would use up its recompile limit
            subject = reference.settled(self.scheduler.subject(task))
            example = subject.example(task.folder)
            return Candidate.build(subject.side(), check_declaration(task.kind, task.variant), example).side

        with pytest.MonkeyPatch.context() as patch, aligned_random(reference), never_stale(began_empty=task.timed):
            for variable, value in self.scheduler.environment(task).items():
                patch.setenv(variable, value)
            yield self._keep(item, "compiled", task.label, build)

    def _keep(self, item: pytest.Function, role: str, key: Any, make: Any) -> Any:
        """At most one eager and one compiled model stay in memory, and only until their class is done."""
        if role not in self._resident or self._resident[role][0] != key:
            self._resident.pop(role, None)
            release_memory()
            self._resident[role] = key, make()
            collect.class_of(item).addfinalizer(self.release)
        side = self._resident[role][1]
        side.reset()
        return side.model

    def release(self) -> None:
        if self._resident:
            self._resident.clear()
            release_memory()


def _timing_marker(item: pytest.Function) -> pytest.Mark | None:
    """Of a built-in check. A user's own benchmark keeps the real clock."""
    return item.get_closest_marker("benchmark") if "verdicts" in item.fixturenames else None


def _is_skipped(item: pytest.Item) -> bool:
    """Whether a marker skips it, as far as that shows before it runs."""
    conditional = any(
        condition and not isinstance(condition, str)
        for marker in item.iter_markers("skipif")
        for condition in (*marker.args, marker.kwargs.get("condition"))
    )
    return conditional or item.get_closest_marker("skip") is not None
