"""`supervisor.py PARENT COMMAND...`: run the command, and leave none of its descendants behind.

A process of its own, so that it acts even when the command is stuck in native code or the parent was killed.
"""

import ctypes
import fcntl
import os
import signal
import sys
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36


def supervise(start: Callable[[], int], abandoned: Callable[[], bool]) -> int:
    """`start` returns the id of a child process. A status above 128 stands for the signal that ended it."""
    # Orphans, daemons included, now become our children, where we can find them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with suppress(OSError):  # when memory runs out, the kernel is to end one of these, not the process that waits
        Path("/proc/self/oom_score_adj").write_text("500")
    # Leave the terminal, so that a prompt for a password fails at once, and does not stop the command for good.
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)
    signals: list[int] = []  # not an Event, whose lock the handler may find held by the code that it interrupts
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    child, status = start(), -signal.SIGKILL.value
    while not (abandoned() or signals):
        time.sleep(0.02)
        if (ended := os.waitpid(child, os.WNOHANG))[0]:
            status = os.waitstatus_to_exitcode(ended[1])
            break
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    parent, command = int(sys.argv[1]), sys.argv[2:]
    sys.exit(supervise(lambda: os.posix_spawn(command[0], command, os.environ), lambda: os.getppid() != parent))
