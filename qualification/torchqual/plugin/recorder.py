"""Turns pytest's reports into the run's record, and writes it. Only the controller does this."""

import os
import shlex
import shutil
import time
import uuid
from datetime import UTC, datetime
from typing import Any

import pytest

from torchqual.plugin.settings import SETTINGS

RECORDER = pytest.StashKey["Recorder"]()


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.settings = config, config.stash[SETTINGS]
        self.started, self.since = datetime.now(UTC), time.monotonic()
        self.plan: dict[str, Any] | None = None
        self.tests: dict[str, list[tuple[dict[str, Any], dict[str, Any]]]] = {}
        """By node id, the plan's entries and checks that the test stands for."""
        self.problems: list[str] = []
        self.jobs = 1
        self.report: dict[str, Any] | None = None
        # Asking for a report or a baseline says that this run is about qualifying, whatever gets collected.
        self.concerned = config.option.qualify_report is not None or self.settings.baseline is not None

    def pytest_sessionstart(self) -> None:
        if self.concerned:
            self._write(unfinished=True)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            file = self.config.rootpath / report.fspath
            ours = file.is_file() and any(word in file.read_bytes() for word in (b"torchqual", b"variants"))
            self.concerned |= ours
            self.problems += [f"{report.fspath} could not be collected"] * ours

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.jobs = len(self.config.option.tx)
        if self.plan is None and (self.settings.work / "plan.json").exists():
            self.begin(others_selected=bool(ids))

    def begin(self, *, others_selected: bool) -> None:
        """From here on, whatever happens, the report on disk is this run's."""
        from torchqual.report.files import read_json
        from torchqual.report.record import is_selected

        self.plan = read_json(self.settings.work / "plan.json")
        for entry in self.plan["entries"]:
            for check in entry["checks"]:
                self.tests.setdefault(check["nodeid"], []).append((entry, check))
        self.concerned |= any(map(is_selected, self.plan["entries"])) or not others_selected
        if self.concerned:
            self._write(unfinished=True)

    @pytest.hookimpl(tryfirst=True)  # before JUnit reads the properties
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for entry, check in self.tests.get(report.nodeid, []):
            if (ended := _ending(report)) and check["status"] not in ("failed", "incomplete"):
                check.update(ended)
            if report.when == "teardown" and not check["shared"]:
                from torchqual.report.record import junit_properties

                report.user_properties += junit_properties(entry, check, self.settings.work / entry["slug"])

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self.concerned:
            return
        orderly = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
        if exitstatus not in orderly and not self.problems:
            self.problems.append("the run was cut short")
        self.report = self._write(unfinished=False)
        if self.report["verdict"] != "qualified" and exitstatus in orderly:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(trylast=True)  # below pytest-benchmark's tables, where the eye lands
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.report is None:
            return
        from torchqual.report import github, terminal
        from torchqual.report.files import PAGE

        passed = self.report["verdict"] == "qualified"
        terminalreporter.section(f"torchqual: {self.report['verdict']}", green=passed, red=not passed, bold=True)
        for line in terminal.summary(self.report):
            terminalreporter.line(line)
        terminalreporter.line(f"report: {self.settings.report / PAGE}")
        if os.environ.get("GITHUB_ACTIONS") == "true":
            for line in github.annotations(self.report):
                terminalreporter.line(line)

    def _write(self, *, unfinished: bool) -> dict[str, Any]:
        from torchqual.report import baseline, github, record
        from torchqual.report.files import write_report

        plan = self.plan or {"device": self.settings.device or "cpu", "environment": {}, "options": {}, "entries": []}
        entries, settings = plan["entries"], self.settings
        results = [
            record.gather(entry, settings.work / entry["slug"]) for entry in entries if record.is_selected(entry)
        ]
        ids = [entry["id"] for entry in entries]
        run = {
            "id": uuid.uuid4().hex,
            "device": plan["device"],
            "environment": plan["environment"],
            "options": plan["options"],
            "command": shlex.join(["pytest", *map(str, self.config.invocation_params.args)]),
            "started": self.started.isoformat(timespec="seconds"),
            "duration_s": time.monotonic() - self.since,
            "jobs": self.jobs,
            "shard": settings.shard and list(settings.shard),
            "collected": ids,
            "problems": ["the run has not finished: it is still going, or it was killed"]
            if unfinished
            else list(dict.fromkeys(self.problems)),
            "regressions": baseline.vanished(settings.baseline, ids, results)
            if settings.baseline and not unfinished and not self.problems
            else [],
        }
        report = record.assemble([run], [result | {"run": 0} for result in results])
        if unfinished:
            shutil.rmtree(settings.report / record.FAILURES, ignore_errors=True)
        write_report(settings.report, report)
        if not unfinished:
            github.write_job_summary(report)
        return report


def _ending(report: pytest.TestReport) -> dict[str, Any] | None:
    """How the check ended, if this phase of its test says."""
    if hasattr(report, "torchqual"):
        return report.torchqual
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        return {"status": "failed", "messages": [(crash.message if crash else report.longreprtext)[:2000]]}
    if report.skipped:
        reason = (
            report.longrepr[2].removeprefix("Skipped: ")
            if isinstance(report.longrepr, tuple)
            else getattr(report, "wasxfail", "")
        )
        # pytest-benchmark's --benchmark-skip and --benchmark-only select by skipping.
        return {"status": "deselected" if "(--benchmark-" in reason else "skipped", "messages": [reason]}
    return {"status": "held"} if report.when == "call" else None
