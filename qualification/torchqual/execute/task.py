"""One variant of one declaration, as the scheduler sees it."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchqual._util.errors import DeclarationError
from torchqual.declare.declaration import Declaration, check_declaration
from torchqual.declare.variant import Variant
from torchqual.record.reference import Reference
from torchqual.report.files import read_json

CONTEXT_BYTES = 2**30
BUILD_COSTS = {"autotune": 3, "buckets": 2, "aoti": 1}


def child_bytes(eager_peak: int) -> int:
    """Device memory for a child: the model, and a package's copy of it or autotuning's buffers."""
    return 2 * eager_peak + CONTEXT_BYTES


@dataclass
class Task:
    label: str
    kind: type[Declaration]
    variant: str
    modules: list[tuple[str, str]]
    names: list[str]
    shared: Path
    folder: Path
    failures: Path
    sweep: bool = False
    timed: bool = False
    latency: bool = False
    wanted: bool = True
    """False where no test of it will run."""
    warm: bool = False
    """Whether a test will ask for the warm start."""
    carried: tuple[str, ...] = ()
    """The carried caches that a test will ask for."""
    slack: int = 0
    """How much shorter it is expected to be than the longest task of its run."""

    @property
    def unquantised(self) -> Path:
        return self.shared / "reference.pt"

    @property
    def reference(self) -> Path:
        """Variants with the same lossy step share one."""
        if not (lossy := check_declaration(self.kind, self.variant).lossy):
            return self.unquantised
        variants = (self.kind.variants or {}).values()
        steps = [id(each.lossy.step) for each in variants if isinstance(each, Variant) and each.lossy]
        return self.shared / f"reference-{steps.index(id(lossy.step))}.pt"

    @cached_property
    def need(self) -> int:
        peak = Reference.load(self.reference).peak_bytes
        return child_bytes(peak) if peak else 0

    @property
    def expected_length(self) -> int:
        """Autotuning takes longest, and then packages, which also compile a C++ wrapper each.

        A carried cache adds a start after the build.
        """
        with suppress(DeclarationError):
            settings = repr(check_declaration(self.kind, self.variant).settings)
            return sum(cost for word, cost in BUILD_COSTS.items() if word in settings) + len(self.carried)
        return 0

    @property
    def built(self) -> bool:
        """Whether the build made all its calls, without which no later phase runs."""
        record = read_json(self.folder / "build.json")["record"]
        return "outputs" in record and record["calls_made"] == record["calls"]
