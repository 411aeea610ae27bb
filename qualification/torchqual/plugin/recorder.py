"""Turns pytest's reports into the run's report, and writes it. Only the controller does this."""

import os
import time
import uuid
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from torchqual._util.errors import first_line
from torchqual._util.files import read_pickle
from torchqual._util.report_files import PAGE
from torchqual.findings import Status
from torchqual.plugin import earlier
from torchqual.plugin.settings import SETTINGS, Ending

if TYPE_CHECKING:  # an unrelated run imports none of it
    from torchqual.plugin.plan import Entry, Plan
    from torchqual.plugin.workflow_log import GuardedWriter
    from torchqual.report.folder import ReportFolder
    from torchqual.report.model import CheckResult, Report, Result, Run
    from torchqual.report.secrets import Secrets

RECORDER = pytest.StashKey["Recorder"]()
ORDERLY = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.settings = config, config.stash[SETTINGS]
        self.since = time.monotonic()
        self.plan: Plan | None = None
        self.tests: dict[str, list[tuple[Entry, CheckResult]]] = {}
        """By node id, the plan's entries and checks that the test stands for."""
        self.problems: list[str] = []
        self.jobs = 1
        self.folder: ReportFolder | None = None
        self.run: Run | None = None
        self.report: Report | None = None
        self.unwritten: OSError | None = None
        # Asking for a report or a baseline says that this run is about qualifying, whatever gets collected.
        self.concerned = config.option.qualify_report is not None or self.settings.baseline is not None
        self.superseded: set[Path] = set()
        """The files of the earlier report that this run collects."""
        self.outdated = False
        """Whether one of them was skipped."""
        self.writer: GuardedWriter | None = None

    @cached_property
    def secrets(self) -> "Secrets":
        from torchqual.report.secrets import Secrets

        return Secrets(self.plan.options if self.plan else {}, self.settings.options)

    def pytest_sessionstart(self) -> None:
        config = self.config
        files = earlier.qualified_files(self.settings.report, config.rootpath)
        self.superseded = earlier.covered(files, config.args, config.invocation_params.dir)
        if self.concerned:
            self._write(unfinished=True)
        elif self.superseded:
            self._folder().withdraw()
        config.stash[earlier.ACCOUNTED_FOR] = True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        file = self.config.rootpath / report.fspath
        if report.passed or not file.is_file():
            return
        ours = file in self.superseded or any(word in file.read_bytes() for word in (b"torchqual", b"variants"))
        if report.failed and ours:
            self.concerned = True
            self._guard_the_log()
            self.problems.append(
                f"{report.nodeid} could not be collected: {report.longreprtext.splitlines()[-1][:300]}"
            )
        self.outdated |= file in self.superseded

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.jobs = len(self.config.option.tx)
        if self.plan is None and self.settings.work.exists():
            self.begin(others_selected=bool(ids))

    def begin(self, *, others_selected: bool) -> None:
        """From here on, whatever happens, the report on disk is this run's."""
        from torchqual.plugin.plan import PLAN

        self.plan = read_pickle(self.settings.work / PLAN)
        for entry in self.plan.entries:
            for check in entry.result.checks:
                self.tests.setdefault(check.nodeid, []).append((entry, check))
        self.concerned |= any(entry.selected for entry in self.plan.entries) or not others_selected
        if self.concerned:
            self._write(unfinished=True)
        elif self.folder and not self.outdated:
            self.folder.restore()
            self.superseded.clear()

    @pytest.hookimpl(tryfirst=True)  # before JUnit reads the properties
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for entry, check in self.tests.get(report.nodeid, []):
            if (ended := _ending(report)) and check.status not in (Status.FAILED, Status.INCOMPLETE):
                check.status, check.messages, check.findings, check.log = ended
            if report.when == "teardown" and not check.shared:
                report.user_properties += entry.junit_properties(check, self.settings, self.secrets)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self.outdated |= bool(self.superseded) and exitstatus not in ORDERLY
        if not (self.concerned or self.outdated):
            if self.folder:
                self.folder.restore()
            return
        if exitstatus not in ORDERLY and not self.problems:
            self.problems.append("the run was cut short")
        self.report = self._write(unfinished=False)
        if self.concerned and (self.report.verdict != "qualified" or self.unwritten) and exitstatus in ORDERLY:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(trylast=True)  # below pytest-benchmark's tables, where the eye lands
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.report is None:
            return
        from torchqual.report import github, terminal, text

        passed = self.report.verdict == "qualified"
        terminalreporter.section(f"torchqual: {text.overall(self.report)}", green=passed, red=not passed, bold=True)
        for line in terminal.summary(self.report):
            terminalreporter.line(line)
        if self.unwritten:
            terminalreporter.line(f"the report could not be written: {first_line(self.unwritten)}", red=True)
        else:
            terminalreporter.line(f"report: {self._folder().path / PAGE}")
        if os.environ.get("GITHUB_ACTIONS") == "true" and self.writer:
            for line in github.annotations(self.report):
                self.writer.command(line)

    def _guard_the_log(self) -> None:
        from torchqual.plugin.workflow_log import GuardedWriter

        if self.writer is None and self.config.pluginmanager.get_plugin("terminalreporter"):
            self.writer = GuardedWriter(self.config)

    def _folder(self) -> "ReportFolder":
        from torchqual.report.folder import FolderInUseError, ReportFolder

        if self.folder is None:
            path = self.settings.report
            try:
                self.folder = ReportFolder(path)
            except FolderInUseError as error:
                if self.config.option.qualify_report is not None:
                    self.concerned, self.superseded = False, set()
                    self.config.stash[earlier.ACCOUNTED_FOR] = True
                    raise pytest.UsageError(f"--qualify-report: {error}") from None
                self.folder = ReportFolder(path.with_name(f"{path.name}-{uuid.uuid4().hex[:6]}"))
            self.config.add_cleanup(self.folder.close)
        return self.folder

    def _write(self, *, unfinished: bool) -> "Report":
        from torchqual.report import github

        self._guard_the_log()
        report = self._assemble(unfinished=unfinished)
        try:
            self._folder().write(report, self.settings.work.glob("*"))
            self.unwritten = None
        except OSError as error:
            self.unwritten = error
        if not unfinished:
            github.write_job_summary(report)
        return report

    def _assemble(self, *, unfinished: bool) -> "Report":
        from msgspec.structs import replace

        from torchqual.report import baseline, verdict
        from torchqual.report.answers.environment import differences_from
        from torchqual.report.secrets import Secrets

        plan, settings = self.plan, self.settings
        self.run = self.run or verdict.new_run(["pytest", *map(str, self.config.invocation_params.args)], [])
        entries = plan.entries if plan else []
        results = {entry.slug: entry.gather(settings, self._folder().path) for entry in entries if entry.selected}
        run = replace(self.run, duration_s=time.monotonic() - self.since, jobs=self.jobs, shard=settings.shard)
        run.device, run.collected = settings.device or "cpu", [entry.result.id for entry in entries]
        if plan:
            run.device, run.environment, run.options = plan.device, plan.environment, plan.options
        if unfinished:
            run.problems = ["the run has not finished: it is still going, or it was killed"]
        elif not self.problems:
            lost = (
                baseline.vanished(settings.baseline, run.collected, list(results.values())) if settings.baseline else []
            )
            run.regressions = [f"baseline: {text}" for text in lost]
            for slug, result in results.items():
                self._ship(result, settings.work / slug)
        run.problems = run.problems or list(dict.fromkeys(self.problems))
        report = verdict.assemble([run], list(results.values()))
        Secrets(run.options, settings.options).hide_in_report(report)
        if settings.baseline:  # only now, since the baseline has its secrets hidden too
            run.differences = differences_from(settings.baseline, run)
        return report

    def _ship(self, result: "Result", folder: Path) -> None:
        """Only a pass puts a package in the place that `path=` names, or a snapshot in its folder."""
        folders = [file.parent for file in (folder / "shipments", *folder.glob("rank-*/shipments")) if file.exists()]
        if result.verdict != "qualified" or not folders:
            return
        from torchqual.declare.variant import Store
        from torchqual.recipes.packages.shipping import ship

        try:
            wanted = {path: built for each in reversed(folders) for path, built in Store(each).shipments().items()}
            result.shipped = [str(ship(built, path)) for path, built in wanted.items()]
        except (OSError, ValueError) as error:
            self.problems.append(f"{result.label} qualified, but its file was not put in place: {first_line(error)}")


def _ending(report: pytest.TestReport) -> Ending | None:
    """How the check ended, if this phase of its test says."""
    if told := getattr(report, "torchqual", None):
        return Ending.unpack(told)
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        return Ending(Status.FAILED, [(crash.message if crash else report.longreprtext)[:2000]], [], "")
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else getattr(report, "wasxfail", "")
        return Ending(Status.SKIPPED, [reason.removeprefix("Skipped: ")], [], "")
    return Ending(Status.HELD, [], [], "") if report.when == "call" else None
