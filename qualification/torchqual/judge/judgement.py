"""What some checks found."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from torchqual.comparison import OutputComparison
from torchqual.findings import Caveat, Check, CheckId, Finding, Remark
from torchqual.record.reference import Reference
from torchqual.report.measured import Ties

Evidence = TypeVar("Evidence")


class Measurement(NamedTuple):
    """The figures of one tensor that was compared by value."""

    check: CheckId
    call: int
    repeat: int
    output: OutputComparison


@dataclass
class Judgement:
    findings: list[Finding] = field(default_factory=list)
    caveats: list[Caveat] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    measured: list[Measurement] = field(default_factory=list)
    completed: set[CheckId] = field(default_factory=set)
    """The checks that ran to their end. Only those can hold."""
    ties: Ties | None = None
    reference: Reference | None = None
    """What the candidate was compared with, which may have followed its choices."""

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.failed]

    def run(self, check: Check[Evidence], evidence: Evidence) -> None:
        self.add(check.find(evidence))
        self.completed.add(check.id)

    def add(self, remarks: Iterable[Remark]) -> None:
        for remark in remarks:
            if isinstance(remark, Finding):
                self.findings.append(remark)
            elif isinstance(remark, Caveat):
                if remark not in self.caveats:
                    self.caveats.append(remark)
            elif remark.text not in self.notes:
                self.notes.append(remark.text)
