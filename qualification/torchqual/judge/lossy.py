"""What a lossy step costs, before anything is compiled."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from torchqual.comparison import Bounds, compare
from torchqual.findings import Caveat, CaveatKind, CheckId, Phase, Remark, check
from torchqual.judge.judgement import Measurement
from torchqual.judge.sides import mismatch_finding
from torchqual.record.bits import same_leaves
from torchqual.record.recording import Recording

ID = CheckId.LOSSY_BUDGET


@dataclass
class Stepped:
    """Eager with the lossy step, and without it."""

    lossy: Recording
    exact: Recording
    budget: Bounds
    device: torch.device
    measured: list[Measurement] = field(default_factory=list, init=False)


@check(ID, Phase.BUILD, applies=lambda declared: declared.variant.lossy)
def lossy_budget(stepped: Stepped) -> Iterator[Remark]:
    """The lossy step alone, in eager, stays within its budget."""
    pairs = list(zip(stepped.lossy.calls, stepped.exact.calls, strict=True))
    for ours, theirs in pairs:
        found = compare(ours.outputs, theirs.outputs, bounds=stepped.budget, device=stepped.device)
        stepped.measured += [Measurement(ID, ours.number, 0, output) for output in found.outputs]
        for mismatch in found.mismatches:
            yield replace(
                mismatch_finding(ID, ours, mismatch), text=f"the lossy step alone, in eager: {mismatch.detail}"
            )
    if all(same_leaves(ours.outputs, theirs.outputs) for ours, theirs in pairs):
        yield Caveat(
            CaveatKind.LOSSY_UNCHANGED, "the lossy step changes no bit of any output; does it match any layer?"
        )
