"""Why a pass is weaker than it could be."""

from dataclasses import dataclass
from enum import StrEnum, auto


class CaveatKind(StrEnum):
    NO_GOLDEN = auto()
    CHECK_DESELECTED = auto()
    RANDOM_DRAWS = auto()
    NOT_REPEATED = auto()
    BLANK_OUTPUT = auto()
    DISCRETE_OUTPUTS = auto()
    CHOICES_UNSEEN = auto()
    ZERO_GRADIENT = auto()
    NOISY_GRADIENT = auto()
    GRADIENT_TIES = auto()
    UNOBSERVED_STATE = auto()
    PYTHON_STATE_LOST = auto()
    NOT_SWEPT = auto()
    KERNELS_NOT_JUDGED = auto()
    EXTERNAL_RUNTIME = auto()

    BARELY_COMPILED = auto()
    OTHER_BACKEND = auto()
    RECOMPILES = auto()
    STATE_DICT_CHANGED = auto()
    LOSSY_UNCHANGED = auto()
    UNCHECKED_PACKAGE = auto()
    REBUILT_PACKAGE = auto()


_NOT_ABOUT_ACCURACY = {
    CaveatKind.BARELY_COMPILED,
    CaveatKind.OTHER_BACKEND,
    CaveatKind.RECOMPILES,
    CaveatKind.STATE_DICT_CHANGED,
    CaveatKind.LOSSY_UNCHANGED,
    CaveatKind.UNCHECKED_PACKAGE,
    CaveatKind.REBUILT_PACKAGE,
}


@dataclass(frozen=True)
class Caveat:
    kind: CaveatKind
    text: str

    @property
    def about_accuracy(self) -> bool:
        return self.kind not in _NOT_ABOUT_ACCURACY

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"
