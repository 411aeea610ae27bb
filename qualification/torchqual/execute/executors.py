"""Where a phase runs."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from typing import Protocol
from unittest.mock import patch

from torchqual._compat.dynamo import reset_compiler
from torchqual._util.files import read_pickle, write_pickle
from torchqual._util.processes import Fault, run_module
from torchqual._util.processes.forking import ForkServer
from torchqual._util.processes.launch import start_afresh
from torchqual.execute.children.ranks import run_ranks
from torchqual.execute.job import Job
from torchqual.execute.pool import Work
from torchqual.execute.result import PhaseResult
from torchqual.findings import Finding, Kind, Status
from torchqual.trial.stages import Blame, Stage


class Executor(Protocol):
    def run(self, job: Job, work: Work) -> PhaseResult:
        """Its output goes to the job's log. `work` says when to stop, and when all else is still."""

    def preparing_for_many(self, environment: dict[str, str]) -> AbstractContextManager[object]:
        """Jobs that are not timed may start more quickly in the block. `environment` is that of their caches."""
        return nullcontext()


def stage_of(job: Job) -> Stage:
    path = job.file("stage")
    return read_pickle(path) if path.exists() else Stage("starting")


@dataclass
class ChildExecutor(Executor):
    """In a process of its own, so that a crash or a hang costs only one variant."""

    timeout: float | None
    variables: dict[str, str] = field(default_factory=dict)
    cwd: str = field(default_factory=os.getcwd)
    _server: ForkServer | None = None

    @contextmanager
    def preparing_for_many(self, environment: dict[str, str]) -> Iterator[None]:
        with closing(ForkServer("torchqual.execute.children.preloading", self.variables | environment)) as self._server:
            try:
                yield
            finally:
                self._server = None

    def run(self, job: Job, work: Work) -> PhaseResult:
        if job.ranks:
            return run_ranks(job, job.ranks, work.cancel, lambda each, stop: self._run_one(each, work, stop))
        return self._run_one(job, work, work.cancel)

    def _run_one(self, job: Job, work: Work, cancel: threading.Event) -> PhaseResult:
        def paused() -> bool:
            if job.file("ready").exists() and work.quiet():
                job.file("go").touch()
            return job.file("idle").exists() or (job.file("ready").exists() and not job.file("go").exists())

        # A timed start includes its imports, and a fixture or a rank may set what torch reads as it is imported.
        server = None if job.timed or job.needs_own_process else self._server
        write_pickle(job.file("job"), job)
        fault = run_module(
            "torchqual.execute.child",
            job.file("job"),
            job.file("log"),
            timeout=self.timeout,
            environment=self.variables | job.environment,
            cancel=cancel,
            cwd=self.cwd,
            paused=paused,
            start=server.start if server else start_afresh,
        )
        saved = [path for path in (job.file("result"), job.file("partial")) if path.exists()]
        result = read_pickle(saved[0]) if saved else PhaseResult()
        if job.file("result") not in saved:
            _note_death(result, fault or Fault("ended early"), stage_of(job))
        elif fault and not result.spoilt_device:  # only what the variant loaded has exit handlers that could do this
            _note_death(result, fault, Stage("exiting", Blame.VARIANT))
        return result


def _note_death(result: PhaseResult, fault: Fault, stage: Stage) -> None:
    text = f"its process {fault}, while {stage.text}"
    if fault.timed_out:
        text += "; raise --qualify-timeout if it needs longer"
    result.short_of_memory |= fault.killed
    if stage.blame is Blame.NOBODY:
        result.notes.append(text)
    else:
        status = Status.INCOMPLETE if stage.blame is Blame.TORCHQUAL else Status.FAILED
        result.breakdown = Finding(None, Kind.TIMEOUT if fault.timed_out else Kind.CRASH, text, status=status)


class InProcessExecutor(Executor):
    """For tests in which no crash and no restart is at stake. It takes one job at a time."""

    def run(self, job: Job, work: Work) -> PhaseResult:
        from torchqual.execute.phases import run_phase  # pytest's own process needs none of that otherwise
        from torchqual.execute.work import PhaseWork

        if job.needs_own_process:
            return ChildExecutor(None).run(job, work)

        def wait_for_quiet() -> None:
            while not work.quiet():
                time.sleep(0.02)

        with (
            job.file("log").open("a") as log,
            redirect_stdout(log),
            redirect_stderr(log),
            patch.dict(os.environ, job.environment),
        ):
            reset_compiler()
            return run_phase(PhaseWork(job, wait_for_quiet))
