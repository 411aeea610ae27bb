"""What checks are, and what they find: frozen data, from which prose is made at the edge. No torch here."""

from torchqual.findings.caveat import Caveat, CaveatKind
from torchqual.findings.finding import Finding, Kind, Status
from torchqual.findings.limit import Basis, Limit

__all__ = ["Basis", "Caveat", "CaveatKind", "Finding", "Kind", "Limit", "Status"]
