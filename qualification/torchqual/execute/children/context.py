"""What a process sets up before it runs any of the user's code."""

import pickle
from collections.abc import Callable
from contextlib import nullcontext

import torch

from torchqual._compat.inductor import change_settings
from torchqual._compat.settings import apply_settings
from torchqual._util.ranks import joined
from torchqual.declare.declaration import Declaration
from torchqual.execute.children.hosting import hosted
from torchqual.execute.job import Job


def with_declaration(job: Job, run: Callable[[type[Declaration]], None], *, role: str = "own") -> None:
    """With the settings of the process that made the job, among the job's other ranks, and inside its fixtures."""
    device = torch.device(job.device)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)

    def prepare() -> None:
        settings, compiler = pickle.loads(job.settings)
        apply_settings(settings)
        change_settings(compiler)

    with joined(job.rank.number, job.rank.count, device, job.rank.meeting) if job.rank else nullcontext():
        if job.host:
            hosted(job, job.host, job.folders.own / f"{job.phase}-{role}", prepare, run)
        else:
            declared = job.location.load()
            prepare()
            run(declared)
