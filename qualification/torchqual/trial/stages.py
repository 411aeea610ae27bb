"""What a phase is doing, and so whose fault it is if the phase ends there."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple


class Blame(Enum):
    TORCHQUAL = auto()
    VARIANT = auto()
    VARIANT_IF_FATAL = auto()
    """The variant's exceptions are caught and recorded, so one that gets out is ours. A crash or a hang is not."""
    NOBODY = auto()
    """An extra, on which no verdict depends."""


class Stage(NamedTuple):
    text: str
    blame: Blame = Blame.TORCHQUAL


Progress = Callable[[Stage], None]


def silent(stage: Stage) -> None:
    """Progress that nobody follows."""
