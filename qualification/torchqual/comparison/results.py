"""The outcome of a comparison: numbers and sentences, never tensors."""

import math
from dataclasses import dataclass, field

from torchqual.findings import Kind, Limit


@dataclass(frozen=True)
class Mismatch:
    kind: Kind
    path: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.path}: {self.detail}"


@dataclass(frozen=True)
class OutputComparison:
    """One tensor. `mean`, `p99` and `max` are of |candidate − eager|."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    mean: float = 0.0
    p99: float = 0.0
    max: float = 0.0
    worst: tuple[int, ...] = ()
    """Where `max` is."""
    rms: float = 0.0
    """Of the output itself."""
    noise: float | None = None
    """Eager's mean distance from golden, where the rule applied."""
    limits: tuple[Limit, ...] = ()
    sensitivity: dict[str, float] = field(default_factory=dict)
    """The least `bias` on every element, and the least `local` fault in one, that are sure to fail."""
    octaves: dict[str, dict[int, int]] = field(default_factory=dict)
    """Counts of elements by floor(log2(error)): `candidate`, and `eager` where the rule applied."""

    @property
    def nearest(self) -> Limit | None:
        return max(self.limits, key=lambda limit: limit.used, default=None)


@dataclass(frozen=True)
class Comparison:
    mismatches: tuple[Mismatch, ...] = ()
    outputs: tuple[OutputComparison, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not self.mismatches

    def __bool__(self) -> bool:
        return self.passed

    @property
    def reasons(self) -> tuple[str, ...]:
        return tuple(map(str, self.mismatches))

    @property
    def mean(self) -> float:
        """Of |candidate − eager|: the largest over the outputs, NaN where none could be measured."""
        return max((output.mean for output in self.outputs), default=math.nan)

    @property
    def p99(self) -> float:
        return max((output.p99 for output in self.outputs), default=math.nan)

    @property
    def max(self) -> float:
        return max((output.max for output in self.outputs), default=math.nan)

    def __repr__(self) -> str:
        verdict = "passed" if self.passed else "; ".join(self.reasons)
        return f"<Comparison {verdict} (mean {self.mean:.3g}, p99 {self.p99:.3g}, max {self.max:.3g})>"
