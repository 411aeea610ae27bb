"""The child process: one phase of one variant."""

import atexit
import errno
import multiprocessing
import os
import sys
import time
from contextlib import closing, nullcontext
from pathlib import Path

from torchqual._compat.autotune import disposable_workers
from torchqual._compat.inductor import precompiled_headers_in
from torchqual._util.errors import is_out_of_disk
from torchqual._util.files import read_pickle, write_pickle
from torchqual.execute.children.untouched import UntouchedEager
from torchqual.execute.job import Job
from torchqual.execute.phases import run_phase
from torchqual.execute.work import PhaseWork

WORKERS_NICENESS = 10
"""Side by side, builds have many times more workers than cores, which would starve the one that is timing kernels."""
NICENESS_STEP = 3
"""Halves a share of the cores. A longer build's last, serial steps then fall beside the others' compiling."""


def main(job: Job) -> None:
    def wait_for_quiet() -> None:
        job.file("ready").touch()
        while not job.file("go").exists():
            time.sleep(0.02)

    with (
        disposable_workers(WORKERS_NICENESS + NICENESS_STEP * job.priority_drop),
        precompiled_headers_in(job.folders.own / "headers") if job.timed else nullcontext(),
    ):
        write_pickle(
            job.file("result"), run_phase(PhaseWork(job, wait_for_quiet, lambda job: closing(UntouchedEager(job))))
        )


if __name__ == "__main__":
    status = 0
    try:
        main(read_pickle(Path(sys.argv[1])))
    except OSError as error:
        if not is_out_of_disk(error):
            raise
        status = errno.ENOSPC  # neither the result nor the log could say so
    for process in multiprocessing.active_children():  # or an exit handler waits for an idle worker of a pool
        process.kill()
    # Exit handlers must run, to remove extracted packages; a thread that the variant left must not keep us waiting.
    atexit._run_exitfuncs()
    os._exit(status)
