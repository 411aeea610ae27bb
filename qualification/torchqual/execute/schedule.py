"""Runs each phase of each variant once, and keeps its result on disk."""

import functools
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from filelock import FileLock, Timeout

from torchqual._compat.inductor import changed_settings
from torchqual._compat.settings import read_settings
from torchqual._util.devices import frozen_heap
from torchqual._util.errors import first_line
from torchqual._util.files import private_folder
from torchqual._util.limits import available_bytes, usable_cores
from torchqual._util.processes import log_tail
from torchqual.declare.subject import Subject
from torchqual.execute.caches import add_to_cache, carried_cache
from torchqual.execute.executors import Executor, stage_of
from torchqual.execute.job import Job
from torchqual.execute.order import Build, Starts, longest_first, recorded_by_children
from torchqual.execute.pool import Pool, Work
from torchqual.execute.references import record_references
from torchqual.execute.result import PhaseResult
from torchqual.execute.task import Task, child_bytes
from torchqual.findings import Phase
from torchqual.runtimes import new_runtimes

GIB = 2**30
TUNING_JOBS = 3
"""The cores that a build keeps busy while it autotunes on empty caches."""


@dataclass
class Scheduler:
    executor: Executor
    device: torch.device
    options: dict[str, Any]
    cache: Path | None
    progress: Callable[[list[str], list[str]], None]
    """Takes lines for what has just ended, and for what is running."""
    settings: bytes = field(default_factory=lambda: cloudpickle.dumps((read_settings(), changed_settings())))
    _pool: Pool | None = None
    _crowded: list[tuple[Task, tuple[Phase, ...]]] = field(default_factory=list)

    def subject(self, task: Task) -> Subject:
        return Subject(task.declared, self.device, self.options)

    def cache_variables(self, task: Task, phase: Phase = Phase.BUILD) -> dict[str, str]:
        """A timed variant has caches of its own, which start empty."""
        folder: Path | None = task.folders.own / ("cache" if phase in (Phase.BUILD, Phase.WARM) else f"cache-{phase}")
        if not task.timed and phase is Phase.BUILD:
            folder = self.cache
        return {
            name: value for each in new_runtimes() if folder for name, value in each.cache_variables(folder).items()
        }

    @contextmanager
    def building(
        self, tasks: list[Task], jobs: int | None, meanwhile: Callable[[], None] = lambda: None
    ) -> Iterator[int]:
        """Starts the builds side by side, longest first, calls `meanwhile`, and yields how many run at once, at most.

        Unless something is timed, the last builds may then be running still: see `await_build` and `finish`.
        """
        untimed = [task for task in tasks if not (task.timed or task.records_in_a_child)]
        with (
            self.executor.preparing_for_many(self.cache_variables(untimed[0])) if untimed else nullcontext(),
            Pool(jobs or default_jobs(self.device), _free_bytes(self.device), self.progress) as pool,
        ):
            self._pool = pool
            try:
                with frozen_heap():
                    builds = self._start_builds(tasks, pool)
                    if builds:
                        meanwhile()
                if any(task.timed for task in tasks):
                    self._start_warm(builds, pool)
                    self.finish()
                pool.drain(until=lambda: pool.has_spare)
                yield max(pool.most, 1)
            finally:
                self._pool = None

    @property
    def busy(self) -> bool:
        return self._pool is not None

    def await_build(self, task: Task) -> None:
        if self._pool:
            self._pool.drain(until=lambda: task.has(Phase.BUILD))
            if not (task.has(Phase.BUILD) and self._pool.busy):
                self.finish()

    def finish(self) -> None:
        if self._pool:
            self._settle(self._pool)
            self._pool = None

    def result(self, task: Task, phase: Phase, others: Iterable[Task] = ()) -> PhaseResult:
        """While another pytest-xdist worker has this task, the time goes into building `others`."""
        if not task.has(phase):
            self.finish()
        for other in others:
            if self._attempt(task, phase, timeout=0):
                break
            self._attempt(other, Phase.BUILD, timeout=0)
        self._attempt(task, phase, timeout=-1)
        result = PhaseResult.kept(task.folders.own, phase)
        assert result
        return result

    def _start_builds(self, tasks: list[Task], pool: Pool) -> list[Build]:
        ordered = longest_first(tasks)
        starts = Starts(pool, lambda task: self._submit(pool, task, Phase.BUILD, *task.carried))

        def record_ahead(first: Task, work: Work) -> None:
            self._run(first, Phase.REFERENCE, work)
            if len(tasks) <= pool.jobs:  # or a short build would take a longer one's place
                for task in ordered:
                    if task.folders.shared == first.folders.shared and task.is_recorded:
                        starts.offer(task)

        for task in tasks:
            shutil.rmtree(task.folders.failures, ignore_errors=True)  # of an earlier run
        for task in recorded_by_children(ordered, pool.jobs):
            pool.submit(functools.partial(record_ahead, task), 0, jobs=0)
        for number, task in enumerate(ordered):
            build = None
            if not task.is_recorded:
                pool.show(f"{task.label}: running eager and golden")
                if number == 0 and pool.jobs > 1 and task.may_start_ahead:
                    build = self._start_ahead(task, pool)
                if not build:
                    self._prepare(task, pool)
            if build or not task.has(Phase.BUILD):
                starts.offer(task, build)
        return starts.start_the_rest()

    def _start_ahead(self, task: Task, pool: Pool) -> Future[None] | None:
        """Records the references while the build runs. None if that had to be called off."""
        build = self._submit(pool, task, Phase.BUILD, *task.carried, ahead=True)
        stopped = record_references(task, self.subject(task), pool)
        if not (stopped or pool.called_off):
            pool.confirm(task.need)
            return build
        pool.call_off()
        pool.drain(until=build.done)
        for crowded in [each for each in self._crowded if each[0] is task]:
            self._crowded.remove(crowded)
        self._forget(task, (Phase.BUILD,))
        if stopped:
            stopped.keep(task.folders.own, Phase.BUILD)
        return None

    def _start_warm(self, builds: list[Build], pool: Pool) -> None:
        """Each once its build is done and every other has started. One with a budget is left to run alone."""
        waiting = [(task, build) for task, build in builds if task.warm and task.declared.max_warm_start_s is None]
        crowded_out = []
        while waiting:
            pool.drain(until=lambda: pool.all_started and any(build.done() for _, build in waiting))
            task, _ = waiting.pop(next(index for index, (_, build) in enumerate(waiting) if build.done()))
            if any(task is other for other, _ in self._crowded):
                crowded_out.append(task)
            else:
                self._submit(pool, task, Phase.WARM)
        self._settle(pool)
        for task in crowded_out:
            self._submit(pool, task, Phase.WARM)

    def _attempt(self, task: Task, phase: Phase, timeout: float) -> bool:
        if not task.has(phase):
            with suppress(Timeout), FileLock(task.folders.own / "lock", timeout=timeout):
                self._prepare(task)
                if not task.has(phase):
                    with Pool(1, 0, self.progress) as pool:
                        pool.submit(lambda work: self._keep(task, phase, self._run(task, phase, work)), 0)
                        pool.drain()
        return task.has(phase)

    def _prepare(self, task: Task, pool: Pool | None = None) -> None:
        if not task.has(Phase.BUILD):
            shutil.rmtree(task.folders.failures, ignore_errors=True)  # of an earlier run
            if task.records_in_a_child:
                stopped = self._record_in_child(task, pool)
            else:
                stopped = record_references(task, self.subject(task), pool)
            if stopped:
                stopped.keep(task.folders.own, Phase.BUILD)

    def _record_in_child(self, task: Task, pool: Pool | None) -> PhaseResult | None:
        """Beside the running builds, and again without them if memory ran out, which may have cost the golden."""
        results: list[PhaseResult] = []
        with FileLock(task.folders.shared / "lock"):
            while not task.reference.exists() and not (results and results[-1].stopped):
                crowded = bool(pool and pool.busy)
                with Pool(1, 0, self.progress) as own:
                    own.submit(lambda work: results.append(self._run(task, Phase.REFERENCE, work)), 0)
                    own.drain()
                if not (pool and crowded and results[-1].short_of_memory):
                    break
                pool.drain()
                results.clear()
                for stale in (*task.folders.shared.rglob(task.reference.name), *task.folders.own.rglob("reference.*")):
                    stale.unlink()
        return results[-1] if results and results[-1].stopped else None

    def _submit(self, pool: Pool, task: Task, *phases: Phase, ahead: bool = False) -> Future[None]:
        def run(work: Work) -> None:
            for index, phase in enumerate(phases):
                if phase is not Phase.BUILD and not task.built:
                    return
                result = self._run(task, phase, work)
                if work.cancel.is_set():
                    return
                if work.shared and result.short_of_memory:
                    # A warm start may have added to the cache, so only a new build gives a first one again.
                    self._crowded.append((task, (Phase.BUILD, Phase.WARM) if phase is Phase.WARM else phases[index:]))
                    work.say(f"{task.label} {phase}: ran out of memory, and will run again alone")
                    return
                self._keep(task, phase, result)

        if phases[0] is not Phase.BUILD:
            return pool.submit(run, task.need)
        # Short builds beside it would starve its workers. They fit better beside its last, serial steps.
        jobs = max(1, min(TUNING_JOBS, pool.jobs // 5)) if task.timed and task.tunes else 1
        return pool.submit(run, 0 if ahead else task.need, jobs=jobs, priority=task.expected_length, ahead=ahead)

    def _run(self, task: Task, phase: Phase, work: Work) -> PhaseResult:
        job = Job(
            phase,
            task.location,
            task.variant,
            task.checks,
            str(self.device),
            self.options,
            self.settings,
            self.cache_variables(task, phase),
            task.folders,
            task.reference,
            task.priority_drop,
            task.all_kernels,
            task.profiled,
            task.snapshot,
            task.host,
            task.ranks,
        )
        label, started = f"{task.label} {phase}", time.monotonic()
        work.describe = lambda: f"{label}: {stage_of(job).text}, {time.monotonic() - started:.0f} s"
        with carried_cache(task.folders.own) if phase is Phase.FOLDER else nullcontext():
            result = self.executor.run(job, work)
        result.excuse_a_full_disk()
        if result.stopped and job.file("log").exists():
            result.log = log_tail(job.file("log"))
        ended = f"{label}: {'broke' if result.breakdown else 'done'} after {time.monotonic() - started:.0f} s"
        # A reference may be recorded again, and then no verdict would give this cause.
        work.say(f"{ended}: {result.breakdown.text}" if result.breakdown and phase is Phase.REFERENCE else ended)
        return result

    def _settle(self, pool: Pool) -> None:
        """Wait for all the work. A variant is not to blame for memory that its neighbours took."""
        pool.drain()
        while self._crowded:
            task, phases = self._crowded.pop()
            self._forget(task, phases)
            self._submit(pool, task, *phases)
            pool.drain()

    @staticmethod
    def _forget(task: Task, phases: tuple[Phase, ...]) -> None:
        folder = task.folders.own
        shutil.rmtree(folder / "cache-artifacts", ignore_errors=True)
        stale = [file for phase in phases for file in folder.glob(f"{phase}.*")]
        stale += [file for phase in phases for file in folder.glob(f"rank-*/{phase}.*")]
        if phases[0] is Phase.BUILD:
            # So that it is cold again.
            for old in (folder / "cache", folder / "headers", folder / "aligned", task.folders.failures):
                shutil.rmtree(old, ignore_errors=True)
            stale += folder.glob("package-*")
        for file in stale:
            file.unlink()

    def _keep(self, task: Task, phase: Phase, result: PhaseResult) -> None:
        try:
            if result.stopped and (log := task.folders.own / f"{phase}.log").exists():
                shutil.copy(log, private_folder(task.folders.failures))
            elif phase is Phase.BUILD and task.timed and self.cache:
                add_to_cache(task.folders.own / "cache", self.cache)
        except OSError as error:
            result.notes.append(f"its log or its cache could not be kept: {first_line(error)}")
        result.keep(task.folders.own, phase)


def default_jobs(device: torch.device) -> int:
    """As many children as cores and memory allow."""
    limits = [usable_cores(), available_bytes() // (3 * GIB)]
    if device.type == "cuda":
        limits.append(_free_bytes(device) // child_bytes(0))
    return max(1, min(limits))


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
