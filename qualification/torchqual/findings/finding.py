"""One thing that stops a check from holding."""

from dataclasses import KW_ONLY, dataclass
from enum import StrEnum, auto

from torchqual.findings.ids import CheckId


class Kind(StrEnum):
    STRUCTURE = "structure"
    SHAPE = "shape"
    DTYPE = "dtype"
    DEVICE = "device"
    NON_FINITE = "non-finite"
    NON_FINITE_IN_BOTH = "non-finite in both"
    VALUES = "values"
    CHOICE = "choice"
    """A discrete choice that differs from eager's, and was no tie."""
    DISTRIBUTION = "distribution"
    MUTATION = "mutation"
    ALIASING = "aliasing"
    STATE = "state"
    UPDATE = "update"
    GRADIENT = "gradient"
    KERNEL = "kernel"
    ACCEPTED = "accepted"
    """The variant answered a call that eager refuses."""
    NOT_COMPILED = "not compiled"
    COMPILED_REFERENCE = "reference"
    CACHE_MISS = "cache miss"
    CACHE_BYPASS = "cache bypass"
    RETUNED = "re-tuned"
    BUDGET = "budget"
    BASELINE = "baseline"
    KNOWN_FAILURE = "known failure"
    ERROR = "error"
    """The variant raised."""
    CRASH = "crash"
    TIMEOUT = "timeout"

    UNSEEN = "unseen"
    """A value that could not be opened, and so was not compared."""
    NOTHING_COMPARED = "nothing compared"
    SNAPSHOT = "snapshot"
    """It is missing, unreadable, or of other inputs or weights."""
    NEVER_RUN = "never run"
    RANDOM = "random"
    UNREPEATABLE = "unrepeatable"
    DECLARATION = "declaration"
    EAGER = "eager"
    """The eager side raised."""
    INTERNAL = "torchqual"
    """A fault of our own, or a torch that we cannot observe."""


class Status(StrEnum):
    """How a check ended. A finding has one of the first three."""

    FAILED = "failed"
    INCOMPLETE = "incomplete"
    SKIPPED = "skipped"
    HELD = "held"
    DESELECTED = "deselected"
    NOT_RUN = "not run"
    NOT_MEASURED = "not measured"


class Cause(StrEnum):
    """What sets a wrong call apart from the right ones before it."""

    STEADY_STATE = auto()
    RESET = auto()
    OVERLAP = auto()
    LAYOUT = auto()
    SCALAR = auto()
    SHAPE = auto()
    STATE = auto()
    INPUT = auto()


_CAUSES = {
    Cause.STEADY_STATE: "The first call of this input is right, so the fault is in what repeated calls run",
    Cause.RESET: "The first call of this input is right, so `reset` may not reach this variant's state; "
    "a package keeps buffers of its own",
    Cause.OVERLAP: "Call 1 is right; here the arguments overlap in memory",
    Cause.LAYOUT: "Call 1 is right; here an argument has other strides",
    Cause.SCALAR: "Call 1 is right; here a scalar argument differs, which may have been baked in",
    Cause.SHAPE: "Call 1 is right; here an argument has another shape",
    Cause.STATE: "Call 1 is right; this call depends on the state that earlier ones left",
    Cause.INPUT: "Call 1 is right; the arguments here differ only in value, so those or the number of calls set it off",
}


@dataclass(frozen=True)
class Finding:
    check: CheckId | None
    """None where a whole phase broke."""
    kind: Kind
    text: str
    _: KW_ONLY
    status: Status = Status.FAILED
    call: int | None = None
    """Which of the inputs, counted from 1."""
    repeat: int = 0
    """How often that input had been called before."""
    path: str | None = None
    point: str | None = None
    """An input that was not declared, such as one of a sweep."""
    cause: Cause | None = None
    numeric: bool = False
    """Whether it rests on a comparison of values."""
    location: str | None = None
    """What the kernels showed of where it came from."""
    rank: int | None = None
    """Which process, where a side has several."""

    @property
    def failed(self) -> bool:
        return self.status is Status.FAILED

    def __str__(self) -> str:
        place = [
            None if self.rank is None else f"rank {self.rank}",
            self.point and f"at {self.point}",
            self.call and f"call {self.call}",
            self.repeat and f"repeat {self.repeat}",
            self.path,
        ]
        parts = [self.kind, ", ".join(part for part in place if part), self.text]
        sentences = [": ".join(filter(None, parts)), self.cause and _CAUSES[self.cause], self.location]
        return ". ".join(filter(None, sentences))
