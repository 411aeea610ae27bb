"""Whether it was compiled code that gave the results."""

from collections import Counter
from collections.abc import Iterator

from torchqual.findings import Caveat, CaveatKind, CheckId, Finding, Kind, Phase, Remark, Status, check
from torchqual.judge.sides import Sides, finding_in
from torchqual.record.recording import CallEvidence

ID = CheckId.COMPILED_CODE_RAN
BARELY = 0.5
"""A candidate that still runs more than this share of the target's operators eagerly is barely compiled."""


@check(ID, Phase.BUILD)
def compiled_code_ran(sides: Sides) -> Iterator[Remark]:
    """Compiled code ran on every input, up to the steady state, and the reference stayed eager."""
    candidate, reference = sides.candidate, sides.reference
    if error := candidate.error:
        # Beyond eager's own calls, a model with state may have run out of room on either side.
        doubtful = reference.drifts and reference.eager.find(error.number, error.repeat) is None
        status = Status.INCOMPLETE if doubtful else Status.FAILED
        cure = (
            "; it takes only what its first call had, unless `dynamic_shapes` or a bucket says more"
            if error.refused
            else ""
        )
        yield Finding(
            ID, Kind.ERROR, f"raised {error.text}{cure}", call=error.number, repeat=error.repeat, status=status
        )
    if reference.ran_compiled:
        yield Finding(
            ID, Kind.COMPILED_REFERENCE, "the eager side ran compiled code; `model` must return the eager model"
        )
    if refusal := reference.eager.error:
        text = (
            f"eager raised {refusal.text} when call {refusal.number} was repeated, so the steady state was not judged"
        )
        yield Caveat(CaveatKind.NOT_REPEATED, f"{text}; define `reset(self, model)`")
    for call in candidate.every:
        if fault := _not_compiled(call.evidence):
            if call.repeat and reference.stateful and not reference.has_reset:
                fault += "; if production clears the model's state between requests, define `reset(self, model)`"
            yield finding_in(call, ID, Kind.NOT_COMPILED, None, fault)
            return
    if not candidate.settled:
        text = f"it still compiles a new graph after {len(candidate.every)} calls; TORCH_LOGS=recompiles says why"
        yield Finding(ID, Kind.NOT_COMPILED, text)
    yield from _recompiles(sides)
    yield from _operators(sides)


def _not_compiled(evidence: CallEvidence) -> str | None:
    if evidence.fallbacks:
        return f"fell back to eager: {evidence.fallbacks[0]}"
    if not evidence.entries:
        cure = "return the compiled model and compile the method that is called, or declare external=True"
        return f"no torch.compile graph, AOTInductor package or onnx() file ran; {cure}"
    for target, missed in evidence.eager_target_calls.items():
        calls = f"{len(missed)} of the {evidence.target_calls[target]} calls of the target {target!r}"
        return f"{calls} ran eagerly, first number {missed[0]}"
    return None


def _recompiles(sides: Sides) -> Iterator[Caveat]:
    """A `reset` can hide a counter that a longer request would take past the recompile limit."""
    calls = sides.candidate.calls
    compiling = Counter(repr((call.layouts, call.scalars)) for call in calls if call.evidence.graphs)
    if (most := max(compiling.values(), default=0)) > 2:
        text = f"{most} calls with the same shapes each compiled a graph; TORCH_LOGS=recompiles says why"
        yield Caveat(CaveatKind.RECOMPILES, text)


def _operators(sides: Sides) -> Iterator[Remark]:
    ours, theirs = sides.candidate.operators, sides.reference.eager.operators
    if not (ours and theirs and theirs.counts):
        return
    if theirs.counts <= ours.counts:
        text = f"compiled code ran, but so did all {theirs.counts.total()} of the eager model's operators"
        yield Finding(ID, Kind.NOT_COMPILED, text)
        return
    # The pipeline around the target is eager on both sides.
    whole = theirs.in_target
    left = min(whole - (theirs.counts.total() - ours.counts.total()), whole)
    if left > BARELY * whole:
        yield Caveat(CaveatKind.BARELY_COMPILED, f"{left} of eager's {whole} operators still run eagerly")
