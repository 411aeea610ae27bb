"""One phase as several processes on torch.distributed, and their results as one."""

import threading
import uuid
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import torch

from torchqual._util.files import private_folder
from torchqual.execute.job import Folders, Job, Rank
from torchqual.execute.result import PhaseResult

GRACE_S = 15
"""How long the other ranks may go on once one has broken down. They are most likely waiting for it."""


def run_ranks(
    job: Job, count: int, cancel: threading.Event, run: Callable[[Job, threading.Event], PhaseResult]
) -> PhaseResult:
    """`run` takes an event that ends its process."""
    meeting, stop = job.file(f"ranks-{uuid.uuid4().hex}"), threading.Event()
    jobs = [_job_of(job, Rank(number, count, meeting)) for number in range(count)]
    ended: dict[int, PhaseResult] = {}
    with ThreadPoolExecutor(count) as threads:
        running = {threads.submit(run, each, stop): number for number, each in enumerate(jobs)}
        patience = float("inf")
        while running and patience > 0 and not cancel.is_set():
            for future in wait(running, 0.25, FIRST_COMPLETED).done:
                result = ended[running.pop(future)] = future.result()
                if result.broke_off:
                    patience = min(patience, GRACE_S)
            patience -= 0.25
        stop.set()
    with job.file("log").open("ab") as log:
        for number in reversed([each for each in ended if each]):  # so that the first to end is the last in the log
            log.write(f"--- rank {number} ---\n".encode() + jobs[number].file("log").read_bytes())
    return _merged(ended, count)


def _job_of(job: Job, rank: Rank) -> Job:
    def own(folder: Path) -> Path:
        return folder / f"rank-{rank.number}" if rank.number else folder

    folders, device = job.folders, torch.device(job.device)
    memory = folders.memory and own(folders.memory)
    variables = {
        "RANK": rank.number,
        "LOCAL_RANK": rank.number,
        "WORLD_SIZE": rank.count,
        "LOCAL_WORLD_SIZE": rank.count,
    }
    return replace(
        job,
        rank=rank,
        device=f"cuda:{(device.index or 0) + rank.number}" if device.type == "cuda" else job.device,
        folders=Folders(
            private_folder(own(folders.shared)), private_folder(own(folders.own)), own(folders.failures), memory
        ),
        reference=own(job.reference.parent) / job.reference.name,
        environment=job.environment | {name: str(value) for name, value in variables.items()},
        snapshot=job.snapshot
        and replace(job.snapshot, name=job.snapshot.name + (f"-rank-{rank.number}" if rank.number else "")),
    )


def _merged(ended: dict[int, PhaseResult], count: int) -> PhaseResult:
    """`ended` is in the order of ending. Once a rank has broken down, the others only report its absence."""
    merged = PhaseResult(measured=ended[0].measured) if 0 in ended else PhaseResult()
    broken = [(number, result) for number, result in ended.items() if result.broke_off]
    # A process that died is the cause, although its supervisor may say so after a peer has noticed.
    broken.sort(key=lambda each: not each[1].died)
    counted = dict(broken[:1]) or dict(sorted(ended.items()))
    for number, result in counted.items():
        merged.findings += [replace(finding, rank=number) for finding in result.findings]
        merged.breakdown = result.breakdown and replace(result.breakdown, rank=number)
        merged.caveats += result.caveats
        merged.notes += result.notes
    merged.short_of_memory = any(result.short_of_memory for result in ended.values())
    merged.made_all_calls = len(ended) == count and all(result.made_all_calls for result in ended.values())
    if ended:
        merged.completed = set.intersection(*(result.completed for result in counted.values()))
    if broken:  # the other ranks' outputs were not judged
        merged.completed &= {finding.check for finding in merged.findings}
    return merged
