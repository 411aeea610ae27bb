"""GitHub Actions obeys commands that it finds in a job's log, and pytest prints users' text there."""

import re
from typing import Any

import pytest

from torchqual.report.terminal import defused


class GuardedWriter:
    """Defuses all that pytest's terminal writes from now on, since a traceback does not pass through our hands.

    It does not ask whether this is Actions: a container there prints to the same log without its variables.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.writer = config.get_terminal_writer()
        self.unguarded = self.writer.write
        self.line = ""
        """What has been written since the last line break."""
        patch = pytest.MonkeyPatch()
        patch.setattr(self.writer, "write", self._write)
        config.add_cleanup(patch.undo)

    def command(self, line: str) -> None:
        """One of our own."""
        self.unguarded(f"\n{line}\n" if self.line else f"{line}\n")
        self.line = ""

    def _write(self, words: str, **style: Any) -> None:
        words = defused(words, after=self.line)
        self.line = re.split(r"[\r\n]", self.line + words)[-1]
        self.unguarded(words, **style)
