"""What a run is to do, and each variant's result as it stands. No torch here."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from torchqual.execute.result import PhaseResult
from torchqual.findings import Caveat, CaveatKind, Phase, Status
from torchqual.findings.ids import ACCURACY_CHECKS
from torchqual.plugin.settings import Settings
from torchqual.report import text
from torchqual.report.answers.variants import pace_of
from torchqual.report.model import CheckResult, Environment, Result
from torchqual.report.secrets import Secrets
from torchqual.report.verdict import verdict_of

PLAN = "plan.pickle"


@dataclass
class Entry:
    """One variant."""

    result: Result
    """What is known before anything runs, and its checks as they end."""
    slug: str

    @property
    def selected(self) -> bool:
        return any(check.status is not Status.DESELECTED and not check.shared for check in self.result.checks)

    def gather(self, settings: Settings, report: Path | None = None) -> Result:
        """With what its phases found. `report` is the report's folder."""
        kept = (PhaseResult.kept(settings.work / self.slug, phase) for phase in Phase)
        phases, checks = [each for each in kept if each], self.result.checks
        figures = {name: value for each in phases for name, value in asdict(each.measured).items() if value is not None}
        result = replace(self.result, **figures)
        left_out = [
            check.name for check in checks if check.status is Status.DESELECTED and check.name in ACCURACY_CHECKS
        ]
        caveats = [caveat for each in phases for caveat in each.caveats]
        if left_out:
            caveats.append(Caveat(CaveatKind.CHECK_DESELECTED, f"left out: {', '.join(dict.fromkeys(left_out))}"))
        result.caveats = list(dict.fromkeys(caveats))
        result.notes = list(dict.fromkeys(note for each in phases for note in each.notes))
        found = [finding for each in phases for finding in each.findings]
        result.verdict, result.reason = verdict_of(
            checks,
            known_failure=bool(result.known_failure),
            unreported=[finding for finding in found if finding.failed and finding.check in left_out],
            disqualifying=[caveat for caveat in result.caveats if settings.refuses(caveat)],
        )
        used = [output.used for output in result.compared if output.limits]
        result.margin = 1 - max(used) if used else None
        if any(each.stopped for each in phases) and (failures := settings.failures / self.slug).exists():
            result.failure_folder = os.path.relpath(failures, report or settings.report)
        return result

    def junit_properties(self, check: CheckResult, settings: Settings, secrets: Secrets) -> list[tuple[str, object]]:
        """The check's status; and on the last of a variant's tests to end, its verdict and key figures."""
        properties: dict[str, object] = {"model": self.result.model, "variant": self.result.variant}
        properties["status"] = check.status.value
        if all(each.status is not Status.NOT_RUN or each.messages for each in self.result.checks if not each.shared):
            result = self.gather(settings)
            properties |= {"verdict": result.verdict.value, "margin": result.margin}
            properties["caveats"] = ",".join(dict.fromkeys(caveat.kind for caveat in result.caveats)) or None
            properties["summary"] = text.verdict_label(result) + text.weakened(result)
            for caveat in result.caveats:
                properties.setdefault(f"caveat.{caveat.kind}", secrets.hide(text.with_cure(caveat)))
            properties |= {f"metric.{metric.name}": metric.value for metric in result.metrics or ()}
            if result.latency:
                properties |= {"speedup": result.latency.speedup, "pace": pace_of(result.latency).value}
            if start := result.startup:
                properties |= {"cold_s": start.cold_s, "warm_s": start.warm_s, "warm_retuned": start.warm_retuned}
        return [(f"torchqual.{name}", value) for name, value in properties.items() if value is not None]


@dataclass
class Plan:
    device: str
    environment: Environment
    options: dict[str, Any]
    entries: list[Entry]
