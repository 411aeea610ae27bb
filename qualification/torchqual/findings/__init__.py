"""What checks are, and what they find: frozen data, from which prose is made at the edge. No torch here."""

from torchqual.findings.caveat import Caveat, CaveatKind
from torchqual.findings.check import Check, Declared, Note, Remark, check
from torchqual.findings.finding import Cause, Finding, Kind, Status
from torchqual.findings.ids import CheckId, Phase
from torchqual.findings.limit import Basis, Limit

__all__ = [
    "Basis",
    "Cause",
    "Caveat",
    "CaveatKind",
    "Check",
    "CheckId",
    "Declared",
    "Finding",
    "Kind",
    "Limit",
    "Note",
    "Phase",
    "Remark",
    "Status",
    "check",
]
