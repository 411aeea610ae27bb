"""Progress lines while children compile."""

import time
from contextlib import nullcontext

import pytest

from torchqual.report.terminal import printable

QUIET_SECONDS = 30


class Progress:
    """On a terminal, one live line for each running job. In a log, a line when it starts and then every half minute."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.live = 0
        self.shown: dict[str, float] = {}

    def __call__(self, ended: list[str], running: list[str]) -> None:
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        capture = self.config.pluginmanager.get_plugin("capturemanager")
        if terminal is None or hasattr(self.config, "workerinput"):
            return
        writer, now = self.config.get_terminal_writer(), time.monotonic()
        if not terminal.isatty():
            running = [line for line in running if now - self.shown.get(line.rpartition(": ")[0], -1e9) > QUIET_SECONDS]
            self.shown |= {line.rpartition(": ")[0]: now for line in running}
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            if (ended or running) and writer.width_of_current_line:
                writer.line()
            writer.write("\x1b[F\x1b[2K" * self.live)
            for line in ended + running:
                text = f"torchqual: {printable(' '.join(line.split()))}"
                writer.line(text[: writer.fullwidth - 1] if terminal.isatty() else text)
            writer.flush()
        self.live = len(running) if terminal.isatty() else 0
