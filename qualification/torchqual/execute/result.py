"""What one phase found. It needs no torch, so that pytest-xdist's controller can read it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from torchqual._util.errors import DISK_FULL
from torchqual._util.files import read_pickle, write_pickle
from torchqual.findings import Caveat, CheckId, Finding, Kind, Phase, Status
from torchqual.report.measured import Measured


@dataclass
class PhaseResult:
    findings: list[Finding] = field(default_factory=list)
    caveats: list[Caveat] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    measured: Measured = field(default_factory=Measured)
    completed: set[CheckId] = field(default_factory=set)
    """The checks that ran to their end. Only those can hold."""
    breakdown: Finding | None = None
    """Why the phase did not reach its own end."""
    made_all_calls: bool = False
    """Without that, no later phase runs."""
    short_of_memory: bool = False
    """Whether it failed, or proved less than it could have, for lack of memory."""
    spoilt_device: bool = False
    """Whether a rejected call tripped an assertion on the GPU, after which no process can end in good order."""
    log: str = ""
    """The end of it, where something went wrong."""

    @property
    def stopped(self) -> list[Finding]:
        """Whatever keeps a check from holding."""
        return [*self.findings, *filter(None, [self.breakdown])]

    @property
    def broke_off(self) -> bool:
        return self.breakdown is not None or any(each.kind is Kind.ERROR for each in self.findings)

    @property
    def died(self) -> bool:
        return self.breakdown is not None and self.breakdown.kind in (Kind.CRASH, Kind.TIMEOUT)

    def excuse_a_full_disk(self) -> None:
        """What could not be written says nothing about the variant."""

        def excused(finding: Finding) -> Finding:
            return replace(finding, status=Status.INCOMPLETE) if DISK_FULL in finding.text else finding

        self.findings = [excused(each) for each in self.findings]
        self.breakdown = self.breakdown and excused(self.breakdown)

    def keep(self, folder: Path, phase: Phase) -> None:
        write_pickle(folder / f"{phase}.done", self)

    @staticmethod
    def kept(folder: Path, phase: Phase) -> "PhaseResult | None":
        path = folder / f"{phase}.done"
        return read_pickle(path) if path.exists() else None
