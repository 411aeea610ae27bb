"""Runs each phase of each variant once, in a child process, and keeps the outcome on disk."""

import functools
import os
import re
import shutil
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch
from filelock import FileLock, Timeout

from torchqual import _torch_internals as internals
from torchqual.core.errors import DeclarationError, first_line
from torchqual.core.process import log_tail, run_module
from torchqual.core.runtime import frozen_heap, memory_errors, own_random_state, read_settings, release_memory
from torchqual.harness.caches import add_to_cache, carried_cache
from torchqual.harness.declaration import Subject, check_declaration
from torchqual.harness.environment import child_environment
from torchqual.harness.job import Job
from torchqual.harness.lineup import Lineup, Seat
from torchqual.harness.reference import Reference, Step, record_reference, with_replay
from torchqual.harness.task import Task, child_bytes
from torchqual.harness.turns import device_lock, sharing_device
from torchqual.report.files import read_json, write_json

GIB = 2**30
OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|CUDA.* out of memory|STATUS_ALLOC_FAILED")
Outcome = dict[str, Any]


@dataclass
class Scheduler:
    device: torch.device
    options: dict[str, Any]
    timeout: float | None
    cache: Path | None
    progress: Callable[[list[str], list[str]], None]
    """Takes lines for what has just ended, and for what is running."""
    cwd: str = field(default_factory=os.getcwd)
    settings: dict[str, Any] = field(default_factory=read_settings)
    compiler: bytes = field(default_factory=lambda: cloudpickle.dumps(internals.changed_settings()))
    _crowded: list[tuple[Task, tuple[str, ...]]] = field(default_factory=list)

    def subject(self, task: Task) -> Subject:
        return with_replay(Subject(task.kind, self.device, self.options), task.shared)

    def build_all(self, tasks: list[Task], jobs: int | None) -> int:
        """Builds side by side, longest first; then warm starts. Returns how many children ran at once, at most."""
        jobs, room = jobs or default_jobs(self.device), _free_bytes(self.device)
        needed = 0
        with Lineup(jobs, room, self.progress) as lineup, frozen_heap():
            held, longest_first = [], sorted(tasks, key=lambda task: -task.expected_length)
            for task in _recorded_ahead(longest_first, jobs // 4):
                task.folder.mkdir(parents=True, exist_ok=True)
                lineup.submit(functools.partial(self._child, task, "reference"), 0)
            for task in longest_first:
                lineup.show(f"{task.label}: running eager and golden")
                self._prepare(task, lineup)
                if not (task.folder / "build.done").exists():
                    needed += task.need
                    held.append(task)
                # A build starts at once while that leaves room for the next model's eager side, whose size is unknown.
                if held and jobs > 1 and needed <= 0.8 * room:
                    self._submit(lineup, held.pop(), "build", *task.carried)
            for task in held:
                self._submit(lineup, task, "build", *task.carried)
            self._settle(lineup)
            # A warm start with a budget is left for its test, and so has the machine to itself.
            for task in tasks:
                if task.warm and task.kind.max_warm_start_s is None and task.built:
                    self._submit(lineup, task, "warm")
            self._settle(lineup)
        return max(lineup.most, 1)

    def outcome(self, task: Task, phase: str, others: Iterable[Task] = ()) -> Outcome:
        """While another pytest-xdist worker has this task, the time goes into building `others`."""
        for other in others:
            if self._attempt(task, phase, timeout=0):
                break
            self._attempt(other, "build", timeout=0)
        self._attempt(task, phase, timeout=-1)
        return read_json(task.folder / f"{phase}.json")

    def environment(self, task: Task, phase: str = "build") -> dict[str, str]:
        """A timed variant has caches of its own, which start empty."""
        root = task.folder / ("cache" if phase in ("build", "warm") else f"cache-{phase}")
        if not task.timed and phase == "build":
            if self.cache is None:
                return {}
            root = self.cache
        return {"TORCHINDUCTOR_CACHE_DIR": str(root / "inductor"), "TRITON_CACHE_DIR": str(root / "triton")}

    def _attempt(self, task: Task, phase: str, timeout: float) -> bool:
        done = task.folder / f"{phase}.done"
        if not done.exists():
            task.folder.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout), FileLock(task.folder / "lock", timeout=timeout):
                self._prepare(task)
                if not done.exists():
                    with Lineup(1, 0, self.progress) as lineup:
                        lineup.submit(lambda seat: self._keep(task, phase, self._child(task, phase, seat)), 0)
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
                steps = {task.shared / "reference.pt": None, task.reference: lossy.step if lossy else None}
                for path, step in steps.items():
                    with FileLock(path.with_suffix(".lock")):
                        if not path.exists():
                            self._record(task, step, lineup).save(path)
        except DeclarationError as error:
            self._finish(task, "build", _broken("incomplete", f"declaration: {error}"))
        except Exception as error:
            message = f"eager: the eager side raised {first_line(error)}, so there is nothing to compare with"
            self._finish(task, "build", _broken("incomplete", message, traceback.format_exc(limit=-12)))
        except BaseException as error:
            if type(error).__name__ != "Skipped":  # pytest.skip or importorskip inside `model` or `inputs`
                raise
            self._finish(task, "build", _broken("skipped", str(error)))
        release_memory()

    def _record(self, task: Task, step: Step, lineup: Lineup | None) -> Reference:
        """Beside the running builds, and again without them if memory ran out, which may have cost the golden."""
        with sharing_device(device_lock(task.folder, self.device)):
            if lineup and lineup.busy:
                before = memory_errors(self.device)
                with suppress(RuntimeError):  # which is how CUDA's libraries run out of memory too
                    reference = record_reference(self.subject(task), step)
                    if memory_errors(self.device) == before:
                        return reference
                release_memory()
                lineup.drain()
            return record_reference(self.subject(task), step)

    def _submit(self, lineup: Lineup, task: Task, *phases: str) -> None:
        def work(seat: Seat) -> None:
            for phase in phases:
                if phase != "build" and not task.built:
                    return
                outcome = self._child(task, phase, seat)
                if seat.shared and _hurt_by_lack_of_memory(outcome):
                    # A warm start may have added to the cache, so only a new build gives a first one again.
                    again = ("build", "warm") if phase == "warm" else phases[phases.index(phase) :]
                    self._crowded.append((task, again))
                    seat.say(f"{task.label} {phase}: ran out of memory, and will run again alone")
                    return
                self._keep(task, phase, outcome)

        lineup.submit(work, task.need)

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

    def _child(self, task: Task, phase: str, seat: Seat) -> Outcome:
        job = Job(
            phase=phase,
            modules=task.modules,
            names=task.names,
            variant=task.variant,
            device=str(self.device),
            options=self.options,
            settings=self.settings,
            compiler=self.compiler.hex(),
            shared=str(task.shared),
            reference=str(task.reference),
            unquantised=str(task.shared / "reference.pt"),
            folder=str(task.folder),
            failures=str(task.failures),
            sweep=task.sweep,
            timed=task.timed,
            latency=task.latency,
        )
        label, started = f"{task.label} {phase}", time.monotonic()
        seat.describe = lambda: f"{label}: {_stage(job)}, {time.monotonic() - started:.0f} s"

        def paused() -> bool:
            if job.file("ready").exists() and seat.quiet():
                job.file("go").touch()
            return job.file("ready").exists() and not job.file("go").exists()

        with carried_cache(task.folder) if phase == "folder" else nullcontext():
            fault = run_module(
                "torchqual.harness.child",
                job.save(),
                job.file("log"),
                timeout=self.timeout,
                environment=child_environment(self.device, self.cache or task.folder.parent)
                | self.environment(task, phase),
                cancel=seat.cancel,
                cwd=self.cwd,
                paused=paused,
            )
        outcome = read_json(job.file("json")) if job.file("json").exists() else _broken("failed", "")
        if fault or "broke" not in outcome or not job.file("json").exists():
            hint = "; raise --qualify-timeout if it needs longer" if "timed out" in (fault or "") else ""
            outcome["broke"] = {
                "status": "failed",
                "message": f"crash: its process {fault or 'ended early'}, while {_stage(job)}{hint}",
            }
        if outcome["broke"] or outcome["findings"]:
            outcome |= {"log": log_tail(job.file("log")), "left_files": True}
        seat.say(f"{label}: {'broke' if outcome['broke'] else 'done'} after {time.monotonic() - started:.0f} s")
        return outcome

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


def _recorded_ahead(tasks: list[Task], count: int) -> list[Task]:
    """Those whose references children record from the back, while this process starts at the front.

    It is only a head start. Whatever goes wrong there, this process records them again, and reports it.
    """
    first: dict[Path, Task] = {}
    for task in tasks:
        with suppress(DeclarationError):
            if not task.kind.replay:
                first.setdefault(task.reference, task)
    return list(first.values())[:1:-1][:count]


def _hurt_by_lack_of_memory(outcome: Outcome) -> bool:
    """Also where the error was handled, at the cost of further samples of the noise or of interleaved timing."""
    worse = outcome["findings"] or not outcome["record"].get("latency", {}).get("interleaved", True)
    return bool(OUT_OF_MEMORY.search(outcome.get("log", "")) or (outcome.get("memory_errors") and worse))


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def _stage(job: Job) -> str:
    return (job.file("stage").exists() and job.file("stage").read_text()) or "starting"


def _broken(status: str, message: str, log: str = "") -> Outcome:
    return {"findings": [], "notes": [], "record": {}, "broke": {"status": status, "message": message}, "log": log}
