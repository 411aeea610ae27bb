"""The names of the built-in checks, and of the phases that they run in."""

from enum import StrEnum, auto


class CheckId(StrEnum):
    COMPILED_CODE_RAN = auto()
    STRUCTURE = auto()
    FINITE = auto()
    ERROR = auto()
    SIDE_EFFECTS = auto()
    GRADIENTS = auto()
    KERNELS = auto()
    LOSSY_BUDGET = auto()
    METRICS = auto()
    SWEEP = auto()
    SNAPSHOT = auto()
    REJECTED = auto()
    COLD_START = auto()
    RESTART = auto()
    CARRIED_CACHE = auto()
    WARM_START_BUDGET = auto()
    EAGER_LATENCY = auto()
    COMPILED_LATENCY = auto()
    SPEEDUP_BUDGET = auto()
    KNOWN_FAILURE = auto()
    BASELINE = auto()


ACCURACY_CHECKS = frozenset(
    {
        CheckId.COMPILED_CODE_RAN,
        CheckId.STRUCTURE,
        CheckId.FINITE,
        CheckId.ERROR,
        CheckId.SIDE_EFFECTS,
        CheckId.GRADIENTS,
        CheckId.KERNELS,
        CheckId.LOSSY_BUDGET,
        CheckId.METRICS,
        CheckId.SWEEP,
        CheckId.SNAPSHOT,
        CheckId.REJECTED,
    }
)
LATENCY_CHECKS = frozenset({CheckId.EAGER_LATENCY, CheckId.COMPILED_LATENCY, CheckId.SPEEDUP_BUDGET})
QUIET_CHECKS = LATENCY_CHECKS | {CheckId.WARM_START_BUDGET}
"""Those that mean nothing while other work shares the machine."""
TIMING_CHECKS = QUIET_CHECKS | {CheckId.COLD_START, CheckId.RESTART, CheckId.CARRIED_CACHE}


class Phase(StrEnum):
    """One process's work on one variant."""

    REFERENCE = auto()
    """Eager and golden, ahead of the build."""
    BUILD = auto()
    WARM = auto()
    FOLDER = auto()
    """A start from a cache that was moved."""
    ARTIFACTS = auto()
    """A start from torch's cache artifacts."""
    DIAGNOSE = auto()
    REVIEW = auto()
    """In pytest's own process, on what the other phases found."""
