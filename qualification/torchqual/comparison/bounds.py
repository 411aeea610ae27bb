"""The user's own limits."""

import math
from dataclasses import dataclass
from numbers import Real

STATISTICS = ("mean", "p99", "max", "relative_rms")


@dataclass(frozen=True)
class Bounds:
    """Limits on |candidate − eager|. They hold beside the rule, and replace it where there is no golden."""

    mean: float | None = None
    p99: float | None = None
    max: float | None = None
    relative_rms: float | None = None
    """RMS of the difference over RMS of the eager output."""
    mismatches: float = 0.0
    """The share of integer or boolean elements that may differ."""
    finite: bool = True
    """False admits NaN and infinities, where both sides have the same one."""

    def __post_init__(self) -> None:
        for name in (*STATISTICS, "mismatches"):
            value = getattr(self, name)
            if value is None and name in STATISTICS:
                continue
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"Bounds({name}={value!r}): give a finite number, 0 or more")
            object.__setattr__(self, name, float(value))
        if self.mismatches >= 1:
            raise ValueError(f"Bounds(mismatches={self.mismatches!r}): give a share below 1, such as 0.01 for 1%")

    @property
    def limits(self) -> dict[str, float]:
        return {name: value for name in STATISTICS if (value := getattr(self, name)) is not None}
