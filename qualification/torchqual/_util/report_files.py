"""Where a report lies. Every pytest run asks, so this imports nothing."""

from pathlib import Path

DEFAULT_REPORT = "reports/latest"
RECORD = "qualification.json"
PAGE = "qualification.html"


def is_report_of(path: Path, folder: Path) -> bool:
    return path.resolve() in (folder.resolve(), (folder / RECORD).resolve())
