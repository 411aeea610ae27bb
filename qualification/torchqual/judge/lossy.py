"""What a lossy step costs, before anything is compiled."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from torchqual.comparison import compare
from torchqual.comparison.metrics import Budget, split_budget
from torchqual.findings import Caveat, CaveatKind, CheckId, Kind, Phase, Remark, check
from torchqual.judge.judgement import Measurement
from torchqual.judge.metrics import Scoring
from torchqual.judge.sides import mismatch_finding
from torchqual.record.bits import same_leaves
from torchqual.record.recording import Recording
from torchqual.report.measured import MetricValue

ID = CheckId.LOSSY_BUDGET


@dataclass
class Stepped:
    """Eager with the lossy step, and without it."""

    lossy: Recording
    exact: Recording
    budget: Budget
    device: torch.device
    all_inputs: bool = True
    """A metric speaks of all the declared inputs, so one further input is not held to it."""
    changes_weights: bool = False
    measured: list[Measurement] = field(default_factory=list, init=False)
    values: list[MetricValue] = field(default_factory=list, init=False)


@check(ID, Phase.BUILD, applies=lambda declared: declared.variant.lossy)
def lossy_budget(stepped: Stepped) -> Iterator[Remark]:
    """The lossy step alone, in eager, stays within its budget."""
    pairs = list(zip(stepped.lossy.calls, stepped.exact.calls, strict=True))
    bounds, metrics = split_budget(stepped.budget)
    # Where metrics are the whole budget, only structure and finiteness are asked of each output.
    is_bounded = bool(bounds and (bounds.limits or bounds.mismatches))
    findings = []
    for ours, theirs in pairs:
        found = compare(ours.outputs, theirs.outputs, bounds=bounds, device=stepped.device)
        outputs = found.outputs if is_bounded else [replace(output, limits=()) for output in found.outputs]
        stepped.measured += [Measurement(ID, ours.number, 0, output) for output in outputs]
        mismatches = [each for each in found.mismatches if is_bounded or each.kind is not Kind.VALUES]
        findings += [mismatch_finding(ID, ours, each) for each in mismatches]
    if stepped.all_inputs:
        scoring = Scoring(metrics, stepped.lossy, stepped.exact)
        findings += scoring.findings(ID)
        stepped.values = scoring.values
    yield from (replace(finding, text=f"the lossy step alone, in eager: {finding.text}") for finding in findings)
    # Labels that all agree are no sign of an idle step.
    has_floats = any(
        each.is_floating_point() for call in stepped.exact.calls for each in call.outputs.tensors().values()
    )
    same = all(same_leaves(ours.outputs, theirs.outputs) for ours, theirs in pairs)
    if same and (has_floats or not stepped.changes_weights):
        yield Caveat(
            CaveatKind.LOSSY_UNCHANGED, "the lossy step changes no bit of any output; does it match any layer?"
        )
