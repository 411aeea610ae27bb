"""A process that removes a folder after this one was killed."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Its input ends when this process does. The supervisors then need a moment to end the children, which write there too.
SCRIPT = 'read -r _; sleep 2; rm -rf -- "$1"'


@contextmanager
def removed_if_killed(folder: Path) -> Iterator[None]:
    with subprocess.Popen(
        ["/bin/sh", "-c", SCRIPT, "torchqual-janitor", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of a signal to the whole group
    ) as janitor:
        try:
            yield
        finally:
            janitor.kill()
