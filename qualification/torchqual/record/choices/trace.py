"""What an eager call chose and drew, for another run to do likewise, and what is known of a candidate's choices."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class Site(NamedTuple):
    """An operator at one line of the user's source."""

    operator: str
    file: str
    line: int
    of_parameters: bool = False
    """Whether it stands for what a random operator draws from, and not for its result."""

    def __str__(self) -> str:
        return f"{self.operator} at {self.file}:{self.line}"


Key = tuple[Site, tuple[int, ...]]
"""With the shape. Another precision may take another path, so two runs are not matched by position alone."""


class LineSample(NamedTuple):
    """Some of eager's rows or channels of scores, whole."""

    numbers: Tensor
    scores: Tensor


class Made(NamedTuple):
    """One run of an operator that chooses."""

    key: Key
    chosen: Tensor
    own: Tensor | None
    """What eager would have chosen, where that is something else."""
    scores: dict[str, Tensor]
    """Samples of them."""
    lines: dict[int, LineSample]
    """By axis, where `own` is something else."""
    eps: float
    in_target: bool
    led: bool
    """Whether the candidate's choice was known."""
    fingerprint: Tensor | None

    @property
    def as_hint(self) -> "Hint":
        return Hint(self.chosen, self.fingerprint, self.key[1])


@dataclass
class Trace:
    made: list[Made] = field(default_factory=list)
    draws: list[tuple[Key, torch.dtype]] = field(default_factory=list)
    """The dtype in which each random operator drew."""
    attention_drew: bool = False
    """Whether a fused attention kernel made dropout masks of its own."""


class Hint(NamedTuple):
    """A tensor of the candidate's that may be the result of a choice."""

    chosen: Tensor
    scores: Tensor | None = None
    """A few of those that it was chosen from, where they are known. They say which choice it is."""
    shape: tuple[int, ...] = ()
    """Of all those scores."""
    exact: bool = True
    """False where no kernel stores it, so that it was worked out from what the kernel read."""
    drawn_from: bool = False
    """Whether a random operator certainly read it, so that it counts however far off it is."""
