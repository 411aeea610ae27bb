"""An earlier run's report, which must not pass for this run's when this one ends early."""

import argparse
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pytest

from torchqual._util.report_files import DEFAULT_REPORT, RECORD, is_report_of

ACCOUNTED_FOR = pytest.StashKey[bool]()
"""Set once something else answers for the report, or the run is only for information."""


def qualified_files(folder: Path, root: Path) -> set[Path]:
    """The test files that the report in this folder speaks for."""
    if not (folder / RECORD).is_file():
        return set()  # without importing anything, as in most runs
    from torchqual._util.errors import ReportError
    from torchqual.report.serialise import read_report

    with suppress(ReportError):
        return {root / each.partition("::")[0] for run in read_report(folder).runs for each in run.collected}
    return set()


def covered(files: set[Path], arguments: Sequence[str], here: Path) -> set[Path]:
    """Those that a run with these arguments would collect. One that names no path collects all."""
    named = [Path(os.path.abspath(here / each.partition("::")[0])) for each in arguments if not each.startswith("-")]
    named = [path for path in named if os.path.exists(path)]
    return {file for file in files if not named or any(file.is_relative_to(path) for path in named)}


def replace_unless_accounted_for(config: pytest.Config) -> None:
    """For a run that ended before its session began, as after a usage error. Its options may never have been parsed."""
    if ACCOUNTED_FOR in config.stash or "PYTEST_XDIST_WORKER" in os.environ:
        return
    given, here = list(map(str, config.invocation_params.args)), config.invocation_params.dir
    arguments = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *given]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--qualify-report", "--qualify-baseline", "--qualify-cache", "--qualify-failures", "--clip"):
        parser.add_argument(flag, nargs="?")
    parser.add_argument("--collect-only", "--co", "--help", "-h", "--version", dest="informs", action="count")
    known, rest = parser.parse_known_args(arguments)
    folder = here / os.path.expanduser(known.qualify_report or DEFAULT_REPORT)
    asked = any(each.startswith("--qualify-") for each in arguments)
    if known.informs or not (asked or covered(qualified_files(folder, config.rootpath), rest, here)):
        return
    if not (known.qualify_baseline and is_report_of(here / known.qualify_baseline, folder)):
        from torchqual.report.folder import replace_with_incomplete

        replace_with_incomplete(folder, ["pytest", *given])
