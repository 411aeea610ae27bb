"""Child Python processes that may crash or hang at no cost to the caller."""

import errno
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchqual._util.errors import DISK_FULL
from torchqual._util.processes.launch import Launch, Supervised, start_afresh, with_import_path

HOST = "torchqual-host"
"""The name of the plugin that makes a child's pytest session run one phase. There our own plugin only collects."""


@dataclass(frozen=True)
class Fault:
    """How a process went wrong, as the predicate of a sentence."""

    text: str
    timed_out: bool = False
    killed: bool = False
    """By SIGKILL, as when the machine runs out of memory."""

    def __str__(self) -> str:
        return self.text


def run_module(
    module: str,
    argument: Path,
    log: Path,
    *,
    timeout: float | None,
    environment: Mapping[str, str] | None = None,
    cancel: threading.Event | None = None,
    cwd: str | None = None,
    paused: Callable[[], bool] = lambda: False,
    start: Callable[[Launch], Supervised] = start_afresh,
) -> Fault | None:
    """Run `python -m module argument` with this process's import path. Returns how it went wrong, or None.

    Time while `paused()` does not count toward the timeout.
    """
    variables = with_import_path(dict(environment or {}))
    process = start(Launch(module, (str(argument),), log, variables, cwd or os.getcwd()))
    spent, last = 0.0, time.monotonic()
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return _describe(process.wait(0.1))
            now = time.monotonic()
            spent, last = spent + (0.0 if paused() else now - last), now
            if timeout is not None and spent > timeout:
                return Fault(f"timed out after {timeout:g} s", timed_out=True)
            if cancel and cancel.is_set():
                return Fault("was cancelled")
    finally:
        process.terminate()
        process.wait()


def log_tail(log: Path, lines: int = 60) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 32_000))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])


def _describe(status: int) -> Fault | None:
    if status - 128 == signal.SIGKILL:
        return Fault("was killed by SIGKILL, as when the machine runs out of memory", killed=True)
    if status - 128 in set(signal.Signals):
        return Fault(f"was killed by {signal.Signals(status - 128).name}")
    if status == errno.ENOSPC:
        return Fault(f"ended because {DISK_FULL}")
    return Fault(f"exited with status {status}") if status else None
