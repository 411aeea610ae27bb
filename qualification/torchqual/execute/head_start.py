"""A run's first build starts while its reference is still being recorded. Files tell it how far that has come."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from torchqual.execute.job import Job
from torchqual.record.reference import Listener, Reference

CALLED, OUTLINE = ".called", ".outline"
COPIES = 3.5
"""Of eager's memory, that golden and a build need side by side."""


@dataclass
class Signals(Listener):
    """The recording side. Where the device is too small for both, the build hears nothing until the end."""

    reference: Path
    device: torch.device
    room: int
    is_own: bool
    """False while the full-precision reference is recorded for a lossy variant."""

    @property
    def sent(self) -> bool:
        return self.reference.with_suffix(CALLED).exists()

    @contextmanager
    def around_call(self, number: int) -> Iterator[None]:
        yield
        if not self.sent and self._has_room():
            self.reference.with_suffix(CALLED).touch()

    def outlined(self, outline: Reference) -> None:
        if self.is_own and self.sent and self._has_room():
            outline.save(self.reference.with_suffix(OUTLINE))

    def _has_room(self) -> bool:
        return self.device.type != "cuda" or COPIES * torch.cuda.max_memory_allocated(self.device) <= self.room


def await_first_call(job: Job) -> None:
    """The first `model`, `inputs` or `run` may download or write what later ones read."""
    _wait_for(job, job.reference.with_suffix(CALLED), job.reference)


def await_reference(job: Job, *, whole: bool) -> Reference:
    outline = job.reference.with_suffix(OUTLINE)
    _wait_for(job, job.reference, job.reference if whole else outline)
    return Reference.load(job.reference if job.reference.exists() else outline)


def _wait_for(job: Job, *any_of: Path) -> None:
    """The time does not count toward the timeout."""
    job.file("idle").touch()
    while not any(path.exists() for path in any_of):
        time.sleep(0.02)
    job.file("idle").unlink()
