"""Ties inside a derivative, such as a ReLU's input that is zero but for rounding.

A flip there leaves the output alone, and changes gradients by far more than rounding. So the same call is made again
with other rounding, one way and then the other, to see what its own ties can do. In fp32 it has so few that eager often
flips none. In a coarser precision it has so many that the noise of a deep model's gradients is over the ceiling.
"""

import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchqual._util.ranks import on_any_rank
from torchqual._util.tree import has_storage
from torchqual.comparison.precision import FLOAT32, for_flipped_ties
from torchqual.findings import Basis, Caveat, CaveatKind, CheckId
from torchqual.judge import Judgement, Sides, judge
from torchqual.judge.sides import listed
from torchqual.record.recording import CallRecord
from torchqual.record.reference import Reference

FURTHER = 2
"""Than any sample is from eager, that the candidate may be."""
SIZE_ROOM, LEAST_SIZE_ROOM = 6, 0.25
"""A gradient's norm may be off by this many times the most that a sample's is, or by this share of their noise."""


def has_rare_flips(reference: Reference) -> bool:
    return reference.precision.eps == FLOAT32.eps


def may_be_flips(found: Judgement, sides: Sides) -> bool:
    paths, ceiling = _wrong_gradients(found), for_flipped_ties(sides.reference.precision).ceiling
    outputs = [each.output for each in found.measured if each.check is CheckId.GRADIENTS and each.output.path in paths]
    if not has_rare_flips(sides.reference):  # noise under the ceiling already has its share of them
        outputs = [each for each in outputs if any(limit.basis is Basis.DIRECT for limit in each.limits)]
    is_small = bool(sides.reference.golden) and any(each.mean <= ceiling * each.rms for each in outputs)
    return on_any_rank(is_small) and not on_any_rank(not all(each.numeric for each in found.failures))


def judge_flips(found: Judgement, sides: Sides, calls: Collection[int]) -> Judgement:
    """`sides` has the opposite samples of those calls. `found` stands unless flips explain all that is wrong there."""
    paths = _wrong_gradients(found)
    measures = [(each.times_further(), each.keeps_its_size()) for each in _doubted(found, sides)]
    if has_rare_flips(sides.reference):
        explains = shows_flips(sides.noise, paths)
    else:
        explains = bool(measures) and statistics.median(further for further, _ in measures) <= FURTHER
    if on_any_rank(not all(keeps_its_size for _, keeps_its_size in measures)) or not on_any_rank(explains):
        return found
    again = judge(replace(sides, gradient_ties=True))
    if on_any_rank(any(each.call in calls for each in again.failures)):
        return found
    again.reference = found.reference
    again.add([ties_caveat(paths)])
    return again


def rests_on_flips(judgement: Judgement) -> bool:
    return on_any_rank(any(each.kind is CaveatKind.GRADIENT_TIES for each in judgement.caveats))


def ties_caveat(paths: Collection[str]) -> Caveat:
    text = f"{listed(paths, 1) or 'on another rank'}: a derivative such as ReLU's has near ties on these inputs"
    return Caveat(CaveatKind.GRADIENT_TIES, f"{text}, so flips count as noise, in which a fault could hide")


def shows_flips(noise: Sequence[Reference], paths: Collection[str]) -> bool:
    """Whether two opposite samples fail to cancel, as a smooth model's do. Those would only be a looser limit."""

    def errors(sample: Reference) -> Iterator[Tensor | None]:
        pairs = zip(sample.eager.every, sample.golden.every if sample.golden else (), strict=False)
        found = (_gradients(pair, path) for pair in pairs for path in paths)
        return (each[0] - each[1] if each else None for each in found)

    return any(
        up is not None and down is not None and 2 * (up + down).norm() > (up - down).norm()
        for one, other in zip(noise[::2], noise[1::2], strict=False)
        for up, down in zip(errors(one), errors(other), strict=False)
    )


class _Doubted(NamedTuple):
    """One gradient that missed a limit, on each side."""

    candidate: Tensor
    eager: Tensor
    golden: Tensor
    samples: list[Tensor]

    def times_further(self) -> float:
        """From eager, than other rounding takes it. A golden that is far off for another reason changes nothing."""
        own, *others = (float((each - self.eager).norm()) for each in (self.candidate, *self.samples))
        return own / max(*others, 1e-30)

    def keeps_its_size(self) -> bool:
        """Flips turn a gradient and hardly stretch it, so a wrong scale shows even under much noise."""
        rounded, size = (self.eager, *self.samples), self.golden.norm()
        noise = max(float((each - self.golden).norm()) for each in rounded)
        own, *others = (abs(float(each.norm() - size)) for each in (self.candidate, *rounded))
        return own <= max(SIZE_ROOM * max(others), LEAST_SIZE_ROOM * noise)


def _doubted(found: Judgement, sides: Sides) -> Iterator[_Doubted]:
    reference = sides.reference
    for finding in (each for each in found.failures if each.check is CheckId.GRADIENTS):
        if ours := sides.candidate.find(finding.call or 1, finding.repeat):
            calls = [ours, *(reference.counterpart(each, ours) for each in (reference.eager, reference.golden))]
            named = _gradients(calls, finding.path)
            if named and (samples := _gradients([drawn for drawn, _ in sides.samples(ours) if drawn], finding.path)):
                yield _Doubted(named[0], named[1], named[2], samples)


def _wrong_gradients(found: Judgement) -> list[str]:
    return list(dict.fromkeys(each.path for each in found.failures if each.check is CheckId.GRADIENTS and each.path))


def _gradients(calls: Sequence[CallRecord | None], path: str | None) -> list[Tensor]:
    """From all of them, or else from none."""
    found = [each.gradients.get(path) if each and path else None for each in calls]
    plain = [each for each in found if each is not None and has_storage(each)]
    if len(plain) < len(found) or len({each.shape for each in plain}) != 1:
        return []
    return [each.to(torch.promote_types(each.dtype, torch.float32)) for each in plain]
