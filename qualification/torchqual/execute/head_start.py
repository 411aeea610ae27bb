"""A run's first build starts while its reference is still being recorded. Files tell it how far that has come."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from torchqual._util.devices import release_memory
from torchqual.declare.subject import Subject
from torchqual.execute.job import Job
from torchqual.record.reference import Listener, Reference

LOADED, OUTLINE = ".loaded", ".outline"
COPIES = 3.5
"""Of eager's memory, that golden and a build need side by side."""


@dataclass
class Signals(Listener):
    """The recording side. Where the device is too small for both, the build hears nothing until the end."""

    reference: Path
    device: torch.device
    room: int
    sent: bool = False

    def loaded(self) -> None:
        if self._has_room():
            self.reference.with_suffix(LOADED).touch()
            self.sent = True

    def outlined(self, outline: Reference) -> None:
        if self.sent and self._has_room():
            outline.save(self.reference.with_suffix(OUTLINE))

    def _has_room(self) -> bool:
        return self.device.type != "cuda" or COPIES * torch.cuda.max_memory_allocated(self.device) <= self.room


def await_outline(job: Job, subject: Subject) -> Reference | None:
    """None once the whole reference is there."""
    outline = job.reference.with_suffix(OUTLINE)
    # Not before the first `model` has returned, which may download or write what later ones read.
    _wait_for(job, job.reference.with_suffix(LOADED), job.reference)
    if not (outline.exists() or job.reference.exists()):
        with suppress(Exception):  # only for the imports that it does
            subject.side()
        release_memory()
        _wait_for(job, outline, job.reference)
    return None if job.reference.exists() else Reference.load(outline)


def await_reference(job: Job) -> Reference:
    _wait_for(job, job.reference)
    return Reference.load(job.reference)


def _wait_for(job: Job, *any_of: Path) -> None:
    """The time does not count toward the timeout."""
    job.file("idle").touch()
    while not any(path.exists() for path in any_of):
        time.sleep(0.02)
    job.file("idle").unlink()
