"""One pytest process's view of a run: its tasks, and the models that users' tests get."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import pytest
import torch

from torchqual._compat.dynamo import reset_compiler
from torchqual._compat.kernels.mapping import mapping_kernels
from torchqual._util.devices import release_memory
from torchqual._util.files import private_folder, write_pickle
from torchqual._util.processes.janitor import start_janitor
from torchqual._util.turns import device_lock, kernels_were_timed, sharing_device, turn
from torchqual.declare.declaration import check_declaration
from torchqual.declare.subject import Side, Subject
from torchqual.execute.children.hosting import declaration_of
from torchqual.execute.executors import ChildExecutor, Executor
from torchqual.execute.job import Folders, Snapshot
from torchqual.execute.result import PhaseResult
from torchqual.execute.schedule import Scheduler
from torchqual.execute.task import Task
from torchqual.findings import Finding, Phase
from torchqual.findings.ids import QUIET_CHECKS, TIMING_CHECKS
from torchqual.plugin import collect
from torchqual.plugin.checklist import CHECKLIST
from torchqual.plugin.environment import child_environment, describe_environment, resolve_device
from torchqual.plugin.plan import PLAN, Entry, Plan
from torchqual.plugin.progress import Progress
from torchqual.plugin.settings import COLLECTED, SETTINGS, Settings
from torchqual.record.reference import Reference
from torchqual.record.replay import with_replay
from torchqual.report.html import import_plots
from torchqual.report.model import Environment
from torchqual.report.secrets import Secrets
from torchqual.runtimes.freshness import never_stale
from torchqual.trial.candidate import Candidate

RUN = pytest.StashKey["Run"]()
EXECUTOR = pytest.StashKey[Executor]()
"""Set it to run the phases elsewhere than in child processes."""


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.settings: Settings = config.stash[SETTINGS]
        self.device = resolve_device(self.settings.device, self.settings.worker)
        self.options = self._options()
        self.secrets = Secrets(self.options)
        children = ChildExecutor(
            self.settings.timeout, child_environment(self.device, self.settings.cache or self.settings.work)
        )
        executor = config.stash.get(EXECUTOR, children)
        self.scheduler = Scheduler(executor, self.device, self.options, self.settings.cache, Progress(config))
        self.tasks: dict[tuple[str, str], Task] = {}
        self.entries: dict[tuple[str, str], Entry] = {}
        self.environment = Environment()
        self.reported: set[tuple[str, Finding]] = set()
        self.clock = 0.0
        """What pytest-benchmark reads as the time, since the real times were taken in other processes."""
        self._resident: dict[str, tuple[object, Side]] = {}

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
        """Decide what each variant's phases must do, and write the plan down for the report."""
        if self.settings.worker is None:
            self.config.add_cleanup(start_janitor(self.settings.work))
        private_folder(self.settings.work)  # it holds inputs, outputs and gradients
        chosen = {item.nodeid for item in selected}
        by_class: dict[str, list[pytest.Function]] = {}
        for item in self.config.stash[COLLECTED]:
            by_class.setdefault(item.stash[collect.CASE].nodeid, []).append(item)
        shown = self.secrets.hide_in(self.options)
        flags = [f"--qualify-device={self.device.type}"] + [
            f"--qualify-option={key}={json.dumps(value)}" for key, value in shown.items() if value and key != "device"
        ]
        flags += ["--qualify-kernels"] if self.settings.kernels else []
        flags += [f"--qualify-snapshot={self.config.option.qualify_snapshot}"] if self.settings.snapshot else []
        for nodeid, items in by_class.items():
            case = items[0].stash[collect.CASE]
            own = [item for item in selected if (its := collect.case_of(item)) and its.nodeid == nodeid]
            for name in collect.variant_names(case.node.obj):
                entry = self.entries[nodeid, name] = collect.plan_entry(case, name, items, chosen, flags)
                running = [item for item in own if collect.variant_of(item) == name and not _is_skipped(item)]
                self.tasks[nodeid, name] = self._task(case, entry, running)
                first = next(item for item in items if collect.check_of(item) and collect.variant_of(item) == name)
                self.tasks[nodeid, name].host = collect.host_of(first)
            for test in own:
                self._use_our_clock(test, case.name)
        self.environment = describe_environment(self.device, self.config.rootpath, self.settings.report)
        plan = Plan(str(self.device), self.environment, self.options, list(self.entries.values()))
        write_pickle(self.settings.work / PLAN, plan)

    def _task(self, case: collect.Case, entry: Entry, running: list[pytest.Item]) -> Task:
        settings, node = self.settings, case.node
        checks = frozenset(check.id for item in running if (check := collect.check_of(item)))
        folders = Folders(
            shared=private_folder(settings.work / collect.slug(case.name, case.nodeid)),
            own=private_folder(settings.work / entry.slug),
            failures=settings.failures / entry.slug,
            memory=settings.failures / f"{entry.slug}-sweep",
        )
        if settings.worker is not None:
            checks -= QUIET_CHECKS
        task = Task(entry.result.label, node.obj, entry.result.variant, collect.location_of(node), folders, checks)
        task.all_kernels, task.profiled = settings.kernels, settings.profile
        if settings.snapshot:
            task.snapshot = Snapshot(settings.snapshot, entry.slug, settings.snapshot_update)
        task.wanted = bool(running) and not self.lacking(task)
        return task

    def _use_our_clock(self, item: pytest.Item, group: str) -> None:
        """A user's own benchmark keeps the real one."""
        check, marker = collect.check_of(item), item.get_closest_marker("benchmark")
        if check and marker and check.id in TIMING_CHECKS:
            timing = {**marker.kwargs, "timer": self._now, "group": group}
            item.add_marker(pytest.mark.benchmark(**timing), append=False)

    def _now(self) -> float:
        return self.clock

    def lacking(self, task: Task) -> str | None:
        needs = collect.declared_variant(task.declared, task.variant).needs
        if self.device.type == "cuda" and (task.ranks or 0) > (
            cards := torch.cuda.device_count() - (self.device.index or 0)
        ):
            return f"needs a GPU for each of its {task.ranks} ranks; this run has {cards}"
        return needs.lacking(self.device) if needs else None

    def unfinished(self, task: Task, result: PhaseResult, phases: tuple[Phase, ...]) -> bool:
        """Whether a selected check of these phases did not reach its end."""
        wanted = {check.id for check in CHECKLIST if check.phases == phases} & task.checks
        return not wanted <= result.completed

    @contextmanager
    def building(self, items: list[pytest.Item]) -> Iterator[int]:
        """Yields how many builds shared the machine. Users' own tests need not wait for other variants' builds."""
        tasks = [task for task in self.tasks.values() if task.wanted]
        with self.scheduler.building(tasks, self.settings.jobs, import_plots) as jobs:
            if not any("compiled" in getattr(item, "fixturenames", ()) and self._task_of(item) for item in items):
                self.scheduler.finish()
            self.scheduler.progress([], [])
            yield jobs

    @contextmanager
    def running(self, item: pytest.Item) -> Iterator[None]:
        """Waits for what the test needs. That is done before it starts, so that no time limit for tests counts it."""
        task = self._task_of(item)
        if self.scheduler.busy:
            if task and task.wanted and not task.has(Phase.BUILD):
                self.release()
                self.scheduler.await_build(task)
            timing = "benchmark" in getattr(item, "fixturenames", ()) or item.get_closest_marker("benchmark")
            # A test keeps its turn at the device to its end, and so would starve a build that tunes.
            if not task or timing or kernels_were_timed(device_lock(task.folders.own, self.device)):
                self.scheduler.finish()
            self.scheduler.progress([], [])
        with ExitStack() as stack:
            if task and self.scheduler.busy and not collect.check_of(item):
                stack.enter_context(sharing_device(device_lock(task.folders.own, self.device)))
                stack.enter_context(turn(alone=False))
            yield

    def _task_of(self, item: pytest.Item) -> Task | None:
        case = collect.case_of(item)
        return self.tasks.get((case.nodeid if case else "", collect.variant_of(item) or ""))

    def result(self, task: Task, phase: Phase) -> PhaseResult:
        if not task.has(phase):
            self.release()
        others = [other for other in self.tasks.values() if other.wanted] if self.settings.worker is not None else []
        return self.scheduler.result(task, phase, others)

    def _subject(self, task: Task, request: pytest.FixtureRequest) -> Subject:
        if (task.ranks or 0) > 1:
            raise pytest.UsageError(
                "`eager` and `compiled` are not available in a class with `ranks`: a test is one process"
            )
        return replace(self.scheduler.subject(task), declared=declaration_of(request) if task.host else task.declared)

    def eager(self, request: pytest.FixtureRequest) -> Any:
        item, case = request.node, request.node.stash[collect.CASE]
        task = next(task for (nodeid, _), task in self.tasks.items() if nodeid == case.nodeid)
        # A fixture's value may be gone once its test has ended.
        return self._keep(item, "eager", item if task.host else case.nodeid, self._subject(task, request).side)

    @contextmanager
    def compiled(self, request: pytest.FixtureRequest) -> Iterator[Any]:
        task = self._task_of(item := request.node)
        assert task
        declared = self._subject(task, request)

        def build() -> Side:
            reset_compiler()  # or the variants before this one would use up its recompile limit
            subject = Reference.load(task.reference).settled(with_replay(declared, task.folders.shared))
            variant, example = check_declaration(task.declared, task.variant), subject.example(task.folders.own)
            return Candidate.build(subject.side(), variant, example, watched=False).side

        with pytest.MonkeyPatch.context() as patch, never_stale(began_empty=task.timed), mapping_kernels():
            for variable, value in self.scheduler.cache_variables(task).items():
                patch.setenv(variable, value)
            yield self._keep(item, "compiled", item if task.host else task.label, build)

    def _keep(self, item: pytest.Function, role: str, key: object, make: Callable[[], Side]) -> Any:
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


def _is_skipped(item: pytest.Item) -> bool:
    """Whether a marker skips it, as far as that shows before it runs."""
    conditional = any(
        condition and not isinstance(condition, str)
        for marker in item.iter_markers("skipif")
        for condition in (*marker.args, marker.kwargs.get("condition"))
    )
    return conditional or item.get_closest_marker("skip") is not None
