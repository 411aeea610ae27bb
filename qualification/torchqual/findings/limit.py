"""One statistic of an error, measured against allowed."""

import math
from dataclasses import dataclass
from enum import StrEnum


class Basis(StrEnum):
    """Where a limit comes from."""

    RULE = "rule"
    """Eager's own distance from golden."""
    DIRECT = "direct"
    """The precision's default limits, against eager."""
    BOUNDS = "bounds"
    EXACT = "exact"


@dataclass(frozen=True)
class Limit:
    statistic: str
    measured: float
    allowed: float
    basis: Basis
    where: str = ""

    @property
    def held(self) -> bool:
        return self.measured <= self.allowed

    @property
    def used(self) -> float:
        """The share of the limit that is used up."""
        if self.allowed:
            return self.measured / self.allowed
        return 0.0 if self.held else math.inf
