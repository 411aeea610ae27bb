"""One variant of one declaration, as the scheduler sees it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchqual._util.errors import DeclarationError
from torchqual.declare.declaration import CARRIERS, Declaration, check_declaration
from torchqual.declare.variant import Variant
from torchqual.execute.job import Folders, Host, Location, Snapshot
from torchqual.execute.result import PhaseResult
from torchqual.findings import CheckId, Phase
from torchqual.findings.ids import QUIET_CHECKS, TIMING_CHECKS
from torchqual.record.reference import Reference

CONTEXT_BYTES = 2**30
TUNING_LENGTH, RECIPE_LENGTHS = 3, {"buckets": 2, "aoti": 1}


def child_bytes(eager_peak: int) -> int:
    """Device memory for a child: the model, and a package's copy of it or autotuning's buffers."""
    return 2 * eager_peak + CONTEXT_BYTES


@dataclass
class Task:
    label: str
    declared: type[Declaration]
    variant: str
    location: Location
    folders: Folders
    checks: frozenset[CheckId]
    """The built-in checks whose tests will run."""
    wanted: bool = True
    """False where no test of it will run."""
    priority_drop: int = 0
    """How much shorter it is expected to be than the longest task of its run."""
    all_kernels: bool = False
    profiled: bool = False
    snapshot: Snapshot | None = None
    host: Host | None = None

    @property
    def ranks(self) -> int | None:
        return self.declared.ranks if self._valid_variant() else None

    @property
    def records_in_a_child(self) -> bool:
        """pytest's own process has neither the fixtures, before its tests begin, nor the other ranks."""
        return bool(self._valid_variant() and (self.host or self.ranks))

    @property
    def is_recorded(self) -> bool:
        return bool(self._valid_variant()) and self.reference.exists()

    @property
    def may_start_ahead(self) -> bool:
        """Whether its build can begin while pytest's own process records its references."""
        return bool(self._valid_variant()) and not self.records_in_a_child

    @property
    def timed(self) -> bool:
        return bool(self.checks & TIMING_CHECKS)

    @property
    def warm(self) -> bool:
        """Whether a test will ask for the warm start."""
        return bool(self.checks & {CheckId.RESTART, *QUIET_CHECKS})

    @property
    def carried(self) -> tuple[Phase, ...]:
        """The starts from carried caches that a test will ask for."""
        if CheckId.CARRIED_CACHE not in self.checks or self._valid_variant() is None:
            return ()
        return tuple(Phase(carrier) for carrier in CARRIERS if carrier in self.declared.carried_caches)

    @property
    def reference(self) -> Path:
        """Variants with the same lossy step share one."""
        if not (lossy := check_declaration(self.declared, self.variant).lossy):
            return self.folders.exact_reference
        variants = (self.declared.variants or {}).values()
        steps = [id(each.lossy.step) for each in variants if isinstance(each, Variant) and each.lossy]
        return self.folders.shared / f"reference-{steps.index(id(lossy.step))}.pt"

    @cached_property
    def need(self) -> int:
        peak = Reference.load(self.reference).peak_bytes
        return child_bytes(peak) if peak else 0

    @property
    def expected_length(self) -> int:
        """Autotuning takes longest, and then packages, which also compile a C++ wrapper each.

        A carried cache adds a start after the build.
        """
        if (variant := self._valid_variant()) is None:
            return 0
        packaging = RECIPE_LENGTHS.get(variant.settings.get("recipe", ""), 0)
        return (TUNING_LENGTH if self.tunes else 0) + packaging + len(self.carried)

    @property
    def tunes(self) -> bool:
        given = variant.settings if (variant := self._valid_variant()) else {}
        settings = {**given, **(given.get("options") or {})}
        mode = settings.get("mode")
        return bool(settings.get("max_autotune")) or mode in ("max-autotune", "max-autotune-no-cudagraphs")

    def has(self, phase: Phase) -> bool:
        return (self.folders.own / f"{phase}.done").exists()

    @property
    def built(self) -> bool:
        result = PhaseResult.kept(self.folders.own, Phase.BUILD)
        return result is not None and result.made_all_calls

    def _valid_variant(self) -> Variant | None:
        """The variant's tests say what is wrong with any other."""
        try:
            return check_declaration(self.declared, self.variant)
        except DeclarationError:
            return None
