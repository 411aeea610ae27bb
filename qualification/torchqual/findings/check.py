"""A check: its id, its description, when it applies and its logic, in one unit."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torchqual.findings.caveat import Caveat
from torchqual.findings.finding import Finding
from torchqual.findings.ids import CheckId, Phase

Evidence = TypeVar("Evidence")


@dataclass(frozen=True)
class Note:
    """A fact that weakens no verdict."""

    text: str


Remark = Finding | Caveat | Note


@dataclass(frozen=True)
class Declared:
    """All that is known of a variant before anything runs."""

    declaration: Any
    variant: Any
    has_baseline: bool = False
    has_snapshot: bool = False


@dataclass(frozen=True)
class Check(Generic[Evidence]):
    id: CheckId
    description: str
    phases: tuple[Phase, ...]
    applies: Callable[[Declared], object]
    find: Callable[[Evidence], Iterable[Remark]]

    @property
    def test_name(self) -> str:
        return f"test_{self.id}"


def check(
    id: CheckId, *phases: Phase, applies: Callable[[Declared], object] = lambda _: True
) -> Callable[[Callable[[Evidence], Iterable[Remark]]], Check[Evidence]]:
    """Make a check of a function. Its docstring says what holds, and is shown in the report."""

    def of(find: Callable[[Evidence], Iterable[Remark]]) -> Check[Evidence]:
        return Check(id, " ".join((inspect.getdoc(find) or "").split()), phases, applies, find)

    return of
