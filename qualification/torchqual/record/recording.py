"""What one side did, a call at a time. Records live on the host."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torchqual._util.tree import Flat
from torchqual.record.choices.steps import Step, stacked
from torchqual.record.choices.trace import Trace


@dataclass
class CallEvidence:
    """What was seen of compiled code during one call of the pipeline."""

    entries: Counter[str] = field(default_factory=Counter)
    """Entries into compiled code, by runtime."""
    graphs: int = 0
    """Graphs compiled during it."""
    target_calls: Counter[str] = field(default_factory=Counter)
    eager_target_calls: dict[str, list[int]] = field(default_factory=dict)
    """By target: the numbers of its calls that entered no compiled code."""
    target_shapes: set[tuple[tuple[int, ...], ...]] = field(default_factory=set)
    target_drew: bool = False
    """Whether eager's target drew from torch's random streams."""
    fallbacks: list[str] = field(default_factory=list)


@dataclass
class Operators:
    """The outermost operators that one call ran outside compiled code."""

    counts: Counter[str] = field(default_factory=Counter)
    in_target: int = 0
    """How many of them the target ran, or a backward pass."""


class Alias(NamedTuple):
    name: str
    is_weight: bool = False


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Update(NamedTuple):
    """A sample of a trained parameter, around one call."""

    before: Tensor
    after: Tensor


class Attribute(NamedTuple):
    """A plain attribute of the model, such as a counter."""

    summary: object
    changes: int
    """How many calls changed it."""


class Raised(NamedTuple):
    text: str
    number: int
    repeat: int
    out_of_memory: bool
    refused: bool = False
    """Whether an exported program's contract did not admit the call."""


@dataclass
class CallRecord:
    number: int = 1
    """Which of the inputs, counted from 1."""
    repeat: int = 0
    """How often that input had been called before."""
    as_at_first: bool = False
    """Whether this is a repeat that did just what the input's first call did, bit for bit."""
    outputs: Flat = field(default_factory=Flat)
    devices: dict[str, str] = field(default_factory=dict)
    written: Flat = field(default_factory=Flat)
    """The arguments that the call changed, as it left them."""
    state: Flat = field(default_factory=Flat)
    """The buffers that differ from the start, and the parameters that the call changed without a gradient."""
    updates: dict[str, Update] = field(default_factory=dict)
    gradients: Flat = field(default_factory=Flat)
    trained: set[str] = field(default_factory=set)
    """The parameters that got a gradient."""
    aliases: dict[str, list[Alias]] = field(default_factory=dict)
    """For each output, what it shares memory with."""
    overwritten: list[str] = field(default_factory=list)
    """Outputs that a later call changed, or whose memory it returned again."""
    layouts: dict[str, Layout] = field(default_factory=dict)
    scalars: dict[str, Any] = field(default_factory=dict)
    overlapping: list[tuple[str, str]] = field(default_factory=list)
    input_rms: float = 0.0
    random: str | None = None
    """Where the call left torch's random streams, if it drew from them."""
    evidence: CallEvidence = field(default_factory=CallEvidence)
    seconds: float = 0.0
    steps: list[Step] | None = None
    """The target's results within the pipeline, where they are judged."""
    trace: Trace | None = None
    """What eager chose and drew. It is kept only until golden has followed it."""

    @property
    def results(self) -> Flat:
        return Flat(self.outputs | stacked(self.steps or ()))

    @property
    def parts(self) -> tuple[Flat, ...]:
        return self.outputs, self.written, self.state, self.gradients

    def tensors(self) -> list[Tensor]:
        of_steps = [tensor for step in self.steps or () for tensor in step.results.values()]
        return [tensor for part in self.parts for tensor in part.tensors().values()] + of_steps


@dataclass
class Recording:
    calls: list[CallRecord] = field(default_factory=list)
    """The first call of each input."""
    repeats: list[CallRecord] = field(default_factory=list)
    """Further passes over the inputs, each after a `reset`, which bring the side to its steady state."""
    error: Raised | None = None
    initial: Flat = field(default_factory=Flat)
    """The starting values of whatever state has changed, where they are known."""
    hides_state: bool = False
    attributes: dict[str, Attribute] = field(default_factory=dict)
    state_dict_keys: list[str] | None = None
    operators: Operators | None = None
    settled: bool = True
    """False where every further pass still compiled."""

    @property
    def every(self) -> list[CallRecord]:
        return self.calls + self.repeats

    @property
    def plan(self) -> list[int]:
        """The inputs that were repeated, in order."""
        return [call.number for call in self.repeats]

    @property
    def ran(self) -> set[str]:
        return {runtime for call in self.every for runtime in call.evidence.entries}

    def find(self, number: int, repeat: int) -> CallRecord | None:
        if not repeat:
            return self.calls[number - 1] if number <= len(self.calls) else None
        return next((call for call in self.repeats if (call.number, call.repeat) == (number, repeat)), None)


def gradient_path(name: str) -> str:
    return f"gradient of {name}"
