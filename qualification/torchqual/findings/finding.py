"""One thing that stops a check from holding."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    STRUCTURE = "structure"
    SHAPE = "shape"
    DTYPE = "dtype"
    NON_FINITE = "non-finite"
    NON_FINITE_IN_BOTH = "non-finite in both"
    VALUES = "values"
    UNSEEN = "unseen"
    """A value that could not be opened, and so was not compared."""


class Status(StrEnum):
    FAILED = "failed"
    INCOMPLETE = "incomplete"


@dataclass(frozen=True)
class Finding:
    kind: Kind
