"""The folder that holds a report. One run at a time writes to it, and it never shows an earlier run's verdict."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from torchqual._util.errors import ReportError
from torchqual._util.files import write_text
from torchqual._util.report_files import PAGE, RECORD
from torchqual.report.measured import TRACES
from torchqual.report.model import Report
from torchqual.report.serialise import to_json
from torchqual.report.verdict import assemble, new_run


class FolderInUseError(ReportError):
    """Another run is writing its report there."""


class ReportFolder:
    """Holds the folder until it is closed, or the process ends."""

    def __init__(self, path: Path) -> None:
        self.path, self._written = path, False
        path.mkdir(parents=True, exist_ok=True)
        self._handle = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._handle)
            raise FolderInUseError(f"another run is writing its report to {path}; name another folder") from None
        except OSError:
            pass  # some network file systems cannot lock a folder

    def close(self) -> None:
        with suppress(OSError):
            fcntl.flock(self._handle, fcntl.LOCK_UN)  # a process that was forked meanwhile has it open too
        os.close(self._handle)

    def withdraw(self) -> None:
        """Hide the report that is there. Renaming works on a full disk too."""
        for shown, hidden in self._files():
            hidden.unlink(missing_ok=True)
            if shown.exists():
                shown.replace(hidden)

    def restore(self) -> None:
        for shown, hidden in self._files():
            if hidden.exists():
                hidden.replace(shown)

    def write(self, report: Report, sources: Iterable[Path] = ()) -> None:
        """`sources` are the folders in which to look for the traces that it names."""
        from torchqual.report.html import render

        for shown, hidden in self._files():
            hidden.unlink(missing_ok=True)
            if not self._written:
                shown.unlink(missing_ok=True)
        page = render(report)  # which is slow, so an interruption is to leave what this run wrote before
        (self.path / PAGE).unlink(missing_ok=True)  # so that an earlier page never sits beside this JSON
        try:
            self._keep_traces(report, sources)
            write_text(self.path / RECORD, to_json(report))
            write_text(self.path / PAGE, page)
        except BaseException:
            (self.path / RECORD).unlink(missing_ok=True)
            raise
        self._written = True

    def _keep_traces(self, report: Report, sources: Iterable[Path]) -> None:
        profiles = [result.profile for result in report.results if result.profile]
        names, folder = {side.trace for each in profiles for side in (each.eager, each.compiled)}, self.path / TRACES
        for stale in folder.glob("*.json.gz"):
            if stale.name not in names:
                stale.unlink()
        for file in (source / name for source in sources for name in names):
            if file.is_file() and not file.is_symlink() and not (folder / file.name).exists():
                folder.mkdir(exist_ok=True)
                shutil.copy(file, folder)
        with suppress(OSError):
            folder.rmdir()  # only if it is empty

    def _files(self) -> list[tuple[Path, Path]]:
        return [(self.path / name, self.path / f".{name}.earlier") for name in (RECORD, PAGE)]


def replace_with_incomplete(path: Path, command: Sequence[str]) -> None:
    """For a run that ended before it began. It leaves a folder alone that has no report, or is in use."""
    if (path / RECORD).exists() or (path / PAGE).exists():
        with suppress(OSError, FolderInUseError), closing(ReportFolder(path)) as folder:
            folder.write(assemble([new_run(command, ["the run ended before anything was collected"])], []))
