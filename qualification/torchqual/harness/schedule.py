"""Runs each phase of each variant once, in a child process, and keeps the outcome on disk."""

import os
import shutil
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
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
from torchqual.core.runtime import own_random_state, read_settings, release_memory
from torchqual.harness.declaration import Declaration, Subject, check_declaration
from torchqual.harness.job import Job
from torchqual.harness.reference import Reference, record_reference, with_replay
from torchqual.report.files import read_json, write_json

GIB = 2**30
BUILD_COSTS = {"autotune": 3, "buckets": 2, "aoti": 1}
Outcome = dict[str, Any]


@dataclass
class Task:
    """One variant of one declaration."""

    label: str
    kind: type[Declaration]
    variant: str
    modules: list[tuple[str, str]]
    names: list[str]
    shared: Path
    folder: Path
    failures: Path
    sweep: bool = False
    timed: bool = False
    latency: bool = False
    wanted: bool = True
    """False where no test of it will run."""

    @property
    def reference(self) -> Path:
        lossy = check_declaration(self.kind, self.variant).lossy
        return (self.folder if lossy else self.shared) / "reference.pt"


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
    _running: dict[str, tuple[Job, float]] = field(default_factory=dict)
    _cancel: threading.Event = field(default_factory=threading.Event)

    def subject(self, task: Task) -> Subject:
        return with_replay(Subject(task.kind, self.device, self.options), task.shared)

    def build_all(self, tasks: list[Task], jobs: int | None) -> int:
        """Eager results first, so that they have the device to themselves; then builds, side by side."""
        for task in tasks:
            self.progress([], [f"{task.label}: running eager and golden"])
            self._prepare(task)
        ready = [task for task in tasks if not (task.folder / "build.json").exists()]
        peaks = {task.label: Reference.load(task.reference).peak_bytes for task in ready}
        jobs = max(1, min(jobs or default_jobs(self.device, max(peaks.values(), default=0)), len(ready)))

        def expected_length(task: Task) -> tuple[int, int]:
            """Autotuning takes longest, and then packages, which also compile a C++ wrapper each."""
            settings = repr(check_declaration(task.kind, task.variant).settings)
            return sum(cost for word, cost in BUILD_COSTS.items() if word in settings), peaks[task.label]

        self._run([(task, "build") for task in sorted(ready, key=expected_length, reverse=True)], jobs)
        return jobs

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
                    self._run([(task, phase)], 1)
        return done.exists()

    def _prepare(self, task: Task) -> None:
        """Record the references. What goes wrong here becomes the outcome of the build."""
        task.folder.mkdir(parents=True, exist_ok=True)
        if (task.folder / "build.done").exists():
            return
        try:
            lossy = check_declaration(task.kind, task.variant).lossy
            with FileLock(task.shared / "lock"), own_random_state(self.device):
                steps = {task.shared / "reference.pt": None, task.reference: lossy.step if lossy else None}
                for path, step in steps.items():
                    if not path.exists():
                        record_reference(self.subject(task), step).save(path)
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

    def _run(self, work: list[tuple[Task, str]], jobs: int) -> None:
        with ThreadPoolExecutor(jobs) as pool:
            pending: set[Future[str]] = {pool.submit(self._child, task, phase) for task, phase in work}
            try:
                while pending:
                    ended, pending = wait(pending, timeout=1, return_when="FIRST_COMPLETED")
                    running = [
                        f"{label}: {_stage(job)}, {time.monotonic() - since:.0f} s"
                        for label, (job, since) in list(self._running.items())
                    ]
                    self.progress([future.result() for future in ended], running)
            except BaseException:
                self._cancel.set()
                pool.shutdown(cancel_futures=True)
                self._cancel.clear()
                raise

    def _child(self, task: Task, phase: str) -> str:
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
        self._running[label] = job, started
        with _moved_cache(task.folder) if phase == "folder" else nullcontext():
            fault = run_module(
                "torchqual.harness.child",
                job.save(),
                job.file("log"),
                timeout=self.timeout,
                environment=self.environment(task, phase),
                cancel=self._cancel,
                cwd=self.cwd,
            )
        del self._running[label]
        outcome = read_json(job.file("json")) if job.file("json").exists() else _broken("failed", "")
        if fault or "broke" not in outcome or not job.file("json").exists():
            hint = "; raise --qualify-timeout if it needs longer" if "timed out" in (fault or "") else ""
            outcome["broke"] = {
                "status": "failed",
                "message": f"crash: its process {fault or 'ended early'}, while {_stage(job)}{hint}",
            }
        if outcome["broke"] or outcome["findings"]:
            task.failures.mkdir(parents=True, exist_ok=True)
            shutil.copy(job.file("log"), task.failures)
            outcome |= {"log": log_tail(job.file("log")), "left_files": True}
        self._finish(task, phase, outcome)
        return f"{label}: {'broke' if outcome['broke'] else 'done'} after {time.monotonic() - started:.0f} s"

    def _finish(self, task: Task, phase: str, outcome: Outcome) -> None:
        write_json(task.folder / f"{phase}.json", outcome)
        (task.folder / f"{phase}.done").touch()


def default_jobs(device: torch.device, peak_bytes: int) -> int:
    """As many builds as cores and memory allow. `peak_bytes` is the most that any eager side took on the device."""
    cores = len(os.sched_getaffinity(0))
    limits = [max(min(cores, 4), cores // 2), psutil.virtual_memory().available // (3 * GIB)]
    if device.type == "cuda":
        # A build holds the model, a package's copy of it and autotuning's buffers, beside a CUDA context.
        limits.append(torch.cuda.mem_get_info(device)[0] // (3 * peak_bytes + 2 * GIB))
    return max(1, min(limits))


@contextmanager
def _moved_cache(folder: Path) -> Iterator[None]:
    """Moved, not copied, so that nothing can lean on the old path."""
    home, away = folder / "cache", folder / "cache-folder"
    home.mkdir(exist_ok=True)

    def move(source: Path, destination: Path) -> None:
        shutil.rmtree(destination, ignore_errors=True)
        source.rename(destination)
        for slot in folder.glob("package-*"):
            slot.write_bytes(slot.read_bytes().replace(os.fsencode(source), os.fsencode(destination), 1))

    move(home, away)
    try:
        yield
    finally:
        move(away, home)


def _stage(job: Job) -> str:
    return (job.file("stage").exists() and job.file("stage").read_text()) or "starting"


def _broken(status: str, message: str, log: str = "") -> Outcome:
    return {"findings": [], "notes": [], "record": {}, "broke": {"status": status, "message": message}, "log": log}
