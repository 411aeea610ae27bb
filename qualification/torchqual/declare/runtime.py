"""What the checks need to know of a back end."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from torchqual._compat.kernels.maps import KernelObserver
from torchqual.declare.target import Arguments, Call
from torchqual.declare.variant import Example, Variant
from torchqual.findings import Kind, Remark
from torchqual.report.measured import Span, Start


class Observer(Protocol):
    """Whom a runtime tells what it sees."""

    @property
    def kernels(self) -> KernelObserver | None: ...

    def counted(self, runtime: str, entry: Call) -> Call:
        """`entry`, wrapped so that each call counts as a run of compiled code."""

    def compiled(self) -> None:
        """A graph was compiled."""

    def fell_back(self, reason: str) -> None:
        """Something was left to eager."""


@dataclass(frozen=True)
class InputSpace:
    """The calls of the target that an artifact was built for."""

    sizes: Mapping[str, range]
    """Empty for a single shape. An open range ends at some size that is worth trying."""
    call: Callable[[Mapping[str, int]], Arguments]
    accepts: Callable[[Arguments], bool]


@dataclass(frozen=True)
class Artifact:
    """A file of compiled code."""

    path: Path
    name: str
    ran: bool
    ranges: Mapping[str, Span] = field(default_factory=dict)
    space: InputSpace | None = None
    """None where it cannot be reached by calling the target."""
    example: Example | None = None
    """The first call of that target."""
    weights_file: Path | None = None
    """Where its weights are, if it does not hold them."""


class Runtime(Protocol):
    """One instance watches one candidate. A back end overrides what it has."""

    name: str
    builds_in_each_process: bool = False
    """Whether a later start may rightly give other bits, since nothing that it loads can be seen."""
    own_memory: bool = False
    """Whether it allocates where torch does not count."""

    def watching(self, observer: Observer) -> AbstractContextManager[object]:
        """A context in which the observer hears of all that this runtime compiles and runs."""

    def adopt(self, variant: Variant, stand_in: Any, targets: Sequence[str]) -> None:
        """Called once the variant is built, for a runtime that only a declaration reveals."""
        return

    def artifacts(self, target: Call, example: Example) -> list[Artifact]:
        """The files that the calls so far used or could have used. `target` is the stand-in's."""
        return []

    def state(self) -> Mapping[str, Tensor] | None:
        """The weights that it keeps and writes to itself, or None if it may have some that it does not show."""
        return {}

    def cache_variables(self, folder: Path) -> dict[str, str]:
        """The environment in which its caches are in this folder."""
        return {}

    def remarks(self, ran: set[str]) -> Iterator[Remark]:
        """On a candidate that it ran. `ran` names every runtime that did."""
        return iter(())

    def restart_faults(self, cold: Start, warm: Start, ran: set[str]) -> Iterator[tuple[Kind, str]]:
        """What a later start did again, as the predicate of a sentence."""
        return iter(())
