"""Why a pass is weaker than it could be."""

from dataclasses import dataclass
from enum import StrEnum


class CaveatKind(StrEnum):
    NO_GOLDEN = "no_golden"


@dataclass(frozen=True)
class Caveat:
    kind: CaveatKind
    text: str
