"""The plugin's command-line options. Imports nothing heavy."""

import argparse
import json
import math
import os
import pickle
import re
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from torchqual._util.report_files import DEFAULT_REPORT, is_report_of
from torchqual.findings import Caveat, CaveatKind, Finding, Status

if TYPE_CHECKING:
    from torchqual.report.model import Report

SETTINGS = pytest.StashKey["Settings"]()
COLLECTED = pytest.StashKey[list[pytest.Function]]()
"""Every test of every qualification, selected or not."""
ENDING = pytest.StashKey["Ending"]()


class Ending(NamedTuple):
    """How a test's check ended, where a pytest outcome alone would not say."""

    status: Status
    messages: list[str]
    findings: list[Finding]
    log: str

    def pack(self) -> str:
        """As text, which can travel from pytest-xdist's workers."""
        return pickle.dumps(self).hex()

    @staticmethod
    def unpack(text: str) -> "Ending":
        return pickle.loads(bytes.fromhex(text))


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("torchqual", "qualifying compiled models").addoption
    add("--qualify-device", metavar="DEVICE", help="cpu, cuda or cuda:N (default: cuda if present, else cpu)")
    add("--qualify-report", metavar="DIR", help="where the HTML and JSON go (default: reports/latest)")
    add("--qualify-baseline", metavar="JSON", help="an earlier report; fail on what has become worse since")
    add("--qualify-snapshot", metavar="DIR", help="also judge against the results that are kept there")
    add("--qualify-snapshot-update", action="store_true", help="keep the results of each variant that qualifies there")
    add("--qualify-strict", action="store_true", help="a caveat about accuracy makes the verdict incomplete")
    add(
        "--qualify-allow",
        metavar="CAVEAT",
        choices=[kind.value for kind in CaveatKind],
        action="append",
        default=[],
        help="a kind of caveat that --qualify-strict admits",
    )
    add("--qualify-failures", metavar="DIR", help="where a failure leaves its log and tensors (default: .torchqual)")
    add("--qualify-command", help=argparse.SUPPRESS)  # how to run a file again that will be gone
    add("--qualify-timeout", metavar="SECONDS", type=_seconds, default=3600.0, help="for each build (default: 3600)")
    add("--qualify-jobs", metavar="N", type=_count, help="children at once (default: as cores and memory allow)")
    add("--qualify-cache", metavar="DIR", help="the compile cache when timing is deselected (default: torch's own)")
    add("--qualify-kernels", action="store_true", help="judge each kernel in fp32 too, as in 16 bits by default")
    add("--qualify-diagnose", action="store_true", help="find the stage, setting and submodule behind each failure")
    add("--qualify-profile", action="store_true", help="list each side's top kernels by time, and keep its trace")
    add("--qualify-shard", metavar="I/N", type=_shard, help="run only the I-th of N shares of the variants")
    add(
        "--qualify-option",
        metavar="KEY=VALUE",
        type=_option,
        action="append",
        default=[],
        help="an entry of self.options",
    )


@dataclass(frozen=True)
class Settings:
    device: str | None
    report: Path
    failures: Path
    baseline: "Report | None"
    snapshot: Path | None
    snapshot_update: bool
    strict: bool
    allowed: frozenset[str]
    command: str | None
    timeout: float
    jobs: int | None
    cache: Path | None
    kernels: bool
    diagnose: bool
    profile: bool
    shard: tuple[int, int] | None
    options: dict[str, Any]
    work: Path
    """Scratch space that the run's processes share. It is made only when something is qualified."""
    worker: int | None
    """The number of this pytest-xdist worker."""

    def refuses(self, caveat: Caveat) -> bool:
        return self.strict and caveat.about_accuracy and caveat.kind not in self.allowed

    @classmethod
    def read(cls, config: pytest.Config) -> "Settings":
        option, here = config.option, config.invocation_params.dir
        worker = getattr(config, "workerinput", None)
        report = _folder("--qualify-report", here, option.qualify_report) or here / DEFAULT_REPORT
        baseline = None if option.qualify_baseline is None else _baseline(here / option.qualify_baseline, report)
        if option.qualify_device is not None and not worker:
            from torchqual.plugin.environment import resolve_device

            try:
                resolve_device(option.qualify_device)
            except ValueError as error:
                raise pytest.UsageError(f"--qualify-device: {error}") from None
        if option.qualify_snapshot_update and option.qualify_snapshot is None:
            raise pytest.UsageError("--qualify-snapshot-update needs --qualify-snapshot DIR, to know where to write")
        snapshot = None if option.qualify_snapshot is None else here / os.path.expanduser(option.qualify_snapshot)
        return cls(
            snapshot=_folder("--qualify-snapshot", here, option.qualify_snapshot)
            if option.qualify_snapshot_update
            else snapshot,
            snapshot_update=option.qualify_snapshot_update,
            device=option.qualify_device,
            report=report,
            failures=_folder("--qualify-failures", here, option.qualify_failures) or here / ".torchqual",
            strict=option.qualify_strict,
            allowed=frozenset(option.qualify_allow),
            command=option.qualify_command,
            baseline=baseline,
            timeout=option.qualify_timeout,
            jobs=option.qualify_jobs,
            cache=_folder("--qualify-cache", here, option.qualify_cache),
            kernels=option.qualify_kernels,
            diagnose=option.qualify_diagnose,
            profile=option.qualify_profile,
            shard=option.qualify_shard and tuple(option.qualify_shard),
            options=dict(option.qualify_option),
            work=Path(
                worker["torchqual_work"] if worker else f"{tempfile.gettempdir()}/torchqual-{uuid.uuid4().hex[:12]}"
            ),
            worker=int(re.sub(r"\D", "", worker["workerid"]) or 0) if worker else None,
        )


def _baseline(path: Path, report: Path) -> "Report":
    from torchqual._util.errors import ReportError
    from torchqual.report.serialise import read_report

    if is_report_of(path, report):
        raise pytest.UsageError(
            f"--qualify-baseline: {path} is this run's own report, which the run would overwrite, so that a "
            "regression passed on the next try; copy it elsewhere, or give another --qualify-report"
        )
    try:
        baseline = read_report(path)
    except ReportError as error:
        raise pytest.UsageError(f"--qualify-baseline: {error}") from None
    if all(result.outputs is None for result in baseline.results):
        raise pytest.UsageError(f"--qualify-baseline: the run behind {path} measured nothing")
    return baseline


def _folder(flag: str, here: Path, text: str | None) -> Path | None:
    if text is None:
        return None
    path = here / os.path.expanduser(text)
    existing = next(each for each in (path, *path.parents) if each.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise pytest.UsageError(f"{flag}: {existing} is not a folder that can be written to")
    return path


def _seconds(text: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e\d+)?", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shard; give 1/3, 2/3 or 3/3, say")
    return int(found[1]), int(found[2])


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value
