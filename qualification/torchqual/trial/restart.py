"""The restart checks: a later process against the cold one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torchqual._util import spill
from torchqual._util.hashing import hash_tree
from torchqual._util.ranks import on_any_rank
from torchqual._util.tree import Flat
from torchqual.comparison import Bounds, compare
from torchqual.findings import Caveat, CaveatKind, CheckId, Finding, Kind, Phase, Remark, check
from torchqual.record.bits import same_leaves
from torchqual.record.recording import CallRecord, Recording
from torchqual.report.measured import Start
from torchqual.trial.setup import Setup, Started

REPEAT_ROOM = 3.0
STARTS = {
    Phase.WARM: "the warm start",
    Phase.FOLDER: "the start from a moved cache",
    Phase.ARTIFACTS: "the start from cache artifacts",
}


@dataclass
class ColdStart:
    """What a later start is compared with."""

    start: Start
    ran: set[str]
    outputs: Recording
    """Without the gradients, which are far larger."""
    gradients: str
    """Their hash."""
    sound: bool = False
    """Whether it passed the comparison with eager."""

    @classmethod
    def of(cls, started: Started) -> "ColdStart":
        def outputs(calls: list[CallRecord]) -> list[CallRecord]:
            return [CallRecord(call.number, call.repeat, call.as_at_first, call.outputs) for call in calls]

        recording = started.recording
        kept = Recording(outputs(recording.calls), outputs(recording.repeats))
        return cls(started.start, recording.ran, kept, _gradients_hash(recording))

    def save(self, path: Path) -> None:
        spill.save(self, path)

    @staticmethod
    def load(path: Path) -> "ColdStart":
        return spill.load(path)


@dataclass
class Restart:
    setup: Setup
    phase: Phase
    cold: ColdStart
    warm: Started

    @property
    def pairs(self) -> list[tuple[CallRecord, CallRecord]]:
        return list(zip(self.warm.recording.every, self.cold.outputs.every, strict=False))

    @property
    def same_bits(self) -> bool:
        return not self.warm.recording.error and all(
            same_leaves(one.outputs, other.outputs) for one, other in self.pairs
        )


@check(CheckId.RESTART, Phase.WARM)
def restart(later: Restart) -> Iterator[Remark]:
    """A second process hits the caches, times no kernel, and gives the first one's outputs and gradients."""
    return _remarks(CheckId.RESTART, later)


@check(
    CheckId.CARRIED_CACHE, Phase.FOLDER, Phase.ARTIFACTS, applies=lambda declared: declared.declaration.carried_caches
)
def carried_cache(later: Restart) -> Iterator[Remark]:
    """So does a process whose cache was carried to another folder, or through cache artifacts."""
    return _remarks(CheckId.CARRIED_CACHE, later)


def _remarks(id: CheckId, later: Restart) -> Iterator[Remark]:
    name, warm = STARTS[later.phase], later.warm
    if error := warm.recording.error:
        yield Finding(id, Kind.ERROR, f"{name} raised {error.text}", call=error.number, repeat=error.repeat)
        return
    if warm.start.packages_built:
        text = f"{name} built the package again, so its time is not that of loading one"
        yield Caveat(CaveatKind.REBUILT_PACKAGE, text)
    if on_any_rank(warm.start.packages_built) or any(
        each.builds_in_each_process for each in warm.candidate.watch.runtimes
    ):
        yield from _against_eager(id, later, {CheckId.STRUCTURE, CheckId.FINITE, CheckId.ERROR})
        return
    for runtime in warm.candidate.watch.runtimes:
        for kind, fault in runtime.restart_faults(later.cold.start, warm.start, later.cold.ran):
            yield Finding(id, kind, f"{name} {fault}")
    if later.setup.reference.unrepeatable:
        return
    # Atomic additions in a backward pass give other bits each time, and an optimiser carries those into later outputs.
    other_gradients = on_any_rank(_gradients_hash(warm.recording) != later.cold.gradients)
    trained = other_gradients and any(call.updates for call in warm.recording.calls)
    if other_gradients:
        yield from _against_eager(id, later, {CheckId.GRADIENTS, *([CheckId.ERROR] if trained else [])})
    yield from _against_cold(id, later, later.pairs[:1] if trained else later.pairs)


def _against_eager(id: CheckId, later: Restart, checks: set[CheckId]) -> Iterator[Finding]:
    if not on_any_rank(not later.cold.sound):  # else the build's checks say it all
        judgement = later.setup.judge(later.warm.recording, later.warm.calls, later.warm.candidate)
        for finding in judgement.failures:
            if finding.check in checks and not (finding.numeric and later.setup.reference.target_is_random):
                yield replace(finding, check=id, text=f"in {STARTS[later.phase]}: {finding.text}")


def _against_cold(id: CheckId, later: Restart, pairs: list[tuple[CallRecord, CallRecord]]) -> Iterator[Finding]:
    """Warm may differ from cold only by what repeating a call does, which is usually nothing."""
    differing = [(ours, theirs) for ours, theirs in pairs if not same_leaves(ours.outputs, theirs.outputs)]
    spread = _repeat_spread(later) if differing else 0.0
    allowed = Bounds(relative_rms=REPEAT_ROOM * spread, finite=False) if spread else Bounds(max=0, finite=False)
    for ours, theirs in differing:
        if (found := compare(ours.outputs, theirs.outputs, bounds=allowed)).mismatches:
            detail = f"by up to {found.max:.3g}" if found.outputs else "in structure"
            repeating = f"a relative RMS of {spread:.3g}" if spread else "nothing"
            text = f"{STARTS[later.phase]} differs from the cold one {detail}; repeating a call changes {repeating}"
            yield Finding(id, Kind.VALUES, text, call=ours.number, repeat=ours.repeat, path=found.mismatches[0].path)
            return


def _repeat_spread(later: Restart) -> float:
    reference = later.setup.reference
    pairs: list[tuple[Flat, Flat]] = []
    if not reference.stateful:
        for recording in (later.cold.outputs, later.warm.recording):
            pairs += [(call.outputs, recording.calls[call.number - 1].outputs) for call in recording.repeats]
    elif reference.second:  # with state a repeat says nothing, so eager's two runs stand in
        both = zip(reference.second.every, reference.eager.every, strict=False)
        pairs += [(one.outputs, other.outputs) for one, other in both]
    gauge = Bounds(relative_rms=0, finite=False)
    limits = [limit for pair in pairs for output in compare(*pair, bounds=gauge).outputs for limit in output.limits]
    return min(max((limit.measured for limit in limits), default=0.0), reference.precision.ceiling)


def _gradients_hash(recording: Recording) -> str:
    return hash_tree([dict(call.gradients) for call in recording.every if not call.as_at_first])
