"""Children forked from a server that has done their common imports once. It runs none of the user's code."""

import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import NoReturn

from torchqual._util.processes.launch import Launch, Supervised, start_afresh, with_import_path
from torchqual._util.processes.supervisor import supervise

KILLED = 128 + signal.SIGKILL


class ForkServer:
    """`preload` names a module whose `preload()` does the imports, and says whether the process may then fork."""

    def __init__(self, preload: str, variables: dict[str, str]) -> None:
        self._control, theirs = multiprocessing.Pipe()
        self._sending = threading.Lock()
        with theirs:
            arguments = preload, str(theirs.fileno())
            launch = Launch(__name__, arguments, Path(os.devnull), with_import_path(variables), os.getcwd())
            self._process = start_afresh(launch, [theirs.fileno()])

    def start(self, launch: Launch) -> Supervised:
        ours, theirs = multiprocessing.Pipe()
        try:
            with theirs, self._sending:
                send_handle(self._control, theirs.fileno(), 0)
            ours.send(launch)
        except OSError:  # the server is gone
            ours.close()
            return start_afresh(launch)
        return _Forked(ours)

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
        self._control.close()


class _Forked:
    """Its supervisor says None once it has begun, and then the status. Any word to it ends the child."""

    def __init__(self, line: Connection) -> None:
        self._line = line
        self._begun = False
        self._status: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        while self._status is None:
            if not self._line.poll(timeout):
                raise subprocess.TimeoutExpired("", timeout or 0)
            try:
                self._status, self._begun = self._line.recv(), True
            except (EOFError, OSError):
                self._status = KILLED
        self._line.close()
        return self._status

    def terminate(self) -> None:
        if self._status is None:
            with suppress(OSError):
                self._line.send(None)
            if not (self._begun or self._line.poll()):  # a server that hangs must not be waited for
                self._status = KILLED


def _serve(preload: str, control: Connection) -> None:
    may_fork = False
    gc.disable()  # imports leave little garbage, and looking for it takes a fifth of their time
    with suppress(Exception):  # a fresh interpreter will say why
        may_fork = importlib.import_module(preload).preload()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        line = Connection(recv_handle(control))
        if not os.fork():
            control.close()
            _supervise(line, may_fork=may_fork)
        line.close()


def _supervise(line: Connection, *, may_fork: bool) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)
    launch = line.recv()
    line.send(None)  # which raises if nobody waits any more

    def start() -> int:
        if not (child := os.fork()):
            line.close()
            _become(launch, may_fork=may_fork)
        return child

    status = supervise(start, line.poll)
    with suppress(OSError):
        line.send(status)
    os._exit(0)


def _become(launch: Launch, *, may_fork: bool) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with launch.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(launch.cwd)
    if not may_fork:
        os.execve(sys.executable, list(launch.command), launch.variables)
    os.environ.clear()
    os.environ.update(launch.variables)
    sys.path[:] = launch.variables["PYTHONPATH"].split(os.pathsep)
    sys.argv[1:] = launch.arguments
    importlib.invalidate_caches()
    runpy.run_module(launch.module, run_name="__main__", alter_sys=True)
    sys.exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
