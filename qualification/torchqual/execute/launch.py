"""Starts the child process for one phase of one variant, and reads what it found."""

import os
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from torchqual._compat.inductor import changed_settings
from torchqual._util.process import log_tail, run_module
from torchqual._util.settings import read_settings
from torchqual.execute.caches import carried_cache
from torchqual.execute.environment import child_environment
from torchqual.execute.job import Job
from torchqual.execute.lineup import Seat
from torchqual.execute.task import Task
from torchqual.report.files import read_json

Outcome = dict[str, Any]


@dataclass
class Launcher:
    device: torch.device
    options: dict[str, Any]
    timeout: float | None
    cache: Path | None
    cwd: str = field(default_factory=os.getcwd, kw_only=True)
    settings: dict[str, Any] = field(default_factory=read_settings, kw_only=True)
    compiler: bytes = field(default_factory=lambda: cloudpickle.dumps(changed_settings()), kw_only=True)

    def environment(self, task: Task, phase: str = "build") -> dict[str, str]:
        """A timed variant has caches of its own, which start empty."""
        root = task.folder / ("cache" if phase in ("build", "warm") else f"cache-{phase}")
        if not task.timed and phase == "build":
            if self.cache is None:
                return {}
            root = self.cache
        return {"TORCHINDUCTOR_CACHE_DIR": str(root / "inductor"), "TRITON_CACHE_DIR": str(root / "triton")}

    def launch(self, task: Task, phase: str, seat: Seat) -> Outcome:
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
            unquantised=str(task.unquantised),
            folder=str(task.folder),
            failures=str(task.failures),
            sweep=task.sweep,
            timed=task.timed,
            latency=task.latency,
            slack=task.slack,
        )
        label, started = f"{task.label} {phase}", time.monotonic()
        seat.describe = lambda: f"{label}: {_stage(job)}, {time.monotonic() - started:.0f} s"

        def paused() -> bool:
            if job.file("ready").exists() and seat.quiet():
                job.file("go").touch()
            return job.file("ready").exists() and not job.file("go").exists()

        with carried_cache(task.folder) if phase == "folder" else nullcontext():
            fault = run_module(
                "torchqual.execute.child",
                job.save(),
                job.file("log"),
                timeout=self.timeout,
                environment=child_environment(self.device, self.cache or task.folder.parent)
                | self.environment(task, phase),
                cancel=seat.cancel,
                cwd=self.cwd,
                paused=paused,
            )
        outcome = read_json(job.file("json")) if job.file("json").exists() else broken("failed", "")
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


def _stage(job: Job) -> str:
    return (job.file("stage").exists() and job.file("stage").read_text()) or "starting"


def broken(status: str, message: str, log: str = "") -> Outcome:
    return {"findings": [], "notes": [], "record": {}, "broke": {"status": status, "message": message}, "log": log}
