"""The checks of a candidate against its reference, and what their findings mean together."""

from dataclasses import replace

from torchqual.findings import Cause, CheckId, Finding, Kind, Status
from torchqual.judge.compiled_code import compiled_code_ran
from torchqual.judge.gradients import gradients
from torchqual.judge.judgement import Judgement
from torchqual.judge.side_effects import side_effects
from torchqual.judge.sides import Sides
from torchqual.judge.structure import structure
from torchqual.judge.values import error, finite
from torchqual.record.recording import CallRecord, Layout

CHECKS = (compiled_code_ran, structure, finite, error, side_effects, gradients)
OTHER_STREAM = (
    "the model draws random numbers, and the candidate draws them from another stream than eager, so values "
    "cannot be compared; pass the noise in as an input, or call .eval() if this is dropout"
)


def judge(sides: Sides) -> Judgement:
    """The one judge: the suite, sweeps, restarts and the start-up gate all come here."""
    judgement = Judgement(measured=sides.measured, reference=sides.reference)
    for check in CHECKS:
        if check is not gradients or sides.training:
            judgement.run(check, sides)
    judgement.findings = list(filter(sides.counts, judgement.findings))
    if sides.candidate.error:
        judgement.completed &= {CheckId.COMPILED_CODE_RAN}
    if any(finding.check is CheckId.STRUCTURE for finding in judgement.findings):
        judgement.completed -= {CheckId.FINITE, CheckId.ERROR}  # such an output's values were not compared
    # A repeat that is wrong as its first call was says nothing new.
    first: dict[object, Finding] = {}
    for finding in judgement.findings:
        if not (finding.numeric and sides.reference.unrepeatable):
            first.setdefault((finding.check, finding.kind, finding.call, finding.path or finding.text), finding)
    wrong = {(finding.call, finding.kind) for finding in first.values() if not finding.repeat}
    diverged = None if sides.counts else _first_other_stream(sides)
    judgement.findings = [_explained(finding, sides, wrong, diverged) for finding in first.values()]
    return judgement


def _first_other_stream(sides: Sides) -> tuple[int, int] | None:
    """The repeat and the call from which the sides' random streams differ."""
    for ours in sides.candidate.every:
        theirs = sides.reference.counterpart(sides.reference.eager, ours)
        if theirs and theirs.random and theirs.random != ours.random:
            return ours.repeat, ours.number
    return None


def _explained(
    finding: Finding, sides: Sides, wrong: set[tuple[int | None, Kind]], diverged: tuple[int, int] | None
) -> Finding:
    if finding.call is None or finding.check is CheckId.COMPILED_CODE_RAN or not finding.failed:
        return finding
    if finding.numeric and diverged and (finding.repeat, finding.call) >= diverged:
        return replace(finding, kind=Kind.RANDOM, text=OTHER_STREAM, status=Status.INCOMPLETE)
    reference = sides.reference
    if (1, finding.kind) in wrong:
        return finding
    if finding.repeat:
        keeps_state = reference.has_reset and not reference.drifts
        return replace(finding, cause=Cause.RESET if keeps_state else Cause.STEADY_STATE)
    if finding.kind is Kind.CHOICE or (finding.numeric and (1, Kind.CHOICE) in wrong):
        return finding  # it is put on the call with the worst choice, which says nothing about the others
    first, call = reference.eager.calls[0], reference.eager.calls[finding.call - 1]
    earlier = reference.eager.calls[: finding.call - 1]
    stateful = reference.stateful or reference.has_reset or any(each.state or each.updates for each in earlier)
    return replace(finding, cause=Cause.STATE if stateful else _what_differs(first, call))


def _what_differs(first: CallRecord, call: CallRecord) -> Cause:
    layouts = [(layout, first.layouts[path]) for path, layout in call.layouts.items() if path in first.layouts]
    if call.overlapping and call.overlapping != first.overlapping:
        return Cause.OVERLAP
    if any(_order(one) != _order(other) for one, other in layouts):
        return Cause.LAYOUT
    if call.scalars != first.scalars:
        return Cause.SCALAR
    if any(one.shape != other.shape for one, other in layouts):
        return Cause.SHAPE
    return Cause.INPUT


def _order(layout: Layout) -> tuple[list[int], bool]:
    """The axes' order in memory, and whether the innermost is dense."""
    order = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
    return order, not order or layout.strides[order[-1]] == 1
