"""A process that removes a folder after this one was killed. SIGTERM too ends pytest without its clean-ups."""

import subprocess
from collections.abc import Callable
from pathlib import Path

# Its input ends when this process does. The supervisors then need a moment to end the children, which write there too.
SCRIPT = 'read -r _; sleep 2; rm -rf -- "$1"'


def start_janitor(folder: Path) -> Callable[[], None]:
    """Returns the function that dismisses it."""
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", SCRIPT, "torchqual-janitor", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of a signal to the whole group
    )

    def dismiss() -> None:
        with janitor:
            janitor.kill()

    return dismiss
