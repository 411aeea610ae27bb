"""What a child process is to run, and the plain way to start it."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

PYTHON = (sys.executable, "-P", "-u", "-X", "faulthandler")


class Launch(NamedTuple):
    """`python -m module arguments`."""

    module: str
    arguments: tuple[str, ...]
    log: Path
    variables: dict[str, str]
    cwd: str

    @property
    def command(self) -> Sequence[str]:
        return *PYTHON, "-m", self.module, *self.arguments


class Supervised(Protocol):
    """A part of `subprocess.Popen`. A status above 128 stands for a signal."""

    def wait(self, timeout: float | None = None) -> int: ...

    def terminate(self) -> None: ...


def with_import_path(variables: dict[str, str]) -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **variables}


def start_afresh(launch: Launch, descriptors: Sequence[int] = ()) -> Supervised:
    supervisor = Path(__file__).with_name("supervisor.py")
    with launch.log.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-P", str(supervisor), str(os.getpid()), *launch.command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=launch.variables,
            cwd=launch.cwd,
            pass_fds=descriptors,
            process_group=0,  # not a session: Linux would give each an equal share of the cores, however nice it is
        )
