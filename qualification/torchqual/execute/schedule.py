"""Runs each phase of each variant once, in a child process, and keeps the outcome on disk."""

import functools
import os
import re
import shutil
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import psutil
import torch
from filelock import FileLock, Timeout

from torchqual._util.devices import frozen_heap, memory_errors, own_random_state, release_memory
from torchqual._util.errors import DeclarationError, first_line
from torchqual._util.turns import device_lock, sharing_device
from torchqual.declare.declaration import Subject, check_declaration
from torchqual.execute.caches import add_to_cache
from torchqual.execute.launch import Launcher, Outcome, broken
from torchqual.execute.lineup import Lineup, Seat
from torchqual.execute.order import in_starting_order
from torchqual.execute.task import Task, child_bytes
from torchqual.record.reference import Reference, Step, record_missing, record_reference, with_replay
from torchqual.report.files import read_json, write_json

GIB = 2**30
OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|CUDA.* out of memory|STATUS_ALLOC_FAILED")


@dataclass
class Scheduler(Launcher):
    progress: Callable[[list[str], list[str]], None]
    """Takes lines for what has just ended, and for what is running."""
    _lineup: Lineup | None = None
    _crowded: list[tuple[Task, tuple[str, ...]]] = field(default_factory=list)

    def subject(self, task: Task) -> Subject:
        return with_replay(Subject(task.kind, self.device, self.options), task.shared)

    @contextmanager
    def building(self, tasks: list[Task], jobs: int | None) -> Iterator[int]:
        """Starts the builds side by side, longest first, and yields how many children run at once, at most.

        Unless something is timed, the last builds may then be running still: see `await_build` and `finish`.
        """
        with Lineup(jobs or default_jobs(self.device), _free_bytes(self.device), self.progress) as lineup:
            self._lineup = lineup
            try:
                with frozen_heap():
                    builds = self._start_builds(tasks, lineup)
                if any(task.timed for task in tasks):
                    self._start_warm(builds, lineup)
                    self.finish()
                lineup.drain(until=lambda: lineup.has_spare)
                yield max(lineup.most, 1)
            finally:
                self._lineup = None

    @property
    def busy(self) -> bool:
        return self._lineup is not None

    def await_build(self, task: Task) -> None:
        done = task.folder / "build.done"
        if self._lineup:
            self._lineup.drain(until=done.exists)
            if not (done.exists() and self._lineup.busy):
                self.finish()

    def finish(self) -> None:
        if self._lineup:
            self._settle(self._lineup)
            self._lineup = None

    def _start_builds(self, tasks: list[Task], lineup: Lineup) -> list[tuple[Task, Future[None]]]:
        builds, held, needed = [], [], 0
        for task in in_starting_order(tasks, lineup, self._record_ahead):
            lineup.show(f"{task.label}: running eager and golden")
            self._prepare(task, lineup)
            if not (task.folder / "build.done").exists():
                needed += task.need
                held.append(task)
            # A build starts at once while that leaves room for the next model's eager side, whose size is unknown.
            if held and lineup.jobs > 1 and needed <= 0.8 * lineup.room:
                builds.append((held.pop(), self._submit(lineup, task, "build", *task.carried)))
        return builds + [(task, self._submit(lineup, task, "build", *task.carried)) for task in held]

    def _record_ahead(self, task: Task, seat: Seat) -> None:
        task.folder.mkdir(parents=True, exist_ok=True)
        self.launch(task, "reference", seat)

    def _start_warm(self, builds: list[tuple[Task, Future[None]]], lineup: Lineup) -> None:
        """Each once its build is done and no other waits for a seat. One with a budget is left to run alone."""
        waiting = [(task, build) for task, build in builds if task.warm and task.kind.max_warm_start_s is None]
        crowded_out = []
        while waiting:
            lineup.drain(until=lambda: lineup.all_seated and any(build.done() for _, build in waiting))
            task, _ = waiting.pop(next(index for index, (_, build) in enumerate(waiting) if build.done()))
            if any(task is other for other, _ in self._crowded):
                crowded_out.append(task)
            else:
                self._submit(lineup, task, "warm")
        self._settle(lineup)
        for task in crowded_out:
            self._submit(lineup, task, "warm")

    def outcome(self, task: Task, phase: str, others: Iterable[Task] = ()) -> Outcome:
        """While another pytest-xdist worker has this task, the time goes into building `others`."""
        if not (task.folder / f"{phase}.done").exists():
            self.finish()
        for other in others:
            if self._attempt(task, phase, timeout=0):
                break
            self._attempt(other, "build", timeout=0)
        self._attempt(task, phase, timeout=-1)
        return read_json(task.folder / f"{phase}.json")

    def _attempt(self, task: Task, phase: str, timeout: float) -> bool:
        done = task.folder / f"{phase}.done"
        if not done.exists():
            task.folder.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout), FileLock(task.folder / "lock", timeout=timeout):
                self._prepare(task)
                if not done.exists():
                    with Lineup(1, 0, self.progress) as lineup:
                        lineup.submit(lambda seat: self._keep(task, phase, self.launch(task, phase, seat)), 0)
                        lineup.drain()
        return done.exists()

    def _prepare(self, task: Task, lineup: Lineup | None = None) -> None:
        """Record the references. What goes wrong here becomes the outcome of the build."""
        task.folder.mkdir(parents=True, exist_ok=True)
        if (task.folder / "build.done").exists():
            return
        try:
            lossy = check_declaration(task.kind, task.variant).lossy
            with FileLock(task.shared / "lock"), own_random_state(self.device):
                record = functools.partial(self._record, task, lineup)
                record_missing(task.unquantised, task.reference, lossy.step if lossy else None, record)
        except DeclarationError as error:
            self._finish(task, "build", broken("incomplete", f"declaration: {error}"))
        except Exception as error:
            message = f"eager: the eager side raised {first_line(error)}, so there is nothing to compare with"
            self._finish(task, "build", broken("incomplete", message, traceback.format_exc(limit=-12)))
        except BaseException as error:
            if type(error).__name__ != "Skipped":  # pytest.skip or importorskip inside `model` or `inputs`
                raise
            self._finish(task, "build", broken("skipped", str(error)))
        release_memory()

    def _record(self, task: Task, lineup: Lineup | None, step: Step, full: Reference | None) -> Reference:
        """Beside the running builds, and again without them if memory ran out, which may have cost the golden."""
        with sharing_device(device_lock(task.folder, self.device)):
            if lineup and lineup.busy:
                before = memory_errors(self.device)
                with suppress(RuntimeError):  # which is how CUDA's libraries run out of memory too
                    reference = record_reference(self.subject(task), step, full)
                    if memory_errors(self.device) == before:
                        return reference
                release_memory()
                lineup.drain()
            return record_reference(self.subject(task), step, full)

    def _submit(self, lineup: Lineup, task: Task, *phases: str) -> Future[None]:
        def work(seat: Seat) -> None:
            for phase in phases:
                if phase != "build" and not task.built:
                    return
                outcome = self.launch(task, phase, seat)
                if seat.cancel.is_set():
                    return
                if seat.shared and _hurt_by_lack_of_memory(outcome):
                    # A warm start may have added to the cache, so only a new build gives a first one again.
                    again = ("build", "warm") if phase == "warm" else phases[phases.index(phase) :]
                    self._crowded.append((task, again))
                    seat.say(f"{task.label} {phase}: ran out of memory, and will run again alone")
                    return
                self._keep(task, phase, outcome)

        return lineup.submit(work, task.need)

    def _settle(self, lineup: Lineup) -> None:
        """Wait for every child. A variant is not to blame for memory that its neighbours took."""
        lineup.drain()
        while self._crowded:
            task, phases = self._crowded.pop()
            shutil.rmtree(task.folder / "cache-artifacts", ignore_errors=True)
            if phases[0] == "build":
                shutil.rmtree(task.folder / "cache", ignore_errors=True)  # so that it is cold again
                for slot in task.folder.glob("package-*"):
                    slot.unlink()
            for stale in [file for phase in phases for file in task.folder.glob(f"{phase}.*")]:
                stale.unlink()
            self._submit(lineup, task, *phases)
            lineup.drain()

    def _keep(self, task: Task, phase: str, outcome: Outcome) -> None:
        if outcome.get("left_files"):
            task.failures.mkdir(parents=True, exist_ok=True)
            shutil.copy(task.folder / f"{phase}.log", task.failures)
        elif phase == "build" and task.timed and self.cache:
            try:
                add_to_cache(task.folder / "cache", self.cache)
            except OSError as error:
                outcome["notes"].append(f"its cache could not be added to --qualify-cache: {first_line(error)}")
        self._finish(task, phase, outcome)

    def _finish(self, task: Task, phase: str, outcome: Outcome) -> None:
        write_json(task.folder / f"{phase}.json", outcome)
        (task.folder / f"{phase}.done").touch()


def default_jobs(device: torch.device, peak_bytes: int = 0) -> int:
    """As many children as cores and memory allow, if each eager side takes `peak_bytes` on the device."""
    limits = [len(os.sched_getaffinity(0)), psutil.virtual_memory().available // (3 * GIB)]
    if device.type == "cuda":
        limits.append(_free_bytes(device) // child_bytes(peak_bytes))
    return max(1, min(limits))


def _hurt_by_lack_of_memory(outcome: Outcome) -> bool:
    """Also where the error was handled, at the cost of further samples of the noise or of interleaved timing."""
    worse = outcome["findings"] or not outcome["record"].get("latency", {}).get("interleaved", True)
    return bool(OUT_OF_MEMORY.search(outcome.get("log", "")) or (outcome.get("memory_errors") and worse))


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
